"""3D boxes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from magicbev.errors import InputError, unknown
from magicbev.scene import frames
from magicbev.scene.classes import CLASSES, IGNORED, class_id
from magicbev.scene.schema import MAX_BOXES, BoxSpec
from magicbev.storage import validate

UNIT_CORNERS = np.array(list(product((1.0, -1.0), repeat=3)))
"""(8, 3) signs along length, width and height. The first four corners are the front."""

NOTES = np.dtype(
    [
        ("token", object),
        ("track", object),
        ("category", object),
        ("attributes", object),
        ("visibility", np.int8),
        ("lidar_points", np.int32),
        ("radar_points", np.int32),
    ]
)
"""What a dataset says of a box besides its geometry. Attributes are names joined by spaces; visibility is 1 to 4."""

UNMEASURED = -2  # not -1, which Lyft's tables hold and an export has to keep


def blank_notes(count: int) -> np.ndarray:
    """Notes of boxes that no dataset has described."""
    return np.array([("", "", "", "", 0, UNMEASURED, 0)] * count, dtype=NOTES)


@dataclass(frozen=True, eq=False, init=False)
class Boxes:
    """N immutable boxes in the ego frame.

    Attributes:
        centers: (N, 3) geometric centres.
        sizes: (N, 3) length, width and height.
        yaws: (N,) radians, anticlockwise from +x.
        labels: (N,) indices into `CLASSES`.
        tilts: (N, 2) pitch and roll. A recorded box is upright in the world, so it leans as the ego car does.
        velocities: (N, 2) metres a second over the ground, along the ego's axes; NaN where unknown.
        notes: (N,) records of `NOTES`.
    """

    centers: np.ndarray
    sizes: np.ndarray
    yaws: np.ndarray
    labels: np.ndarray
    tilts: np.ndarray
    velocities: np.ndarray
    notes: np.ndarray

    def __init__(
        self,
        centers: ArrayLike = (),
        sizes: ArrayLike = (),
        yaws: ArrayLike = (),
        labels: Iterable[int | str] = (),
        tilts: ArrayLike | None = None,
        velocities: ArrayLike | None = None,
        notes: np.ndarray | None = None,
    ) -> None:
        centers = frames.checked(centers, "Box centers", (-1, 3))
        count = len(centers)
        if count > MAX_BOXES:
            raise InputError(f"A scene may hold {MAX_BOXES} boxes, got {count}. Leave out the distant ones.")
        # Only boxes that come with a dataset's notes may be of a category outside the ten classes.
        ids = [
            IGNORED if notes is not None and label == IGNORED else class_id(label) for label in frames.to_numpy(labels)
        ]
        values = {
            "centers": centers,
            "sizes": frames.checked(sizes, "Box sizes", (count, 3)),
            "yaws": frames.checked(yaws, "Box yaws", (count,)),
            "labels": frames.checked(ids, "Box labels", (count,), np.int64),
            "tilts": frames.checked(np.zeros((count, 2)) if tilts is None else tilts, "Box tilts", (count, 2)),
            "velocities": np.full((count, 2), np.nan) if velocities is None else np.array(velocities, float),
            "notes": blank_notes(count) if notes is None else notes.copy(),
        }
        if values["velocities"].shape != (count, 2):
            raise InputError(f"Box velocities must have shape ({count}, 2), got {values['velocities'].shape}.")
        for index in np.flatnonzero((values["sizes"] <= 0).any(axis=1)):
            raise InputError(
                f"Box {index} has size {values['sizes'][index].tolist()}. Give length, width and height above zero."
            )
        for name, array in values.items():
            array.setflags(write=False)
            object.__setattr__(self, name, array)

    @classmethod
    def from_list(cls, boxes: "Boxes | Iterable[Mapping[str, Any] | BoxSpec] | None") -> "Boxes":
        """Boxes from mappings with `label`, `center`, and optionally `size`, `yaw` or `yaw_deg`, and `velocity`."""
        if isinstance(boxes, Boxes):
            return boxes
        if hasattr(boxes, "shape") or (isinstance(boxes, list) and boxes and np.ndim(boxes[0]) == 1):
            raise InputError("A bare box array is ambiguous. Use Boxes.from_array(array, labels, convention=...).")
        specs = validate(list[BoxSpec], [] if boxes is None else boxes, "boxes")
        if not specs:
            return cls()
        centers, sizes, yaws, labels, velocities = zip(*(spec.resolved() for spec in specs), strict=True)
        return cls(centers, sizes, yaws, labels, velocities=velocities)

    @classmethod
    def from_array(
        cls,
        array: ArrayLike,
        labels: Iterable[int | str],
        *,
        convention: Literal["ego", "mmdet3d", "magicdrive"],
        ego_from_lidar: ArrayLike | None = None,
    ) -> "Boxes":
        """Boxes from rows of seven numbers, or nine with a velocity.

        | convention | frame | row |
        |---|---|---|
        | `ego` | ego | x, y, z of the centre, length, width, height, yaw |
        | `mmdet3d` | LiDAR | x, y, z of the **bottom** centre, length, width, height, yaw (mmdet3d 1.x tensors) |
        | `magicdrive` | LiDAR | x, y, z of the centre, width, length, height, -yaw - pi/2 (`gt_bboxes_3d`) |

        `ego_from_lidar` is the LiDAR's mount, by default that of nuScenes.
        """
        from magicbev.scene.rig import Rig

        if convention not in (conventions := ("ego", "mmdet3d", "magicdrive")):
            raise unknown("box convention", convention, conventions)
        rows = np.array(frames.to_numpy(array), dtype=float)
        rows = rows if rows.size else np.zeros((0, 7))
        if rows.ndim != 2 or rows.shape[1] not in (7, 9):
            raise InputError(f"A box array must have shape (N, 7), or (N, 9) with velocities, got {rows.shape}.")
        centers, sizes, yaws = rows[:, :3], rows[:, 3:6], rows[:, 6]
        if convention == "mmdet3d":
            centers = centers + sizes * [0, 0, 0.5]
        if convention == "magicdrive":
            sizes, yaws = sizes[:, [1, 0, 2]], -yaws - np.pi / 2
        boxes = cls(centers, sizes, yaws, labels, velocities=rows[:, 7:] if rows.shape[1] == 9 else None)
        if convention == "ego":
            return boxes
        mount = Rig.nuscenes().ego_from_lidar if ego_from_lidar is None else ego_from_lidar
        return boxes.transformed(frames.checked_poses(mount, "ego_from_lidar"))

    def __len__(self) -> int:
        return len(self.centers)

    def __getitem__(self, selection: int | slice | ArrayLike) -> "Boxes":
        rows = np.atleast_1d(np.arange(len(self))[selection])
        return Boxes(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Boxes") -> "Boxes":
        return Boxes(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return ["ignored" if label == IGNORED else CLASSES[label] for label in self.labels]

    @property
    def has_points(self) -> np.ndarray:
        """(N,) false for boxes known to hold no LiDAR or radar point, which nuScenes neither trains on nor scores."""
        return self.notes["lidar_points"] + self.notes["radar_points"] != 0

    @property
    def hidden(self) -> np.ndarray:
        """(N,) true for boxes that a recording shows to be out of sight, as behind a building."""
        return ~self.has_points & (self.notes["visibility"] <= 1)

    @property
    def moving(self) -> np.ndarray:
        """(N,) true for boxes known to be faster than half a metre a second."""
        return np.linalg.norm(self.velocities, axis=1) > 0.5

    @cached_property
    def rotations(self) -> np.ndarray:
        """(N, 3, 3), whose columns point along each box's length, width and height."""
        return frames.rotation_from_angles(np.column_stack([self.yaws, self.tilts]))

    @property
    def half_axes(self) -> np.ndarray:
        """(N, 3, 3), whose columns reach from each centre to the front, left and top face."""
        return self.rotations * self.sizes[:, None] / 2

    @property
    def corners(self) -> np.ndarray:
        """(N, 8, 3), in the order of `UNIT_CORNERS`."""
        return self.centers[:, None] + UNIT_CORNERS @ self.half_axes.swapaxes(1, 2)

    @property
    def footprints(self) -> np.ndarray:
        """(N, 4, 2) outlines seen from above, anticlockwise."""
        return self.corners[:, [1, 5, 7, 3], :2] / 2 + self.corners[:, [0, 4, 6, 2], :2] / 2

    def contains(self, points: np.ndarray) -> np.ndarray:
        """(N, M) whether each box holds each of the points (M, 3)."""
        return (np.abs((points - self.centers[:, None]) @ self.rotations) <= self.sizes[:, None] / 2).all(axis=-1)

    def unmeasured(self, keep: ArrayLike = False) -> "Boxes":
        """As annotations of a new sample: without tokens, and but for those to `keep`, without points or visibility."""
        notes, blank, lost = self.notes.copy(), blank_notes(1), ~np.broadcast_to(keep, len(self)).astype(bool)
        notes["token"] = ""
        for name in ("visibility", "lidar_points", "radar_points"):
            notes[name][lost] = blank[name]
        return replace(self, notes=notes)

    def transformed(self, new_from_ego: np.ndarray) -> "Boxes":
        """The same boxes, described in another frame."""
        angles = frames.angles_from_rotation(new_from_ego[:3, :3] @ self.rotations)
        return replace(
            self,
            centers=frames.transform(new_from_ego, self.centers),
            yaws=angles[:, 0],
            tilts=angles[:, 1:],
            velocities=frames.turn_level(new_from_ego, self.velocities),
        )
