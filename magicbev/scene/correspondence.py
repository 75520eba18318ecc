"""Where another camera, or another moment, sees the same point. Only the layout is known: its boxes and the ground."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.scene import frames
from magicbev.scene.raycast import Rays, Solids, cast
from magicbev.scene.rig import Rig
from magicbev.scene.scene import Scene

FAR = 1000.0
"""Metres to what is neither a box nor the ground."""


@dataclass(frozen=True, eq=False)
class Places:
    """For each of (V, H, W) points, where the camera that has it nearest to its middle sees it."""

    view: Tensor
    """-1 where no camera does, or another box hides it."""
    position: Tensor
    """(V, H, W, 2) across and down that image, from 0 to 1."""
    depth_behind: Tensor
    """How many metres the point lies behind the surface seen there. The far side of a box lies behind its near one."""


def stacked_grid(position: Tensor, row: Tensor, rows: int, size: Sequence[int]) -> Tensor:
    """For `read_stacked`, from positions (..., 2) in the images numbered `row` (...), of so many of this size."""
    # Kept half a cell from the edge, so that no image bleeds into the next.
    x, y = (own.clamp(0.5 / side, 1 - 0.5 / side) for own, side in zip(position.unbind(-1), size[::-1], strict=True))
    return 2 * torch.stack([x, (row + y) / rows], dim=-1) - 1


def read_stacked(images: Tensor, grid: Tensor) -> Tensor:
    """(C, R, h, w) bilinear readings of images (rows, C, H, W), any of which each point of (R, h, w, 2) may name."""
    stacked = images.transpose(0, 1).flatten(1, 2)[None]
    return functional.grid_sample(stacked, grid.flatten(0, 1)[None], align_corners=False).view(-1, *grid.shape[:3])


class Sight:
    """The layout along a grid of each camera's rays: the `box` that each meets, or -1, and at what `distance`."""

    def __init__(self, scene: Scene, cameras: Rig, size: tuple[int, int], device: torch.device | str = "cpu") -> None:
        self.scene, self.cameras, self.rays = scene, cameras, Rays.from_rig(cameras, size, device)
        hits, ground = cast(self.rays, Solids.cuboids(scene.boxes, device)), self.rays.ground_distance
        self.box = hits.solid.where(hits.distance < ground, -1)
        self.distance = torch.minimum(hits.distance, ground).clamp(max=FAR)

    def in_other_views(self, scenery_distance: float) -> Places:
        """Where the other cameras see each point. Scenery is taken to be no further than `scenery_distance`."""
        distance = self.distance.where(self.box >= 0, self.distance.clamp(max=scenery_distance))
        return self._places(self.rays.points(distance).permute(1, 2, 3, 0), self.box, "other")

    def at_moment(self, other: "Sight", distance: float | None = None) -> Places:
        """Where another moment's cameras see each point, or else the still point at `distance` along each ray."""
        box = self.box if distance is None else torch.full_like(self.box, -1)
        points = self.rays.points(self.distance if distance is None else torch.full_like(self.distance, distance))
        own, theirs = self.scene.boxes, other.scene.boxes
        numbers = {track: number for number, track in enumerate(theirs.notes["track"]) if track}
        # The last entry of each table is for what is not a box.
        partners = np.array([*(numbers.get(track, -1) for track in own.notes["track"]), -1])
        motions = np.tile(np.linalg.inv(other.scene.world_from_ego) @ self.scene.world_from_ego, (len(own) + 1, 1, 1))
        tracked = np.flatnonzero(partners >= 0)
        before, after = (frames.pose(boxes.centers, boxes.rotations) for boxes in (own, theirs))
        motions[tracked] = after[partners[tracked]] @ np.linalg.inv(before[tracked])

        motion, partner = points.new_tensor(motions[:, :3])[box], box.new_tensor(partners)[box]
        moved = (motion[..., :3] * points.permute(1, 2, 3, 0)[..., None, :]).sum(dim=-1) + motion[..., 3]
        places = other._places(moved, partner, "any")
        return Places(places.view.where((box < 0) | (partner >= 0), -1), places.position, places.depth_behind)

    def _places(self, points: Tensor, box: Tensor, views: Literal["any", "other"]) -> Places:
        """Of points (V, H, W, 3) in this moment's ego frame, each on one of its boxes or on none."""
        cameras = self.cameras
        extent = np.column_stack([cameras.image_sizes[:, ::-1], np.ones(len(cameras))])[..., None]
        matrices = points.new_tensor(cameras.intrinsics @ np.linalg.inv(cameras.ego_from_camera)[:, :3] / extent)
        projected = (matrices[:, None, None, None, :, :3] * points[..., None, :]).sum(dim=-1)
        projected += matrices[:, None, None, None, :, 3]
        positions = projected[..., :2] / projected[..., 2:].clamp(min=1e-3)
        off_centre = (positions - 0.5).abs()
        inside = (off_centre < 0.5).all(dim=-1) & (projected[..., 2] > 1e-3)
        if views == "other":
            inside.diagonal().fill_(False)
        least, view = off_centre[..., 0].where(inside, torch.inf).min(dim=0)
        position = positions.take_along_dim(view[None, ..., None], dim=0)[0].clamp(0, 1 - 1e-6)

        column, row = (position * position.new_tensor(self.box.shape[:0:-1])).long().unbind(dim=-1)
        behind = (points - self.rays.origins[view]).norm(dim=-1) - self.distance[view, row, column]
        there = self.box[view, row, column]
        hidden = (there >= 0) & (there != box) & (behind > 0)
        return Places(view.where(least.isfinite() & ~hidden, -1), position, behind)
