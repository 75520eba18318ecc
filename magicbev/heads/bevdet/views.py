"""From an observation to the network's input: resized or augmented images, and the geometry that goes with them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from magicbev.heads.bevdet.config import Augmentation, BEVDetConfig
from magicbev.heads.layers.transfer import sent
from magicbev.scene import Crop, Observation, frames

UNCHANGED = np.eye(3)
MEAN, SPREAD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True, eq=False)
class Geometry:
    """One frame's cameras. Intrinsics are those of a 1600x900 image, as the camera-aware depth net expects."""

    intrinsics: np.ndarray
    input_from_image: np.ndarray
    world_from_camera: np.ndarray
    world_from_key: np.ndarray
    """The frame that features are lifted into."""
    world_from_labels: np.ndarray
    """The frame that boxes are in."""

    @classmethod
    def plain(cls, observation: Observation, size: tuple[int, int], changes: np.ndarray | None = None) -> "Geometry":
        """In the ego frame, with `changes` (V, 3, 3) applied after each image's resize to `size`."""
        rig, pose = observation.rig, observation.world_from_ego
        resize = np.stack([crop.matrix for crop in rig.crops(size)])
        resize = (resize if changes is None else changes @ resize) @ np.linalg.inv(rig.full_size_from_image)
        return cls(
            rig.full_size_from_image @ rig.intrinsics, resize, pose @ observation.cameras.ego_from_camera, pose, pose
        )

    @classmethod
    def of(cls, observation: Observation, config: BEVDetConfig, changes: np.ndarray | None = None) -> "Geometry":
        """In the frames of the settings' convention."""
        geometry, names = cls.plain(observation, config.input_size, changes), observation.rig.names
        exposures = observation.world_from_exposures
        if config.convention != "bevdet" or exposures is None or not {"CAM_FRONT_LEFT", "CAM_FRONT"} <= set(names):
            return geometry
        # BEVDet lifts at one camera's moment and labels at another's, and its weights have learned the difference.
        key, labels = (exposures[names.index(name)] for name in ("CAM_FRONT_LEFT", "CAM_FRONT"))
        return replace(geometry, world_from_key=key, world_from_labels=labels)

    def key_from_camera(self, now: "Geometry") -> np.ndarray:
        """(V, 4, 4) these cameras in the key frame of the moment `now`."""
        return np.linalg.inv(now.world_from_key) @ self.world_from_camera

    def key_from_pixel(self, key_from_camera: np.ndarray, bev_change: np.ndarray) -> np.ndarray:
        """(V, 3, 4) from input pixels times depth to the BEV."""
        rays = key_from_camera[:, :3, :3] @ np.linalg.inv(self.input_from_image @ self.intrinsics)
        # Rounded, so that a rig which has not changed is found in the cache of indices.
        return (bev_change @ np.concatenate([rays, key_from_camera[:, :3, 3:]], axis=2)).round(11) + 0.0

    def camera_vectors(self, bev_change: np.ndarray) -> np.ndarray:
        """(V, 27) the calibration and augmentation, as the camera-aware depth net reads them."""
        lens = self.intrinsics[:, [0, 1, 0, 1], [0, 1, 2, 2]]
        change = np.tile(bev_change[[0, 0, 1, 1, 2], [0, 1, 0, 1, 2]], (len(lens), 1))
        matrices = self.input_from_image[:, :2].reshape(-1, 6), self.key_from_camera(self)[:, :3].reshape(-1, 12)
        return np.column_stack([lens, matrices[0], change, matrices[1]])

    @property
    def horizons(self) -> np.ndarray:
        """(V, 3) that take (u, v, 1) to ten over the depth at which the pixel's ray meets the ground."""
        up = self.key_from_pixel(self.key_from_camera(self), UNCHANGED)[:, 2]
        return -10 * up[:, :3] / up[:, 3:].clip(min=0.1)

    def warp(self, now: "Geometry", change: np.ndarray, config: BEVDetConfig) -> Tensor:
        """(y, x, 2) where each cell of the moment `now` lies in this one's BEV, for `grid_sample`."""
        motion, flat = now.key_from_camera(now)[0] @ np.linalg.inv(self.key_from_camera(now)[0]), change[:2, :2]
        # BEVDet takes a cell to lie at its corner.
        start = -config.reach + (0 if config.convention == "bevdet" else config.cell / 2)
        axis = start + config.cell * np.arange(config.frustum.cells)
        places = frames.transform(motion, np.stack(np.meshgrid(axis, axis), axis=-1) @ np.linalg.inv(flat).T) @ flat.T
        return torch.tensor(2 * (places - start) / (axis[-1] - start) - 1).float()

    def depth_map(self, world_points: np.ndarray, size: tuple[int, int]) -> Tensor:
        """(V, H, W) the nearest point's depth at each input pixel, and 0 where there is none."""
        depth = torch.zeros(len(self.intrinsics), size[0] * size[1])
        for view, pose in enumerate(np.linalg.inv(self.world_from_camera)):
            points = frames.transform(pose, world_points) @ (self.input_from_image @ self.intrinsics)[view].T
            points = points[points[:, 2] > 0.5]
            u, v = np.floor(points[:, :2] / points[:, 2:]).astype(int).T
            inside = (u >= 0) & (u < size[1]) & (v >= 0) & (v < size[0])
            pixels, values = torch.tensor((v * size[1] + u)[inside]), torch.tensor(points[inside, 2]).float()
            depth[view].scatter_reduce_(0, pixels, values, "amin", include_self=False)
        return depth.unflatten(1, size)


def fitted(observation: Observation, size: tuple[int, int]) -> list[Any]:
    """Its images, resized and cut side by side: on one thread that takes longer than a GPU's networks do."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        images = (image.convert("RGB") for image in observation.images)
        return list(threads.map(Crop.apply, observation.rig.crops(size), images))


def input_pixels(observation: Observation, config: BEVDetConfig, changes: np.ndarray | None = None) -> np.ndarray:
    """(V, H, W, 3) bytes."""
    if changes is None:
        return np.stack(fitted(observation, config.input_size))
    views, crops = [], observation.rig.crops(config.input_size)
    for view, (image, crop) in enumerate(zip(observation.images, crops, strict=True)):
        whole = np.array(image.convert("RGB").resize(crop.scaled[::-1], Image.Resampling.BICUBIC))
        # OpenCV counts from the first pixel's centre, and we from its corner.
        matrix = _shift(-0.5, -0.5) @ changes[view] @ _shift(0.5 - crop.window[0], 0.5 - crop.window[1])
        views.append(cv2.warpAffine(whole, matrix[:2], config.input_size[::-1]))
    return np.stack(views)


def network_input(pixels: Tensor, horizons: Tensor, config: BEVDetConfig) -> Tensor:
    """(N, C, H, W) from `input_pixels` and `Geometry.horizons`."""
    if config.convention == "bevdet":
        pixels = pixels.flip(-1)  # BEVDet swaps to BGR, and then applies ImageNet's RGB constants
    mean, spread = sent([MEAN, SPREAD], pixels.device).float()
    images = (pixels - mean) / spread
    if config.horizon_input:
        across, down, constant = horizons.T[..., None, None]
        v, u = (torch.arange(side, device=pixels.device) + 0.5 for side in config.input_size)
        images = torch.cat([images, (across * u + (down * v[:, None] + constant))[..., None]], dim=-1)
    return images.permute(0, 3, 1, 2)


def image_changes(rng: np.random.Generator, views: int, size: tuple[int, int], settings: Augmentation) -> np.ndarray:
    """(V, 3, 3) a random scale about a point of the lower edge, a flip and a rotation for each camera."""
    height, width = size
    changes = []
    for _ in range(views):
        scale, flip = rng.uniform(*settings.image_scale), -1 if settings.image_flip and rng.random() < 0.5 else 1
        scaled = _shift(rng.random() * width * (1 - scale), height * (1 - scale)) @ np.diag([scale, scale, 1])
        turned = _turn(rng, settings.image_rotation_deg) @ np.diag([flip, 1, 1])
        changes.append(_shift(width / 2, height / 2) @ turned @ _shift(-width / 2, -height / 2) @ scaled)
    return np.stack(changes)


def bev_change(rng: np.random.Generator, settings: Augmentation) -> np.ndarray:
    """(3, 3) a random turn, scale and flips of the ego frame."""
    flips = [*(rng.choice([-1, 1], 2) if settings.bev_flip else (1, 1)), 1]
    return np.diag(flips) @ _turn(rng, settings.bev_rotation_deg) * rng.uniform(*settings.bev_scale)


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _turn(rng: np.random.Generator, most_deg: float) -> np.ndarray:
    return frames.planar_pose(0, 0, np.radians(rng.uniform(-most_deg, most_deg)))[:3, :3]
