"""A head as a driver, and where its images come from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from magicbev.data.courses import Course
from magicbev.data.simulator import IMAGE_SIZE
from magicbev.data.simulator.stage import Stage
from magicbev.errors import InputError
from magicbev.scene import Observation, Scene, outcomes, sensing
from magicbev.workflows.closed_loop import Turn
from magicbev.workflows.judging import Follower, Judge

Cameras = Callable[[Scene], Scene]
"""Gives one drive's scenes their images, in order."""


def rendered(course: Course, seed: int) -> Cameras:
    """The simulator's pictures: of its own town, or of any other layout in open country."""
    stage, rig = Stage.of(course.clip[0], seed), course.clip[0].rig.cropped(IMAGE_SIZE)

    def cameras(scene: Scene) -> Scene:
        shot = stage.shot(replace(scene, rig=rig))
        return shot.with_images(shot.images())

    return cameras


def generated(course: Course, seed: int, pipe: Any, **options: Any) -> Cameras:
    """A video pipeline's, each frame drawn after those before it."""
    stage, reel = Stage.of(course.clip[0]), pipe.reel(generator=torch.Generator().manual_seed(seed), **options)

    def cameras(scene: Scene) -> Scene:
        shot = stage.shot(scene)
        # The generator is not asked for what the town's buildings hide.
        (latents,) = reel.extend([sensing.observed(shot) if len(stage.scenery) else scene])
        return shot.with_images(pipe.decode(latents[None])[0], pipe.info.keep_width)

    return cameras


class Chauffeur:
    """A `Driver`. Its head sees the images, the CAN bus and the route, and LiDAR only if it cannot do without."""

    def __init__(self, judge: Judge, cameras: Cameras) -> None:
        self._judge, self._cameras, self._follower = judge, cameras, Follower(judge.head, temporal=True)
        self.shown: Scene
        """The latest scene, with its images."""

    def __call__(self, turn: Turn) -> np.ndarray:
        self.shown = self._cameras(turn.scene)
        observation = Observation.of(self.shown, self._judge.head.needs_lidar, outcomes.route_command(turn.route))
        plan = self._follower.predict(replace(observation, route=turn.route)).plan
        if plan is None:
            raise InputError(f"{self._judge.name} gives no plan, so it cannot drive. Use thinktwice or uniad.")
        return plan
