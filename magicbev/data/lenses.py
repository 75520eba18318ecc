"""Users' own cameras: their calibration as it is typed, and their image files made pinholes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pydantic import Field

from magicbev.data.nuscenes.reader import read_image
from magicbev.errors import InputError, unknown
from magicbev.scene import Recording, Rig, frames
from magicbev.storage import Spec

Matrix = list[list[float]]
LENSES = {"pinhole": (0,), "radtan": (4, 5, 8), "fisheye": (4,)}
"""OpenCV's lens models, and how many coefficients each takes."""


class CameraEntry(Spec):
    """One camera. Its intrinsics are OpenCV's, in pixels of its image files."""

    name: str
    width: int
    height: int
    intrinsics: Matrix
    ego_from_camera: Matrix
    lens: str = "pinhole"
    distortion: list[float] = Field(default_factory=list)


class Lens:
    """Makes one camera a pinhole, with every pixel filled."""

    def __init__(self, camera: CameraEntry) -> None:
        if camera.lens not in LENSES:
            raise InputError(f"Camera {camera.name}: {unknown('lens model', camera.lens, LENSES)}")
        if len(camera.distortion) not in LENSES[camera.lens]:
            counts = " or ".join(map(str, LENSES[camera.lens]))
            raise InputError(f"Camera {camera.name}: a {camera.lens} lens takes {counts} distortion coefficients.")
        self._camera, self._size = camera, (camera.width, camera.height)
        self._given = frames.checked(camera.intrinsics, f"The intrinsics of {camera.name}", (3, 3))
        self._ideal, self._bend = self._given, np.array(camera.distortion)
        # A fisheye keeps its focal length, since a pinhole as wide as it would stretch the edges beyond use.
        if camera.lens == "radtan":
            self._ideal = cv2.getOptimalNewCameraMatrix(self._given, self._bend, self._size, 0)[0]
        # OpenCV counts from the first pixel's centre, and we from its corner.
        self.intrinsics = self._ideal + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])

    @cached_property
    def _maps(self) -> Any:
        module: Any = cv2.fisheye if self._camera.lens == "fisheye" else cv2
        return module.initUndistortRectifyMap(self._given, self._bend, np.eye(3), self._ideal, self._size, cv2.CV_32FC1)

    def read(self, path: Path) -> Image.Image:
        """The undistorted image."""
        image = read_image(path)
        if image.size != self._size:
            raise InputError(f"{path} is {image.size} in width and height, but {self._camera.name} is {self._size}.")
        if self._camera.lens == "pinhole":
            return image
        across, down = self._maps
        return Image.fromarray(cv2.remap(np.array(image), across, down, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE))


@dataclass(frozen=True, eq=False)
class Files(Recording):
    """An image file for each camera."""

    views: list[tuple[Lens, Path]]

    def images(self) -> list[Image.Image]:
        return [lens.read(path) for lens, path in self.views]

    def lidar(self) -> None:
        return None


def calibrated(cameras: list[CameraEntry], path: Path) -> tuple[Rig, list[Lens]]:
    """The rig of the undistorted images, and each camera's lens. Errors name `path`."""
    try:
        lenses = [Lens(camera) for camera in cameras]
        sizes, poses = [(c.height, c.width) for c in cameras], [c.ego_from_camera for c in cameras]
        return Rig([c.name for c in cameras], np.array([lens.intrinsics for lens in lenses]), poses, sizes), lenses
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
