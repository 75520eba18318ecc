"""Camera rigs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from magicbev.errors import InputError
from magicbev.scene import frames
from magicbev.scene.schema import CameraSpec
from magicbev.storage import validate

MAX_CAMERAS = 32
MAX_IMAGE_SIDE = 8192
NO_NEIGHBOUR = -1
_MAX_GAP = np.radians(10)  # cameras whose fields of view are further apart than this share nothing

# Takes a camera's axes (x right, y down, z ahead) to those of a body that looks along +x.
_BODY_FROM_CAMERA = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])

# nuScenes' Boston car: focal length, principal point, position, quaternion.
_NUSCENES = {
    "CAM_FRONT_LEFT": (1257.86, 827.24, 450.92, (1.575, 0.501, 1.507), (0.68121, -0.66875, 0.21017, -0.21108)),
    "CAM_FRONT": (1252.81, 826.59, 469.98, (1.722, 0.005, 1.495), (0.50772, -0.49734, 0.49837, -0.49648)),
    "CAM_FRONT_RIGHT": (1256.75, 817.79, 451.95, (1.581, -0.499, 1.517), (0.20335, -0.19146, 0.67857, -0.67936)),
    "CAM_BACK_RIGHT": (1249.96, 825.38, 462.55, (1.059, -0.467, 1.551), (0.13819, -0.13797, -0.68933, 0.69763)),
    "CAM_BACK": (796.89, 857.78, 476.88, (0.055, 0.011, 1.568), (0.50680, -0.49776, -0.49878, 0.49659)),
    "CAM_BACK_LEFT": (1254.99, 829.58, 467.17, (1.049, 0.483, 1.562), (0.70486, -0.69073, -0.11209, 0.11617)),
}
_NUSCENES_LIDAR = frames.pose((0.986, 0, 1.84), frames.rotation_from_angles(np.radians([-90, 0, 0])))


@dataclass(frozen=True)
class Crop:
    """How a camera's image becomes a model's: scaled, centred sideways, and cut from the top, where the sky is.

    Sizes are (height, width). `keep` is the share of the width that is left.
    """

    source: tuple[int, int]
    size: tuple[int, int]
    keep: float = 1.0

    @property
    def scaled(self) -> tuple[int, int]:
        """The size of the whole image after scaling."""
        scale = max(self.size[0] / self.source[0], self.size[1] / self.keep / self.source[1])
        return round(self.source[0] * scale), round(self.source[1] * scale)

    @property
    def window(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the crop in the scaled image."""
        left = (self.scaled[1] - self.size[1]) // 2
        return left, self.scaled[0] - self.size[0], left + self.size[1], self.scaled[0]

    @property
    def valid_region(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the crop in the source image."""
        left, top, right, bottom = np.rint(np.divide(self.window, np.tile(self._scales, 2))).astype(int).tolist()
        return left, top, right, bottom

    @property
    def matrix(self) -> np.ndarray:
        """(3, 3) that takes source pixels, and so intrinsics, to the crop."""
        return np.array([[self._scales[0], 0, -self.window[0]], [0, self._scales[1], -self.window[1]], [0, 0, 1]])

    @property
    def _scales(self) -> np.ndarray:
        return np.divide(self.scaled, self.source)[::-1]

    def apply(self, image: Image.Image) -> Image.Image:
        """The crop of a source image."""
        return image.resize(self.scaled[::-1], Image.Resampling.BICUBIC).crop(self.window)

    def undo(self, image: Image.Image) -> Image.Image:
        """A cropped image at the source's size, black outside `valid_region`."""
        left, top, right, bottom = self.valid_region
        canvas = Image.new("RGB", self.source[::-1])
        canvas.paste(image.resize((right - left, bottom - top), Image.Resampling.BICUBIC), (left, top))
        return canvas


@dataclass(frozen=True, eq=False, init=False)
class Rig:
    """V pinhole cameras and a LiDAR mount. A camera's x is right, its y down and its z ahead.

    Attributes:
        names: one per camera.
        intrinsics: (V, 3, 3), in pixels of `image_sizes`.
        ego_from_camera: (V, 4, 4).
        image_sizes: (V, 2) height and width. One pair serves all cameras.
        ego_from_lidar: (4, 4), by default level and where nuScenes has it.
    """

    names: tuple[str, ...]
    intrinsics: np.ndarray
    ego_from_camera: np.ndarray
    image_sizes: np.ndarray
    ego_from_lidar: np.ndarray

    def __init__(
        self,
        names: Sequence[str],
        intrinsics: ArrayLike,
        ego_from_camera: ArrayLike,
        image_sizes: ArrayLike,
        ego_from_lidar: ArrayLike = _NUSCENES_LIDAR,
    ) -> None:
        views = len(names)
        if not 1 <= views <= MAX_CAMERAS:
            raise InputError(f"A rig needs 1 to {MAX_CAMERAS} cameras, got {views}.")
        # Names become folders of an exported dataset.
        folded = {name.upper() for name in names} - {"LIDAR_TOP"}
        if len(folded) < views or not all(re.fullmatch(r"[\w-]{1,64}", name) for name in names):
            raise InputError(f"Camera names must differ, and hold only letters, digits, - and _. Got {list(names)}.")
        sizes = np.tile(image_sizes, (views, 1)) if np.shape(image_sizes) == (2,) else image_sizes
        values = {
            "names": tuple(names),
            "intrinsics": frames.checked(intrinsics, "Camera intrinsics", (views, 3, 3)),
            "ego_from_camera": frames.checked_poses(ego_from_camera, "ego_from_camera", (views,)),
            "image_sizes": frames.checked(sizes, "Image sizes", (views, 2), np.int64),
            "ego_from_lidar": frames.checked_poses(ego_from_lidar, "ego_from_lidar"),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)
        if (self.intrinsics[:, [0, 1], [0, 1]] <= 0).any() or not np.allclose(self.intrinsics[:, 2], [0, 0, 1]):
            raise InputError("Camera intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0.")
        if self.image_sizes.min() < 1 or self.image_sizes.max() > MAX_IMAGE_SIDE:
            raise InputError(f"Image sides must be 1 to {MAX_IMAGE_SIDE} pixels, got {self.image_sizes.tolist()}.")

    @staticmethod
    @cache
    def nuscenes() -> "Rig":
        """nuScenes' six 1600x900 cameras: front-left, front, front-right, back-right, back, back-left."""
        intrinsics = [[[focal, 0, cx], [0, focal, cy], [0, 0, 1]] for focal, cx, cy, *_ in _NUSCENES.values()]
        poses = [frames.pose(at, frames.rotation_from_quaternion(turn)) for *_, at, turn in _NUSCENES.values()]
        return Rig(list(_NUSCENES), np.array(intrinsics), poses, (900, 1600))

    @classmethod
    def from_cameras(cls, cameras: Iterable[Mapping[str, Any] | CameraSpec]) -> "Rig":
        """A rig from mappings with `name`, `position`, `yaw_deg` and the optional keys of a scene file's cameras."""
        specs = validate(list[CameraSpec], cameras, "rig")
        intrinsics, poses = [], []
        for spec in specs:
            focal = spec.width / 2 / np.tan(np.radians(spec.fov_deg) / 2)
            cx, cy = spec.principal_point or (spec.width / 2, spec.height / 2)
            intrinsics.append([[focal, 0, cx], [0, focal, cy], [0, 0, 1]])
            body = frames.rotation_from_angles(np.radians([spec.yaw_deg, spec.pitch_deg, spec.roll_deg]))
            poses.append(frames.pose(spec.position, body @ _BODY_FROM_CAMERA))
        return cls(
            [spec.name for spec in specs], np.array(intrinsics), poses, [(spec.height, spec.width) for spec in specs]
        )

    def cameras(self) -> list[dict[str, Any]]:
        """What `from_cameras` takes. Its pixels are square, so each camera keeps only its horizontal focal length."""
        angles = np.degrees(frames.angles_from_rotation(self.ego_from_camera[:, :3, :3] @ _BODY_FROM_CAMERA.T))
        columns = {
            "position": self.ego_from_camera[:, :3, 3],
            **dict(zip(("yaw_deg", "pitch_deg", "roll_deg"), angles.T, strict=True)),
            "fov_deg": np.degrees(self.fields_of_view),
            **dict(zip(("height", "width"), self.image_sizes.T, strict=True)),
            "principal_point": self.intrinsics[:, :2, 2],
        }
        return [
            {"name": name} | {k: own[view].round(4).tolist() for k, own in columns.items()}
            for view, name in enumerate(self.names)
        ]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def headings(self) -> np.ndarray:
        """(V,) where each optical axis points, in radians anticlockwise from forward."""
        return np.arctan2(self.ego_from_camera[:, 1, 2], self.ego_from_camera[:, 0, 2])

    @property
    def fields_of_view(self) -> np.ndarray:
        """(V,) horizontal, in radians."""
        return 2 * np.arctan(self.image_sizes[:, 1] / 2 / self.intrinsics[:, 0, 0])

    @property
    def full_size_from_image(self) -> np.ndarray:
        """(V, 3, 3) from each image's pixels to those of a 1600x900 image with the same width and lower edge."""
        height, width = self.image_sizes.T
        matrices = np.eye(3) * np.stack([1600 / width, 1600 / width, np.ones(len(self))], axis=1)[:, None]
        matrices[:, 1, 2] = 900 - height * 1600 / width
        return matrices

    @property
    def ego_from_bev(self) -> np.ndarray:
        """The frame of UniAD's and ViDAR's grids, x right and y ahead: the LiDAR's if it is mounted as nuScenes' is."""
        apart = np.abs(self.ego_from_lidar - _NUSCENES_LIDAR).max()
        return self.ego_from_lidar if apart < 0.1 else _NUSCENES_LIDAR

    @cached_property
    def neighbours(self) -> np.ndarray:
        """(V, 2) the camera that continues each view on its left and on its right, or `NO_NEIGHBOUR`."""
        half = self.fields_of_view / 2
        columns = []
        for side in (1, -1):
            turn = (side * (self.headings - self.headings[:, None]) + np.pi) % (2 * np.pi) - np.pi
            sees_further = turn + half > half[:, None] + 1e-6
            gap = np.maximum(turn - half, -half[:, None]) - half[:, None]  # negative where they overlap
            cost = np.where(sees_further & (gap < _MAX_GAP), gap, np.inf)
            columns.append(np.where(np.isfinite(cost.min(axis=1)), cost.argmin(axis=1), NO_NEIGHBOUR))
        return np.stack(columns, axis=1)

    def require_sizes(self, images: Sequence[Image.Image]) -> None:
        """Refuse images for which its intrinsics would be wrong."""
        if (sizes := [list(image.size[::-1]) for image in images]) != self.image_sizes.tolist():
            raise InputError(
                f"The images are {sizes} in height and width, but the rig describes {self.image_sizes.tolist()}. "
                "For a pipeline's images, give rig.cropped(size)."
            )

    def crops(self, size: tuple[int, int], keep: float = 1.0) -> list[Crop]:
        """How each camera's image is brought to `size`."""
        return [Crop((height, width), size, keep) for height, width in self.image_sizes.tolist()]

    def cropped(self, size: tuple[int, int], keep: float = 1.0) -> "Rig":
        """The rig whose images are those crops."""
        matrices = np.stack([crop.matrix for crop in self.crops(size, keep)])
        return replace(self, intrinsics=matrices @ self.intrinsics, image_sizes=np.array(size))

    def exposed(self, world_from_ego: np.ndarray, world_from_exposures: np.ndarray | None) -> "Rig":
        """The rig with each camera where it was when it fired, in the frame of `world_from_ego`."""
        if world_from_exposures is None:
            return self
        return replace(
            self, ego_from_camera=np.linalg.inv(world_from_ego) @ world_from_exposures @ self.ego_from_camera
        )

    def project(self, points: np.ndarray) -> np.ndarray:
        """(V, ..., 3) homogeneous pixels of ego-frame points (..., 3): u and v times depth, then depth."""
        image_from_ego = self.intrinsics @ np.linalg.inv(self.ego_from_camera)[:, :3]
        return np.stack([points @ matrix[:, :3].T + matrix[:, 3] for matrix in image_from_ego])

    def sees(self, corners: np.ndarray) -> np.ndarray:
        """(V, N) whether each box of `corners` (N, 8, 3) may reach into each view. Occlusion plays no part."""
        u, v, depth = np.moveaxis(self.project(corners), -1, 0)
        height, width = self.image_sizes.T[:, :, None, None]
        inside_planes = np.stack([depth, u, v, width * depth - u, height * depth - v]) > 0
        return inside_planes.any(axis=-1).all(axis=0)
