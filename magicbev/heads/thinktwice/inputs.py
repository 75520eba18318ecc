"""From observations to what the encoder takes: frames, voxels, and the state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from magicbev.heads.bevdet import views
from magicbev.heads.bevdet.views import Geometry
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.scene import Observation, Rig, frames
from magicbev.scene.perception import COMMANDS

MIRROR = np.diag([1.0, -1, 1, 1])
STATE_WIDTH, VOXEL_FEATURES, SPEED = 3 + len(COMMANDS), 3, 12.0
_LOW, _HIGH = -0.3, 3.7


class Seen(NamedTuple):
    """What the image networks made of a frame: features (V, h, w, C) and their lift (1, C, y, x)."""

    features: Tensor
    lifted: Tensor
    depth: Tensor | None = None
    segmentation: Tensor | None = None


@dataclass(eq=False)
class Frame:
    """One moment's cameras, with their bytes (V, H, W, 3) until those have been `seen` for good."""

    geometry: Geometry
    pixels: np.ndarray | None
    seen: Seen | None = None

    @classmethod
    def of(cls, observation: Observation, config: ThinkTwiceConfig, rng: np.random.Generator | None = None) -> "Frame":
        """Augmented, if there is an `rng`."""
        camera, size = config.bevdet, config.bevdet.input_size
        changes = views.image_changes(rng, len(observation.rig), size, camera.augmentation) if rng else None
        return cls(Geometry.plain(observation, size, changes), views.input_pixels(observation, camera, changes))

    @property
    def world_from_ego(self) -> np.ndarray:
        """The car's pose."""
        return self.geometry.world_from_key

    @property
    def pixel_from_ego(self) -> np.ndarray:
        """(V, 3, 4) to pixels times depth."""
        own = self.geometry
        return own.input_from_image @ own.intrinsics @ np.linalg.inv(own.key_from_camera(own))[:, :3]


class Sweep(NamedTuple):
    """Returns (N, 4), with their intensity, in the ego frame of their moment."""

    points: np.ndarray
    world_from_ego: np.ndarray

    @classmethod
    def of(cls, lidar: np.ndarray, rig: Rig, world_from_ego: np.ndarray) -> "Sweep":
        """From rows of x, y, z and intensity in the LiDAR's frame."""
        return cls(np.c_[frames.transform(rig.ego_from_lidar, lidar[:, :3]), lidar[:, 3]], world_from_ego)


@dataclass(frozen=True, eq=False)
class Situation:
    """All that one plan is made from. Frames are the newest first."""

    frames: Sequence[Frame]
    voxels: np.ndarray | None
    state: np.ndarray
    mirrored: bool = False
    """The cameras' side of the world is to be swapped. The voxels and the state already are."""


def state(speed: float, target: np.ndarray, command: str) -> np.ndarray:
    """(6,) the speed and the target point, both over `SPEED`, and the command."""
    return np.r_[speed / SPEED, target / SPEED, np.equal(COMMANDS, command)]


def voxels(sweeps: Sequence[Sweep], config: ThinkTwiceConfig) -> np.ndarray:
    """(3 * slices, y, x) each voxel's count, mean intensity and mean age. The first sweep is the present one."""
    grid_from_world, side = np.linalg.inv(sweeps[0].world_from_ego @ config.ego_from_grid), config.cells
    places = np.concatenate([frames.transform(grid_from_world @ pose, points[:, :3]) for points, pose in sweeps])
    intensities = np.concatenate([points[:, 3] for points, _ in sweeps]) / 100
    ages = np.repeat(np.arange(len(sweeps)), [len(points) for points, _ in sweeps])
    steps = [config.cell, config.cell, (_HIGH - _LOW) / config.lidar_slices]
    cells = np.floor((places - [-config.reach, -config.reach, _LOW]) / steps)
    inside = ((cells >= 0) & (cells < [side, side, config.lidar_slices])).all(axis=1)
    flat, size = (cells[inside] @ [1, side, side**2]).astype(int), config.lidar_slices * side**2
    counts = np.bincount(flat, minlength=size)
    means = [np.bincount(flat, each[inside], size) / counts.clip(min=1) for each in (intensities, ages)]
    return np.reshape([np.log1p(counts) / 3, *means], (-1, side, side)).astype(np.float32)
