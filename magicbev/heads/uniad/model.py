"""The head: tracks and a map come from the BEV, and forecasts, occupancy and a plan from those."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from magicbev.errors import InputError
from magicbev.heads import upstream
from magicbev.heads.bevformer.encoder import Past
from magicbev.heads.bevformer.head import BevFormerHead
from magicbev.heads.bevformer.shots import Ego, Shot
from magicbev.heads.contract import Example
from magicbev.heads.layers.detection import decoded
from magicbev.heads.uniad import forecast_losses, published, targets, track_losses
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.map_losses import map_losses
from magicbev.heads.uniad.mapper import Mapper, MapQueries
from magicbev.heads.uniad.motion import Forecast, MotionForecaster
from magicbev.heads.uniad.occupancy import OccupancyForecaster, instances
from magicbev.heads.uniad.planner import Planner, avoid_collisions
from magicbev.heads.uniad.targets import Sample
from magicbev.heads.uniad.track_losses import NOTHING
from magicbev.heads.uniad.tracker import EGO, NEAR_STEPS, Detections, Slots, Tracker
from magicbev.scene import Boxes, Observation, Prediction, frames
from magicbev.scene.classes import VEHICLES
from magicbev.scene.perception import CELLS, LINES, MAP_REACH, OCCUPANCY_STEPS, PATH_STEPS, PLAN_STEPS, Tracks
from magicbev.storage import validate

_MOST_BOXES = 300


@dataclass(frozen=True, eq=False)
class State(Past):
    """The frame before, its tracks, and the number of the next new one."""

    carried: Slots | None = None
    next_id: int = 0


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

    @classmethod
    def from_pretrained(cls, name: str | Path, anchors: str | Path | None = None, **hub_options: Any) -> Self:
        """Load a folder or a hub id of ours, or a published `.pth` file, whose `anchors` are by default beside it."""
        if Path(name).suffix != ".pth":
            return super().from_pretrained(name, **hub_options)
        config, weights = published.read(Path(name).expanduser(), anchors)
        head = cls(**config)
        head.info = upstream.info("UniAD")
        return head.filled(weights, name)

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
        slots, _ = self._slots(bev, ego, state)
        found = tracker(bev, slots)[-1]
        slots, next_id = tracker.follow(slots, scores := found.scores, state.next_id if state else 0)
        order, alive = scores.argsort(descending=True, stable=True), slots.ids >= 0
        shown = order[(alive & (scores >= self.config.keep_score))[order]][:_MOST_BOXES]
        rows = torch.cat([shown, (slots.ids == EGO).nonzero()[0]])
        state = State(ego, bev, tracker.carry(slots[alive], found[alive]), next_id)
        return Tracked(state, bev, found[order[slots.ids[order] != EGO][:_MOST_BOXES]], found[rows], slots.ids[shown])

    def _slots(self, bev: Tensor, ego: Ego, state: State | None) -> tuple[Slots, Tensor | None]:
        return self.tracker.slots(
            bev, self.tracker.moved(state.carried, state.ego, ego) if state and state.carried else None
        )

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

        forecast, raw_plan = self._forecast(now.bev, now.agents, lines, observation.command, shot.ego)
        rows, plan = _vehicles(now.agents.logits.argmax(dim=1)), _numpy(raw_plan)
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

    def _forecast(
        self, bev: Tensor, agents: Detections, lines: MapQueries, command: str, ego: Ego
    ) -> tuple[Forecast, Tensor]:
        velocities = torch.cat([agents.codes[:-1, 8:].detach(), agents.codes.new_tensor(ego.velocity[None])])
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
            for losses in self._losses(example if isinstance(example, Sample) else Sample.of(example, self.config)):
                for name, loss in losses.items():
                    totals[name] += loss / len(examples)
        totals["track_class"] += self.idle(*self.children())
        return dict(totals)

    def _losses(self, sample: Sample) -> Iterable[dict[str, Tensor]]:
        names: list[str] = []
        config, tracker, past = self.config, self.tracker, None
        for shot, objects in zip(sample.shots, sample.objects, strict=True):
            bev, is_last = self.encoder(self.encoder.see(shot), past), shot is sample.shots[-1]
            slots, dense = self._slots(bev, shot.ego, past)
            tracks, ids = objects.boxes.notes["track"], slots.ids.cpu().numpy()
            rows = {track: row for row, track in enumerate(tracks) if track}
            held = np.array([NOTHING] * (len(ids) - len(names)) + [rows.get(name, NOTHING) for name in names])
            for found in tracker(bev, slots):
                owners = track_losses.matched(found, ids, held, objects, config)
                losses = track_losses.layer_losses(found, owners, objects, config)
                yield {name: loss / len(sample.shots) for name, loss in losses.items()}
            if dense is not None:
                losses = track_losses.dense_losses(dense, objects, config.cells, sample.map.dense if is_last else None)
                yield {name: loss / (1 if name == "dense_map" else len(sample.shots)) for name, loss in losses.items()}
            overlaps = track_losses.overlaps(found, owners, objects) * (ids != EGO)
            if not is_last:
                kept = track_losses.to_carry(overlaps > config.least_overlaps[0], owners == NOTHING, found.scores)
                names = ["" if owner == NOTHING else tracks[owner] for owner in owners[kept]]
                chosen = torch.from_numpy(kept)
                carried = tracker.carry(replace(slots, ids=slots.ids.clamp(min=0))[chosen], found[chosen])
                past = State(shot.ego, bev.detach(), carried)

        yield map_losses(self.mapper, lines := self.mapper(bev), sample.map, config.accidents)
        if config.forecasting:
            kept = np.r_[np.flatnonzero(overlaps > config.least_overlaps[1]), np.flatnonzero(ids == EGO)]
            yield self._forecast_losses(sample, bev, found[torch.from_numpy(kept)], owners[kept], lines)

    def _forecast_losses(
        self, sample: Sample, bev: Tensor, agents: Detections, owners: np.ndarray, lines: MapQueries
    ) -> dict[str, Tensor]:
        objects = sample.objects[-1]
        forecast, plan = self._forecast(bev, agents, lines, sample.command, sample.shots[-1].ego)
        losses = forecast_losses.plan_losses(plan, objects.paths[-1, NEAR_STEPS:][:PLAN_STEPS], sample.obstacles)
        truth = forecast_losses.true_paths(agents.codes, owners, objects, self.config)
        losses |= {"motion": forecast_losses.motion_loss(forecast, truth), "occupancy": plan.new_zeros(())}
        if len(rows := _vehicles(torch.from_numpy(objects.boxes.labels[owners]))):
            tracks = objects.boxes.notes["track"][owners[rows.numpy()]]
            truth = plan.new_tensor(sample.occupied(list(tracks), self.config.occupancy_cells))
            both = self.occupancy(bev, agents, forecast, rows)
            losses["occupancy"] = torch.stack([forecast_losses.occupancy_loss(each, truth) for each in both]).sum()
        return losses


def _vehicles(labels: Tensor) -> Tensor:
    """The rows of the agents that are vehicles, without the ego car."""
    return torch.isin(labels[:-1], labels.new_tensor(VEHICLES)).nonzero()[:, 0]


def _boxes(found: Detections, ego_from_bev: np.ndarray) -> Boxes:
    boxes = decoded(_numpy(found.codes.double()), _numpy(found.logits.argmax(dim=1)))
    return replace(boxes, centers=boxes.centers + boxes.sizes * [0, 0, 0.5]).transformed(ego_from_bev)


def _numpy(tensor: Tensor) -> Any:
    return tensor.cpu().numpy()
