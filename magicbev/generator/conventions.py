"""From a scene to a layout: our own way, and the way that MagicDrive's published weights were trained."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from magicbev.generator import links
from magicbev.generator.layout import Layout, Slot
from magicbev.scene import Boxes, Rig, Scene, frames, projection
from magicbev.scene.correspondence import Sight
from magicbev.scene.raycast import Rays

MAP_REACH = 50.0
PROJECTION_DETAIL = 4
"""Projected pixels to a latent cell's side."""

# Signs along length and width, and the share of the height, in mmdet3d's order of corners.
_MAGICDRIVE_CORNERS = np.array([[1, 1, -1, -1, 1, 1, -1, -1], [-1, -1, -1, -1, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1, 1, 0]]).T


@dataclass(frozen=True)
class LayoutFormat:
    """What one model expects of its layouts."""

    convention: str
    map_cells: int
    image_size: tuple[int, int]
    keep_width: float
    latent_size: tuple[int, int]
    inputs: tuple[str, ...] = ()
    """Which it takes of `geometry`, `overlap` and `motion`."""

    def layout(self, scene: Scene, device: torch.device | str = "cpu", before: Scene | None = None) -> Layout:
        """The layout of a scene that may follow another. What is cast on `device` stays there."""
        scene, cameras = self._shown(scene), scene.cameras.cropped(self.image_size, self.keep_width)
        cell = 2 * MAP_REACH / self.map_cells
        if self.convention == "magicdrive":
            layout = _magicdrive_layout(scene, cell)
        else:
            layout = _ego_layout(scene, cameras, cell)
        if not self.inputs:
            return layout
        sight = self.sight(scene, device)
        if "geometry" in self.inputs:
            height, width = (PROJECTION_DETAIL * side for side in self.latent_size)
            fine = Rays.from_rig(cameras, (height, width), device)
            pictures = [projection.project_boxes(scene.boxes, fine), projection.project_map(scene.bev_map, fine)]
            rays = projection.describe_rays(sight.rays)
            layout = replace(layout, projections=torch.cat(pictures, dim=1)[None], rays=rays[None])
        if "overlap" in self.inputs:
            layout = replace(layout, overlaps=links.overlap_links(sight)[None])
        if "motion" in self.inputs:
            earlier = None if before is None else self.sight(before, device)
            layout = replace(layout, motion=links.motion_links(sight, earlier)[None])
        return layout

    def sight(self, scene: Scene, device: torch.device | str = "cpu") -> Sight:
        """What each latent cell's ray meets."""
        cameras = scene.cameras.cropped(self.image_size, self.keep_width)
        return Sight(self._shown(scene), cameras, self.latent_size, device)

    def _shown(self, scene: Scene) -> Scene:
        """A model that is given hidden boxes learns to hide some of those that it is asked for. MagicDrive's are."""
        hidden = scene.boxes.hidden
        return replace(scene, boxes=scene.boxes[~hidden]) if self.convention == "ego" and hidden.any() else scene


def _ego_layout(scene: Scene, cameras: Rig, cell: float) -> Layout:
    """Each view gets the boxes in its field of view, in its own frame. All numbers are brought near 1."""
    corners = scene.boxes.corners
    in_view = np.stack([frames.transform(pose, corners) for pose in np.linalg.inv(cameras.ego_from_camera)])
    parameters = np.concatenate(
        [cameras.intrinsics / cameras.image_sizes[0, 1], cameras.ego_from_camera[:, :3]], axis=2
    )
    raster = scene.bev_map.rasterize(MAP_REACH, cell)
    return _pack(scene, raster, parameters, in_view / 25, cameras.sees(corners), Slot.FILLER)


def _magicdrive_layout(scene: Scene, cell: float) -> Layout:
    """Everything is in the LiDAR's frame, and shorter box lists are padded with nulls that the weights attend to."""
    lidar_from_ego = np.linalg.inv(scene.rig.ego_from_lidar)
    lidar_from_camera = lidar_from_ego @ scene.cameras.ego_from_camera
    corners = magicdrive_corners(scene.boxes.transformed(lidar_from_ego))
    # A view keeps every box in the half-space before it, judged by the box at its true height.
    true_corners = corners - scene.boxes.sizes[:, None] * [0, 0, 0.5]
    kept = np.stack([frames.transform(pose, true_corners)[..., 2] > 0 for pose in np.linalg.inv(lidar_from_camera)])
    # The weights read the intrinsics of nuScenes' 1600x900 images, at whatever size they draw.
    parameters = np.concatenate(
        [scene.rig.full_size_from_image @ scene.rig.intrinsics, lidar_from_camera[:, :3]], axis=2
    )
    raster = scene.bev_map.rasterize(MAP_REACH, cell, scene.rig.ego_from_lidar)
    return _pack(scene, raster, parameters, np.stack([corners] * len(scene.rig)), kept.any(axis=-1), Slot.NULL)


def magicdrive_corners(boxes: Boxes) -> np.ndarray:
    """(N, 8, 3) corners of LiDAR-frame boxes, upright and half their height too high.

    MagicDrive takes each box's centre for its bottom centre, and its heading from pyquaternion's yaw.
    """
    yaws = np.arctan2(-boxes.rotations[:, 0, 1], boxes.rotations[:, 0, 0])
    upright = frames.rotation_from_angles(np.column_stack([yaws, np.zeros((len(boxes), 2))]))
    return boxes.centers[:, None] + (_MAGICDRIVE_CORNERS * boxes.sizes[:, None] * [0.5, 0.5, 1]) @ upright.swapaxes(
        1, 2
    )


def is_like_nuscenes(rig: Rig) -> bool:
    """Whether the cameras are nuScenes' own, in order, to within the spread of its cars' calibrations."""
    usual = Rig.nuscenes()
    if len(rig) != len(usual):
        return False
    apart = np.linalg.inv(usual.ego_from_camera) @ rig.ego_from_camera
    turn = np.arccos(((np.trace(apart[:, :3, :3], axis1=1, axis2=2) - 1) / 2).clip(-1, 1))
    same_lens = np.allclose(rig.full_size_from_image @ rig.intrinsics, usual.intrinsics, rtol=0.01, atol=55)
    return same_lens and turn.max() < np.radians(4) and np.linalg.norm(apart[:, :3, 3], axis=1).max() < 0.25


def _pack(
    scene: Scene, raster: np.ndarray, cameras: np.ndarray, corners: np.ndarray, kept: np.ndarray, padding: Slot
) -> Layout:
    """A layout in which each view's `kept` boxes (V, N) come first, in their order."""
    order = np.argsort(~kept, axis=1, kind="stable")[:, : kept.sum(axis=1).max()]
    views = np.arange(len(kept))[:, None]
    filled = kept[views, order]
    return Layout(
        maps=torch.tensor(raster[None]),
        cameras=torch.tensor(cameras[None], dtype=torch.float32),
        corners=torch.tensor((corners[views, order] * filled[..., None, None])[None], dtype=torch.float32),
        labels=torch.tensor((scene.boxes.labels[order] * filled)[None]),
        slots=torch.tensor(np.where(filled, Slot.BOX, padding)[None]),
        neighbours=torch.tensor(scene.rig.neighbours[None]),
        null_cameras=torch.tensor([False]),
    )
