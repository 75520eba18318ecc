"""The factors that `probe` sweeps. Each trial has one object of its own straight ahead, which is its last box."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely

from magicbev.scene import captions, frames, sensing
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import CLASSES
from magicbev.scene.scene import Scene

Levels = dict[str, tuple[Any, ...]]

OF_OBJECT: Levels = {"class": CLASSES, "distance": (10, 25, 35, 45), "occlusion": (0.35, 0.7)}
OF_RIG: Levels = {"pitch": (-5, 5), "height": (-0.4, 0.8)}
FACTORS: Levels = {"light": captions.LIGHTS[1:], "weather": captions.SKIES[1:], **OF_RIG, **OF_OBJECT}
UNITS = {"distance": " m", "occlusion": " hidden", "pitch": "° down", "height": " m higher"}

_METRES = 16.0


@dataclass(frozen=True)
class Setting:
    """One level of one factor. The baseline has none: a car 16 m ahead on a clear day."""

    factor: str = "baseline"
    level: str | float = ""

    def __str__(self) -> str:
        return f"{self.factor} {self.level}{UNITS.get(self.factor, '')}".strip()

    def trial(self, scene: Scene) -> Scene:
        """The scene at this setting. Its own boxes that would be in the way of any trial's object are left out."""
        given: dict[str, Any] = {self.factor: self.level}
        lane = shapely.box(0, -3, max(OF_OBJECT["distance"]) + 4, 3)
        boxes = scene.boxes[~shapely.intersects(lane, shapely.polygons(scene.boxes.footprints)) & ~scene.boxes.hidden]
        own = Boxes.from_list(
            [{"label": given.get("class", "car"), "center": [given.get("distance", _METRES), 0], "velocity": 0}]
        )
        if "occlusion" in given:
            own = _occluder(scene, own, given["occlusion"]) + own
        prompt = captions.with_conditions(scene.prompt, given.get("light", "day"), given.get("weather", "clear"))
        scene = scene.with_boxes(boxes + own).with_prompt(prompt)
        if self.factor not in OF_RIG:
            return scene
        down = frames.pose(np.zeros(3), frames.rotation_from_angles(np.radians([0, 0, -given.get("pitch", 0)])))
        higher = frames.pose([0, 0, given.get("height", 0)], np.eye(3))
        return scene.with_rig(replace(scene.rig, ego_from_camera=higher @ scene.rig.ego_from_camera @ down))


def settings(factors: list[str]) -> Iterator[Setting]:
    """The baseline, and then each level of these factors that differs from it."""
    yield Setting()
    yield from (Setting(factor, level) for factor in factors for level in FACTORS[factor] if level != "car")


def _occluder(scene: Scene, target: Boxes, hidden: float) -> Boxes:
    """A van in front of the target, as far aside as leaves that share of it hidden."""

    def van(aside: float) -> Boxes:
        return Boxes([[9, aside, 1.1]], [[4.6, 1.9, 2.2]], [0], ["car"], velocities=[[0, 0]])

    low, high = 0.0, 3.0
    for _ in range(6):
        middle = (low + high) / 2
        is_too_hidden = 1 - sensing.visible_shares(target + van(middle), scene.cameras)[0] > hidden
        low, high = (middle, high) if is_too_hidden else (low, middle)
    return van((low + high) / 2)
