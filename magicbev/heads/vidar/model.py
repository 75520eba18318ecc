"""The head: a few frames make a BEV, the decoder rolls it forward, and rays are cast through each step's occupancy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from magicbev.errors import InputError
from magicbev.heads import upstream
from magicbev.heads.bevformer.encoder import Past, Seen
from magicbev.heads.bevformer.head import BevFormerHead
from magicbev.heads.bevformer.shots import Shot
from magicbev.heads.contract import Example
from magicbev.heads.vidar import published
from magicbev.heads.vidar.config import ViDARConfig
from magicbev.heads.vidar.decoder import FutureDecoder
from magicbev.heads.vidar.movers import Movers, flow_losses, true_flow
from magicbev.heads.vidar.rays import Volume
from magicbev.scene import Observation, Prediction, Scene, frames, sensing
from magicbev.scene.perception import PLAN_STEPS, STEP
from magicbev.storage import validate

_NOW, _SLOT_WEIGHTS = 3, (0.2, 0.4, 0.6, 1.0, 1.2)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Returns to learn, in the BEV frame of a step."""

    step: int
    slot: int
    origin: np.ndarray
    points: np.ndarray
    is_synthetic: bool


@dataclass(frozen=True, eq=False)
class Sample:
    """An example, read: its frames from the oldest, the car's poses from the present on, and the sweeps."""

    shots: list[Shot]
    poses: np.ndarray
    sweeps: list[Sweep]
    flow: np.ndarray | None


class ViDAR(BevFormerHead):
    """Says where the observation's `beams` will end. Its keyword arguments are those of `ViDARConfig`."""

    config: ViDARConfig
    needs_beams = True
    future = PLAN_STEPS
    optional = ("movers",)

    def __init__(self, **config: Any) -> None:
        super().__init__(settings := validate(ViDARConfig, config, "vidar"))
        self.decoder = FutureDecoder(settings) if settings.decoder_layers else None
        self.movers = Movers(settings) if settings.movers else None
        self.occupancy = nn.Linear(settings.width, settings.heights * settings.slots)

    @classmethod
    def from_pretrained(cls, name: str | Path, **hub_options: Any) -> Self:
        """Load a folder or a hub id of ours, or one of ViDAR's published `.pth` files."""
        if Path(name).suffix != ".pth":
            return super().from_pretrained(name, **hub_options)
        return upstream.loaded(cls, *published.read(Path(name).expanduser()), name)

    @torch.no_grad()
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        """An observation without beams only adds to the history, which costs little more than the backbone."""
        predictions, new_states = [], []
        for observation, state in zip(observations, states or [None] * len(observations), strict=True):
            seen = (*(state or ()), self.encoder.see(Shot.of(observation, self.config)))
            new_states.append(seen[max(len(seen) - self.history, 0) :] or None)
            predictions.append(Prediction(clouds=self._clouds(seen, observation) if observation.beams else None))
        return predictions, new_states

    def volumes(self, seen: Sequence[Seen], poses: np.ndarray) -> list[Tensor]:
        """Each step's logits (slots, z, y, x), from frames up to the present and the car's poses from then on."""
        return self._forecast(seen, poses)[0]

    def _forecast(self, seen: Sequence[Seen], poses: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        """The volumes, and the movers' flow."""
        if len(poses) > 1 and self.decoder is None:
            raise InputError(
                "These ViDAR weights have no future decoder, so they cannot forecast. They serve as an encoder "
                "(encoder_from in a recipe). To forecast, use the 3future checkpoint."
            )
        past = None
        with torch.no_grad():
            for each in seen[:-1]:
                past = Past(each.ego, self.encoder(each, past))
        torch.clear_autocast_cache()  # or older versions of torch reuse those passes' weights, which have no gradient
        now, mount = self.encoder(seen[-1], past), seen[-1].ego.ego_from_bev
        bevs, bev, flow = [now], now, None
        if self.movers:
            bev = self.movers.left_behind(now, flow := self.movers(now))
        for step, pair in enumerate(pairwise(poses), 1):
            bevs.append(bev := self.decoder(bev, np.array(pair), mount))  # type: ignore[misc]
            if self.movers and flow is not None:
                later_from_now = np.linalg.inv(pair[1] @ mount) @ poses[0] @ mount
                bevs[-1] = bev + self.movers.carried(now, flow, later_from_now, step * STEP)
        return [self._slots(each) for each in bevs], flow

    def volume(self, slots: Tensor, slot: int = _NOW) -> Volume:
        """One of a step's slots, to cast rays through."""
        return Volume(slots[min(slot, len(slots) - 1)], self.config.ray_step, self.config.convention == "vidar")

    def collate(self, examples: Sequence[Example]) -> list[Sample]:
        return [self._sample(example) for example in examples]

    def loss(self, examples: Sequence[Example | Sample]) -> dict[str, Tensor]:
        errors, weights, dense, flows = [], [], [], []
        for sample in (each if isinstance(each, Sample) else self._sample(each) for each in examples):
            now = self.encoder.see(sample.shots[-1])
            with torch.no_grad():
                earlier = [self.encoder.see(shot) for shot in sample.shots[:-1]]
            volumes, flow = self._forecast([*earlier, now], sample.poses)
            if flow is not None:
                flows.append((flow, flow.new_tensor(sample.flow)))
            for sweep in sample.sweeps:
                volume, weight = self.volume(volumes[sweep.step], sweep.slot), _SLOT_WEIGHTS[sweep.slot]
                origin, points = (volume.logits.new_tensor(each) for each in (sweep.origin, sweep.points))
                errors.append(weight * volume.ray_losses(origin, points))
                weights.append(weight * len(errors[-1]))
                # A synthetic sweep says nothing of what the layout leaves out, such as buildings.
                if self.config.dense_weight and sweep.slot == _NOW:
                    dense.append(volume.dense_loss(origin, points, sweep.is_synthetic))
        losses = {"rays": torch.cat(errors).sum() / max(sum(weights), 1) + self.idle(self.decoder, self.movers)}
        losses |= flow_losses(*map(torch.cat, zip(*flows, strict=True))) if flows else {}
        return losses | ({"dense": self.config.dense_weight * torch.stack(dense).mean()} if dense else {})

    def _slots(self, bev: Tensor) -> Tensor:
        config = self.config
        logits = self.occupancy(bev).float().view(config.cells, -1, config.heights, config.slots).permute(3, 2, 0, 1)
        if config.slots == 1:
            return logits
        return torch.stack([own if slot == _NOW else own + logits[_NOW] for slot, own in enumerate(logits)])

    def _clouds(self, seen: Sequence[Seen], observation: Observation) -> list[np.ndarray]:
        poses = np.array([observation.world_from_ego, *(beams.world_from_ego for beams in observation.beams[1:])])
        bev_from_ego, clouds = np.linalg.inv(observation.rig.ego_from_bev), []
        for slots, beams in zip(self.volumes(seen, poses), observation.beams, strict=True):
            rays = frames.transform(bev_from_ego, beams.origin), beams.directions @ bev_from_ego[:3, :3].T
            ranges = self.volume(slots).ranges(*map(slots.new_tensor, rays)).cpu().numpy()
            clouds.append(beams.origin + beams.directions * ranges[:, None])
        return clouds

    def _sample(self, example: Example) -> Sample:
        config, scene, rng = self.config, example.scene, example.rng or np.random.default_rng(0)
        history = example.history[: config.history]
        steps = [scene, *example.future[: config.trained_steps if self.decoder else 0]]
        sweeps = [self._sweep(each, each, step, _NOW, rng) for step, each in enumerate(steps)]
        if config.slots > 1 and len(history) >= _NOW and example.future:
            others = zip((2, 1, 0, 4), (*history[:_NOW], example.future[0]), strict=True)
            sweeps += [self._sweep(each, scene, 0, slot, rng) for slot, each in others]
        augment = example.rng if config.augment else None
        shots = [Shot.of(Observation.of(each), config, augment) for each in (*reversed(history), scene)]
        moving = scene.boxes[scene.boxes.moving & scene.boxes.has_points]
        flow = (
            true_flow(moving.transformed(np.linalg.inv(scene.rig.ego_from_bev)), config.cells) if self.movers else None
        )
        return Sample(shots, np.array([each.world_from_ego for each in steps]), sweeps, flow)

    def _sweep(self, scene: Scene, seen_from: Scene, step: int, slot: int, rng: np.random.Generator) -> Sweep:
        """Thinned to a return in each cubic metre, so that the near ground does not outweigh the rest."""
        points, is_synthetic = sensing.returns(scene)
        bev_from_ego = np.linalg.inv(seen_from.world_from_ego @ seen_from.rig.ego_from_bev) @ scene.world_from_ego
        points, more = points[rng.permutation(len(points))], self.config.moving_rays
        moving = np.flatnonzero(sensing.on_moving(scene.boxes, points))[:more] if more else np.zeros(0, int)
        points = frames.transform(bev_from_ego, points)
        kept = np.sort(np.unique(np.floor(points) @ [1, 1e3, 1e6], return_index=True)[1])[: self.config.most_rays]
        origin = (bev_from_ego @ scene.rig.ego_from_lidar)[:3, 3]
        return Sweep(step, slot, origin, points[np.r_[kept, moving]], is_synthetic)
