"""From a training example to a situation and its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from magicbev.heads.contract import Example
from magicbev.heads.thinktwice import inputs, raster
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.inputs import Frame, Situation, Sweep
from magicbev.scene import Observation, Scene, outcomes, vehicle
from magicbev.scene.perception import PLAN_STEPS

_DISCOUNT, _TARGET_NOISE = 0.9, 0.4


class Labels(NamedTuple):
    """What the driver did. All is NaN from where the clip ends or the driver errs."""

    waypoints: np.ndarray
    controls: np.ndarray
    """(6, 2) from 0 to 1."""
    value: np.ndarray
    """The discounted progress, which stands in for the reward of the original's teacher."""
    rasters: np.ndarray
    """Of the present and the six steps, each around its own pose."""


@dataclass(frozen=True, eq=False)
class Sample:
    """An example, read."""

    situation: Situation
    labels: Labels
    image_targets: tuple[Tensor, Tensor] | None


class Reader:
    """What it makes of a scene is kept for as long as the loader keeps that scene."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        self.config = config
        self._frames: WeakKeyDictionary[Scene, Frame] = WeakKeyDictionary()
        self._rasters: WeakKeyDictionary[Scene, np.ndarray] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[ThinkTwiceConfig]]:
        return Reader, (self.config,)

    def sample(self, example: Example) -> Sample:
        """Half are mirrored, if the example has an `rng`."""
        config, scene, rng = self.config, example.scene, example.rng
        scenes = [] if config.teacher_only else [scene, *example.history[: config.history]]
        frames = [self._frame(each, rng if config.augment else None) for each in scenes]
        senses = config.lidar and scenes and (rng.random() < config.lidar_share if rng else config.lidar_share > 0)
        voxels = self._voxels(scenes) if senses else None

        route, side = outcomes.route(scene, example.future), np.array([1, -1 if rng and rng.random() < 0.5 else 1])
        # Blurred, or a target that is exactly straight ahead would give away that the car is not going to move.
        target = route[config.target_metres] + (rng.normal(0, _TARGET_NOISE, 2) if rng else 0)
        bus = outcomes.with_can_bus(scene, example.history, example.future).can_bus
        state = inputs.state(bus["vel"][0] if bus else 0, target * side, outcomes.route_command(route * side))
        is_mirrored = bool(side[1] < 0)
        voxels = voxels[:, ::-1] if voxels is not None and is_mirrored else voxels
        is_supervised = frames and (config.bevdet.depth_weight or config.segmentation_weight)
        targets = raster.image_targets(scene, frames[0].geometry, config) if is_supervised else None
        return Sample(Situation(frames, voxels, state, is_mirrored), self._labels(example, side), targets)

    def _labels(self, example: Example, side: np.ndarray) -> Labels:
        scene, future = example.scene, outcomes.exemplary(example.future[:PLAN_STEPS])
        waypoints = outcomes.ego_path(scene, future)
        controls = outcomes.controls(scene, example.history, future) * side
        shares = (controls - vehicle.LEAST_CONTROL) / (vehicle.MOST_CONTROL - vehicle.LEAST_CONTROL)
        progress = np.linalg.norm(np.diff(waypoints, axis=0, prepend=0), axis=1) @ _DISCOUNT ** np.arange(PLAN_STEPS)
        shown = [scene] if self.config.teacher_only else [scene, *future, *[scene] * (PLAN_STEPS - len(future))]
        rasters = np.array([self._raster(each) for each in shown])
        rasters = raster.mirrored(rasters) if side[1] < 0 else rasters
        return Labels(waypoints * side, shares.clip(0.01, 0.99), progress / inputs.SPEED, rasters)

    def _frame(self, scene: Scene, rng: np.random.Generator | None) -> Frame:
        if rng:
            return Frame.of(Observation.of(scene), self.config, rng)
        if scene not in self._frames:
            self._frames[scene] = Frame.of(Observation.of(scene), self.config)
        return self._frames[scene]

    def _raster(self, scene: Scene) -> np.ndarray:
        if scene not in self._rasters:
            self._rasters[scene] = raster.raster(scene, self.config)
        return self._rasters[scene]

    def _voxels(self, scenes: Sequence[Scene]) -> np.ndarray | None:
        found = [(each, each.recording.lidar() if each.recording else None) for each in scenes]
        sweeps = [Sweep.of(points, each.rig, each.world_from_ego) for each, points in found if points is not None]
        return inputs.voxels(sweeps, self.config) if len(sweeps) == len(scenes) else None
