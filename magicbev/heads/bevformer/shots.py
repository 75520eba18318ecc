"""From an observation to what the encoder takes: pixels, projections, and the ego car's motion."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from magicbev.heads.bevdet.views import UNCHANGED, Geometry, fitted
from magicbev.heads.bevformer.config import SPAN, EncoderConfig
from magicbev.scene import Observation, Rig, frames
from magicbev.scene.perception import GRAVITY

_MESSAGE = ("accel", "rotation_rate", "vel")


@dataclass(frozen=True, eq=False)
class Ego:
    """The car at one moment."""

    world_from_ego: np.ndarray
    ego_from_bev: np.ndarray
    seconds: float
    can_bus: np.ndarray
    """(9,) acceleration, rotation rate and velocity; zeros where unknown."""
    scalar_part: float
    """Of the pose's quaternion."""

    @classmethod
    def of(cls, observation: Observation) -> "Ego":
        """The car that made this observation."""
        message, pose = observation.can_bus or {}, observation.world_from_ego
        orientation = message.get("orientation", frames.quaternion_from_rotation(pose[:3, :3]))
        can_bus = np.concatenate([frames.checked(message.get(k, (0, 0, 0)), f"can_bus[{k!r}]", (3,)) for k in _MESSAGE])
        return cls(pose, observation.rig.ego_from_bev, observation.timestamp / 1e6, can_bus, orientation[0])

    @property
    def world_from_bev(self) -> np.ndarray:
        """Where its grid is."""
        return self.world_from_ego @ self.ego_from_bev

    @property
    def yaw(self) -> float:
        """From 0 to 2 pi."""
        return float(frames.heading(self.world_from_ego)) % (2 * np.pi)

    @property
    def velocity(self) -> np.ndarray:
        """(2,) along the grid's axes."""
        return frames.turn_level(np.linalg.inv(self.ego_from_bev), self.can_bus[6:8])

    @property
    def status(self) -> np.ndarray:
        """(9,) the CAN bus without gravity, scaled to about one."""
        return (self.can_bus - np.eye(9)[2] * GRAVITY * self.can_bus.any()) * np.repeat([0.5, 4, 0.2], 3)


@dataclass(frozen=True, eq=False)
class Motion:
    """How the car moved between two frames, as an encoder is told of it."""

    vector: np.ndarray
    """(18,) for the queries."""
    before_from_now: np.ndarray
    """(2, 3) that aligns the earlier BEV, in coordinates from -1 to 1."""
    shift: np.ndarray
    """(2,) what is left to add to the references, as a share of the grid's side."""

    @classmethod
    def of(cls, now: Ego, before: Ego, convention: str) -> "Motion":
        """`before` is `now` itself at a clip's start."""
        if convention == "magicbev":
            relative = np.linalg.inv(before.world_from_bev) @ now.world_from_bev
            vector = np.r_[relative[:3, 3] / 2, np.zeros(4), now.status, 0, 8 * frames.heading(relative)]
            return cls(vector, relative[:2, [0, 1, 3]] / [1, 1, SPAN[0] / 2], np.zeros(2))
        # BEVFormer's loader gives the travel along the world's axes, the quaternion's scalar part four times over, and
        # a turn in degrees that jumps by 360. The earlier BEV is only turned; the references make up for the travel.
        travel, turn = (now.world_from_ego - before.world_from_ego)[:3, 3], now.yaw - before.yaw
        vector = np.r_[travel, [now.scalar_part] * 4, now.can_bus, now.yaw, np.degrees(turn)]
        axes = now.world_from_bev if convention == "vidar" else frames.planar_pose(0, 0, now.yaw - np.pi / 2)
        return cls(vector, frames.planar_pose(0, 0, turn)[:2, [0, 1, 3]], (travel @ axes[:3, :2]) / SPAN[0])


@dataclass(frozen=True, eq=False)
class Shot:
    """One frame's V images, as bytes (V, H, W, 3), and the cameras that took them."""

    pixels: np.ndarray
    geometry: Geometry
    ego: Ego

    @classmethod
    def of(cls, observation: Observation, config: EncoderConfig, rng: np.random.Generator | None = None) -> "Shot":
        """Augmented, if there is an `rng`."""
        images = fitted(observation, config.image_size)
        pixels = np.stack([np.array(_recoloured(image, rng) if rng else image) for image in images])
        if rng and rng.random() < 0.7:
            period = int(rng.integers(2, pixels.shape[1]))
            rows, columns = (
                (np.arange(side) + rng.integers(period)) % period < period / 2 for side in pixels.shape[1:3]
            )
            pixels[:, rows[:, None] & columns] = 114
        return cls(pixels, Geometry.plain(observation, config.image_size), Ego.of(observation))

    @property
    def pixel_from_bev(self) -> np.ndarray:
        """(V, 3, 4) to pixels times depth."""
        lenses = self.geometry.input_from_image @ self.geometry.intrinsics
        return lenses @ (np.linalg.inv(self.geometry.world_from_camera) @ self.ego.world_from_bev)[:, :3]

    @property
    def raised_from_pixel(self) -> np.ndarray:
        """(V, 3, 4) the other way, with heights from the ground."""
        poses = np.linalg.inv(self.ego.world_from_bev) @ self.geometry.world_from_camera
        poses[:, 2, 3] += self.ego.ego_from_bev[2, 3]
        return self.geometry.key_from_pixel(poses, UNCHANGED).round(8) + 0.0

    @property
    def places(self) -> np.ndarray:
        """(V,) for each camera, the one of nuScenes' that faces most like it, in the published weights' order."""
        ahead = self.geometry.key_from_camera(self.geometry)[:, :2, 2]
        usual = Rig.nuscenes().ego_from_camera[[1, 2, 0, 4, 5, 3], :2, 2]
        return (ahead @ usual.T).argmax(axis=1)


def _recoloured(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for kind, spread in ((ImageEnhance.Brightness, 0.25), (ImageEnhance.Contrast, 0.5), (ImageEnhance.Color, 0.5)):
        image = kind(image).enhance(1 + rng.uniform(-spread, spread)) if rng.random() < 0.5 else image
    return image
