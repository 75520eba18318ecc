"""The head: tracks and a map come from the BEV, and forecasts, occupancy and a plan from those."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from magicbev.convolution import use_wide_convs
from magicbev.errors import InputError
from magicbev.heads import upstream
from magicbev.heads.bevformer.head import BevFormerHead
from magicbev.heads.bevformer.shots import Ego, Shot
from magicbev.heads.contract import Example
from magicbev.heads.layers.detection import decoded
from magicbev.heads.layers.transfer import sent
from magicbev.heads.uniad import published, targets
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.mapper import Mapper, MapQueries
from magicbev.heads.uniad.motion import Forecast, MotionForecaster
from magicbev.heads.uniad.occupancy import OccupancyForecaster, instances, vehicle_rows
from magicbev.heads.uniad.planner import Planner, avoid_collisions
from magicbev.heads.uniad.targets import Sample
from magicbev.heads.uniad.teaching import sample_losses
from magicbev.heads.uniad.tracker import EGO, NEAR_STEPS, Detections, State, Tracker
from magicbev.scene import Boxes, Observation, Prediction, frames
from magicbev.scene.perception import CELLS, LINES, MAP_REACH, OCCUPANCY_STEPS, PATH_STEPS, Tracks
from magicbev.storage import validate

_MOST_BOXES = 300


@dataclass(frozen=True, eq=False)
class Tracked:
    """One frame after tracking. `agents` are its tracks, the surest first, and then the ego car."""

    state: State
    bev: Tensor
    found: Detections
    agents: Detections
    ids: Tensor


class UniAD(BevFormerHead):
    """Its keyword arguments are those of `UniADConfig`."""

    config: UniADConfig
    future = PATH_STEPS
    optional = ("motion.", "occupancy.", "planner.")

    def __init__(self, **config: Any) -> None:
        super().__init__(settings := validate(UniADConfig, config, "uniad"))
        self.history += NEAR_STEPS  # whose labels alone are read
        self.tracker, self.mapper = Tracker(settings), Mapper(settings)
        if settings.forecasting:
            self.motion, self.occupancy = MotionForecaster(settings), OccupancyForecaster(settings)
            self.planner = Planner(settings)
            use_wide_convs(self.occupancy)

    @classmethod
    def from_pretrained(cls, name: str | Path, anchors: str | Path | None = None, **hub_options: Any) -> Self:
        """Load a folder or a hub id of ours, or a published `.pth` file, whose `anchors` are by default beside it."""
        if Path(name).suffix != ".pth":
            return super().from_pretrained(name, **hub_options)
        return upstream.loaded(cls, *published.read(Path(name).expanduser(), anchors), name)

    @classmethod
    def _published_start(cls, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """BEVFormer's detection decoder is the tracker's too."""
        config, weights = published.read_start(path)
        taken = ("encoder.", "tracker.layers.", "tracker.classes.", "tracker.boxes.")
        return config, {key: tensor for key, tensor in weights.items() if key.startswith(taken)}

    def survey(self, examples: Iterable[Example]) -> None:
        if self.config.forecasting and not self.motion.anchors.any():
            self.motion.anchors.copy_(torch.from_numpy(targets.anchors(examples)))

    @torch.no_grad()
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        pairs = list(zip(observations, states or [None] * len(observations), strict=True))
        results = [self._predict(*pair, plan_only=False) for pair in pairs]
        return [prediction for prediction, _ in results], [state for _, state in results]

    @torch.no_grad()
    def plan(self, observation: Observation, state: State | None = None) -> tuple[np.ndarray, State]:
        """`Prediction.plan` and the new state, without the work of the other outputs."""
        if not self.config.forecasting:
            raise InputError("These are UniAD's first-stage weights, which only track and map. Use uniad_base_e2e.pth.")
        prediction, state = self._predict(observation, state, plan_only=True)
        return np.array(prediction.plan), state

    def track(self, bev: Tensor, ego: Ego, state: State | None) -> Tracked:
        """Find this frame's objects, and follow those of the last."""
        tracker = self.tracker
        slots, _ = tracker.slots(bev, ego, state)
        found = tracker(bev, slots)[-1]
        slots, next_id = tracker.follow(slots, scores := found.scores, state.next_id if state else 0)
        order, alive = scores.argsort(descending=True, stable=True), slots.ids >= 0
        shown = order[(alive & (scores >= self.config.keep_score))[order]][:_MOST_BOXES]
        rows = torch.cat([shown, (slots.ids == EGO).nonzero()[0]])
        state = State(ego, bev, tracker.carry(slots[alive], found[alive]), next_id)
        return Tracked(state, bev, found[order[slots.ids[order] != EGO][:_MOST_BOXES]], found[rows], slots.ids[shown])

    def _predict(self, observation: Observation, state: State | None, plan_only: bool) -> tuple[Prediction, State]:
        shot, config = Shot.of(observation, self.config), self.config
        now = self.track(self.encoder(self.encoder.see(shot), state), shot.ego, state)
        lines, ego_from_bev, result = self.mapper(now.bev), shot.ego.ego_from_bev, Prediction()
        if not plan_only:
            boxes = _boxes(now.agents, ego_from_bev)[:-1]
            notes = boxes.notes.copy()
            notes["track"] = [str(number) for number in now.ids.tolist()]
            tracks = Tracks(replace(boxes, notes=notes), _numpy(now.agents.scores[:-1]))
            detections = _boxes(now.found, ego_from_bev), _numpy(now.found.scores)
            result = Prediction(*detections, tracks=tracks, map=self._map(lines, ego_from_bev))
        if not config.forecasting:
            return result, now.state

        forecast, raw_plan = self.forecast(now.bev, now.agents, lines, observation.command, shot.ego)
        rows, plan = vehicle_rows(now.agents.logits.argmax(dim=1)), _numpy(raw_plan)
        grids = np.zeros((OCCUPANCY_STEPS, CELLS, CELLS), np.int32)
        if len(rows) and (config.avoid_collisions or not plan_only):
            logits = self.occupancy(now.bev, now.agents, forecast, rows, int(plan_only))[0]
            grids[int(plan_only) :] = _numpy(instances(logits, now.agents.scores[rows]))
        plan = avoid_collisions(plan, grids[1:] > 0, config.accidents) if config.avoid_collisions else plan
        result = replace(result, plan=frames.turn_level(ego_from_bev, plan))
        if result.tracks:
            paths = frames.turn_level(ego_from_bev, _numpy(forecast.paths[-1][:-1, ..., :2])).astype(np.float32)
            tracks = replace(result.tracks, paths=paths, chances=_numpy(forecast.log_chances[-1][:-1].exp()))
            result = replace(result, tracks=tracks, occupancy=grids)
        return result, now.state

    def forecast(
        self, bev: Tensor, agents: Detections, lines: MapQueries, command: str, ego: Ego
    ) -> tuple[Forecast, Tensor]:
        """The agents' paths, and the plan before it avoids collisions."""
        velocities = torch.cat([agents.codes[:-1, 8:].detach(), sent(ego.velocity[None], agents.codes)])
        forecast, placed = self.motion(bev, agents, velocities, lines), bev + self.encoder.position_embedding()
        return forecast, self.planner(placed, forecast.tokens[-1], agents.embeddings[-1], command, ego)

    def _map(self, lines: MapQueries, ego_from_bev: np.ndarray) -> dict[str, np.ndarray]:
        road, masks = (each.numpy() for each in self.mapper.masks(lines))
        if self.config.accidents:  # the published weights draw lines around the rear axle, and not around the LiDAR
            rows = round(ego_from_bev[0, 3] * CELLS / (2 * MAP_REACH))
            masks = np.pad(masks[:, rows:], ((0, 0), (0, rows), (0, 0)))
        return {"drivable": road} | dict(zip(LINES, masks, strict=True))

    def collate(self, examples: Sequence[Example]) -> list[Sample]:
        return [Sample.of(example, self.config) for example in examples]

    def loss(self, examples: Sequence[Example | Sample]) -> dict[str, Tensor]:
        totals: dict[str, Any] = defaultdict(int)
        for example in examples:
            for losses in sample_losses(
                self, example if isinstance(example, Sample) else Sample.of(example, self.config)
            ):
                for name, loss in losses.items():
                    totals[name] += loss / len(examples)
        totals["track_class"] += self.idle(*self.children())
        return dict(totals)


def _boxes(found: Detections, ego_from_bev: np.ndarray) -> Boxes:
    boxes = decoded(_numpy(found.codes.double()), _numpy(found.logits.argmax(dim=1)))
    return replace(boxes, centers=boxes.centers + boxes.sizes * [0, 0, 0.5]).transformed(ego_from_bev)


def _numpy(tensor: Tensor) -> Any:
    return tensor.cpu().numpy()
