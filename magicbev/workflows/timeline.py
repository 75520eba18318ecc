"""A clip in steps of half a second: what a forecasting head is told at each, and how its answers fare."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from magicbev.heads import Head
from magicbev.metrics import clouds, grids, planning
from magicbev.metrics.tallies import Tally
from magicbev.scene import Clip, Observation, Prediction, Scene, frames, map_lines, outcomes, sensing
from magicbev.scene.perception import OCCUPANCY_STEPS, PATH_STEPS, PLAN_STEPS, STEP, STEP_SLACK, Beams

CONSTANT_VELOCITY, HELD_STILL, TRUTH_HELD_STILL = "constant_velocity", "held_still", "truth_held_still"
HORIZONS = (2, 4, 6)
"""The steps at which clouds are scored."""

_OCCUPANCY_HISTORY = 2


class Timeline:
    """Steps are numbered from the clip's first frame. They end where the clip has no frame half a second on.

    Samples whose tokens are `skipped` are never steps.
    """

    def __init__(self, clip: Clip, skipped: Container[str] = ()) -> None:
        self.clip, self._skipped = clip, skipped
        self._returns: dict[int, tuple[np.ndarray, bool]] = {}
        self._maps: dict[int, dict[str, np.ndarray]] = {}
        self._vehicles = lru_cache(1)(self._true_occupancy)

    @cached_property
    def steps(self) -> dict[int, int]:
        """The step of each frame that is one."""
        times = np.array([np.inf if each.token in self._skipped else each.timestamp / 1e6 for each in self.clip.frames])
        chosen = [int(times.argmin())]
        while (gaps := np.abs(times - times[chosen[-1]] - STEP)).min() <= STEP_SLACK:
            chosen.append(int(gaps.argmin()))
        return {frame: step for step, frame in enumerate(chosen)}

    @cached_property
    def scenes(self) -> list[Scene]:
        """Of the steps."""
        return [self.clip[frame] for frame in self.steps]

    def after(self, step: int, count: int = PATH_STEPS) -> list[Scene]:
        """The next scenes, as many as there are."""
        return self.scenes[step + 1 : step + 1 + count]

    def returns(self, step: int) -> tuple[np.ndarray, bool]:
        """See `sensing.returns`."""
        if step not in self._returns:
            self._returns[step] = sensing.returns(self.scenes[step])
        return self._returns[step]

    def observation(self, step: int, shown: Scene, head: Head, lidar: bool = False) -> Observation:
        """With the images of `shown`. There are beams only where the clip has the head's history and every horizon."""
        beams, future = [], self.after(step)
        if head.needs_beams and step >= head.history and len(future) >= HORIZONS[-1]:
            for ahead, scene in enumerate(self.scenes[step : step + HORIZONS[-1] + 1]):
                is_scored = ahead in (0, *HORIZONS)
                beams.append(Beams.towards(self.returns(step + ahead)[0] if is_scored else np.zeros((0, 3)), scene))
        shown = replace(shown, can_bus=self._can_bus(step))
        observation = Observation.of(shown, lidar, outcomes.command(self.scenes[step], future), beams)
        if not head.needs_route:
            return observation
        route = outcomes.route(self.scenes[step], self.after(step, head.future))
        return replace(observation, route=route, command=outcomes.route_command(route))

    def tally(self, step: int, prediction: Prediction) -> Tally:
        """Of its map, occupancy, plan and clouds, against what happens from this step on."""
        scene, future, tally = self.scenes[step], self.after(step, PLAN_STEPS), Tally()
        if prediction.map:
            if step not in self._maps:
                self._maps[step] = map_lines.true_map(scene)
            tally |= grids.map_tally(prediction.map, self._maps[step])
        if prediction.occupancy is not None or prediction.plan is not None:
            vehicles, bev_from_ego = self._vehicles(step), np.linalg.inv(scene.rig.ego_from_bev)
            if prediction.occupancy is not None and step >= _OCCUPANCY_HISTORY and len(vehicles) >= OCCUPANCY_STEPS:
                tally |= grids.occupancy_tally(prediction.occupancy, vehicles[:OCCUPANCY_STEPS])
            if prediction.plan is not None:
                paths = prediction.plan, outcomes.ego_path(scene, future)[: len(future)]
                plan, truth = (frames.turn_level(bev_from_ego, path) for path in paths)
                tally |= planning.tally(planning.steps(plan, truth, vehicles[1:]))
        for ahead in (ahead for ahead in HORIZONS if ahead < min(len(prediction.clouds or ()), len(future) + 1)):
            errors = self._cloud_errors(step + ahead, (prediction.clouds or ())[ahead])
            tally |= {f"{name} at {ahead * STEP:g} s": sums for name, sums in errors.items()}
        return tally

    def baselines(self, step: int, prediction: Prediction) -> dict[str, Tally]:
        """The same for forecasts that foresee nothing."""
        result = {}
        if prediction.plan is not None:
            velocity = (self._can_bus(step) or {"vel": np.zeros(3)})["vel"][:2]
            plan = STEP * np.arange(1, PLAN_STEPS + 1)[:, None] * velocity
            result[CONSTANT_VELOCITY] = self.tally(step, Prediction(plan=plan))
        if prediction.clouds:
            poses = np.array([scene.world_from_ego for scene in self.scenes[step : step + len(prediction.clouds)]])
            for name, cloud in ((HELD_STILL, prediction.clouds[0]), (TRUTH_HELD_STILL, self.returns(step)[0])):
                held = [frames.transform(pose, cloud) for pose in np.linalg.inv(poses) @ poses[0]]
                result[name] = self.tally(step, Prediction(clouds=held))
        return result

    def _true_occupancy(self, step: int) -> np.ndarray:
        return outcomes.occupancy(self.scenes[step], [self.scenes[step], *self.after(step, PLAN_STEPS)])[0]

    def _can_bus(self, step: int) -> dict[str, np.ndarray] | None:
        return outcomes.with_can_bus(self.scenes[step], self.scenes[:step][::-1], self.after(step)).can_bus

    def _cloud_errors(self, step: int, cloud: np.ndarray) -> Tally:
        scene, truth = self.scenes[step], self.returns(step)[0]
        bev_from_ego = np.linalg.inv(scene.rig.ego_from_bev)
        points = (frames.transform(bev_from_ego, each) for each in (cloud, truth, scene.rig.ego_from_lidar[:3, 3]))
        return clouds.errors(*points, moving=sensing.on_moving(scene.boxes, truth))  # type: ignore[misc]
