"""Small changes to a scene. Each returns a new one, whose labels follow the change."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from magicbev.errors import InputError
from magicbev.scene import frames
from magicbev.scene.bev_map import BevMap
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import DEFAULT_SIZES, class_id
from magicbev.storage import digest


class Edits:
    """`Scene`'s edits. A changed layout or rig has no recording: the old images and LiDAR would not match it."""

    def add_box(self, label: str | int, center: ArrayLike, **rest: Any) -> Self:
        """With one more box, the last. It takes a scene file's `size`, `yaw` or `yaw_deg`, and `velocity`."""
        box = Boxes.from_list([{"label": label, "center": center, **rest}])
        return self._edited(boxes=self._own.boxes + box)

    def remove_box(self, index: int) -> Self:
        """Without that box. Those after it move up by one."""
        return self._edited(boxes=self._own.boxes[~self._only(index)])

    def move_box(self, index: int, forward: float = 0.0, left: float = 0.0, up: float = 0.0) -> Self:
        """With that box shifted by metres along the ego car's axes."""
        return self._shifted(self._only(index), [forward, left, up], 0)

    def turn_box(self, index: int, yaw: float) -> Self:
        """With that box, and its velocity, turned anticlockwise by `yaw` radians."""
        return self._shifted(self._only(index), 0, yaw)

    def relabel_box(self, index: int, label: str | int, resize: bool = True) -> Self:
        """With that box of another class, and unless `resize` is off, of that class's usual size on the same ground."""
        boxes, chosen = self._own.boxes, self._only(index)
        labels, sizes, notes = boxes.labels.copy(), boxes.sizes.copy(), boxes.unmeasured(keep=~chosen).notes.copy()
        labels[chosen] = class_id(label)
        sizes[chosen] = DEFAULT_SIZES[class_id(label)] if resize else sizes[chosen]
        for name in ("category", "attributes", "track"):
            notes[name][chosen] = ""
        centers = boxes.centers + (sizes - boxes.sizes) * [0, 0, 0.5]
        return self._edited(boxes=replace(boxes, centers=centers, sizes=sizes, labels=labels, notes=notes))

    def jitter(self, seed: int, metres: float = 0.3, radians: float = 0.05) -> Self:
        """With every box moved along the ground and turned at random, by these standard deviations."""
        noise = np.random.default_rng(seed).normal(size=(len(self._own.boxes), 3))
        return self._shifted(~self._own.boxes.hidden, noise * [metres, metres, 0], noise[:, 2] * radians)

    def move_ego(self, forward: float = 0.0, left: float = 0.0, yaw: float = 0.0) -> Self:
        """From where the ego car would be after that move. The map and the boxes stay where they are in the world."""
        return self.seen_from(frames.planar_pose(*frames.checked([forward, left, yaw], "The move", (3,))))

    def seen_from(self, ego_from_new: np.ndarray) -> Self:
        """As `move_ego`, to any pose."""
        own, new_from_ego = self._own, np.linalg.inv(ego_from_new)
        bev_map: BevMap = own.bev_map.seen_from(ego_from_new)
        boxes, ignored = (each.transformed(new_from_ego) for each in (own.boxes, own.ignored))
        pose = {"world_from_ego": own.world_from_ego @ ego_from_new, "world_from_exposures": None, "can_bus": None}
        return self._edited(bev_map=bev_map, boxes=boxes, ignored=ignored, **pose)

    def with_boxes(self, boxes: Boxes, ignored: Boxes | None = None) -> Self:
        """With these in place of its own."""
        return self._edited(boxes=boxes, ignored=self._own.ignored if ignored is None else ignored)

    def with_rig(self, rig: Any) -> Self:
        """Through other cameras: a `Rig`, or a list of them as in a scene file."""
        return self._edited(rig=rig, world_from_exposures=None, boxes=self._own.boxes.unmeasured())

    def with_prompt(self, prompt: str) -> Self:
        """With another prompt. The layout is the same, so its LiDAR still holds."""
        return replace(self._own, prompt=prompt)

    @property
    def _own(self) -> Any:
        return self

    def _only(self, index: int) -> np.ndarray:
        count = len(self._own.boxes)
        if not isinstance(index, int | np.integer) or not -count <= index < count:
            raise InputError(f"There is no box {index!r}. The scene has {count}, numbered from 0.")
        return np.arange(count) == index % count

    def _shifted(self, chosen: np.ndarray, offsets: ArrayLike, turns: ArrayLike) -> Self:
        boxes, angles = self._own.boxes.unmeasured(keep=~chosen), chosen * np.asarray(turns, float)
        velocities = (boxes.velocities @ [1, 1j]) * np.exp(1j * angles)
        changes = {"centers": boxes.centers + chosen[:, None] * np.asarray(offsets), "yaws": boxes.yaws + angles}
        return self._edited(boxes=replace(boxes, velocities=np.c_[velocities.real, velocities.imag], **changes))

    def _edited(self, **changes: Any) -> Self:
        """What was out of sight behind something outside the layout is taken to be so still."""
        scene = replace(self._own, recording=None, **changes)
        boxes, ignored = (each.unmeasured(keep=each.hidden) for each in (scene.boxes, scene.ignored))
        content = (boxes.corners, boxes.labels, scene.world_from_ego, scene.rig.intrinsics, scene.rig.ego_from_camera)
        token = scene.token and digest(scene.token, *(array.round(6).tolist() for array in content))
        return replace(scene, boxes=boxes, ignored=ignored, token=token)
