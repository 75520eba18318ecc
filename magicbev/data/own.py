"""Your own recordings as clips: a manifest of cameras and classes, and for each drive its poses, images and boxes."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from PIL import Image
from pydantic import Field

from magicbev.data.nuscenes.reader import read_image
from magicbev.errors import InputError, unknown
from magicbev.scene import BevMap, Boxes, Clip, Recording, Rig, Scene, frames
from magicbev.scene.classes import class_id
from magicbev.scene.scene import Lazy
from magicbev.scene.schema import Points
from magicbev.storage import Spec, digest, read_typed, validate

_REACH = 850  # so that the maps of drives, which a dataset holds side by side, stay apart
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


class FrameEntry(Spec):
    """One moment. Its boxes are a scene file's, in its ego frame, with your own `label` and optionally a `track`."""

    time: float
    """In seconds."""
    world_from_ego: Matrix
    images: dict[str, Path]
    boxes: list[dict[str, Any]] = Field(default_factory=list)


class DriveEntry(Spec):
    """One drive's file. Paths are relative to it."""

    prompt: str = ""
    map: dict[str, list[Points]] = Field(default_factory=dict)
    """Outlines by layer, in the world frame."""
    frames: Annotated[list[FrameEntry], Field(min_length=1)]


class Manifest(Spec):
    """What all drives share."""

    version: Literal[1, "1"] = 1
    cameras: list[CameraEntry]
    classes: dict[str, str | None] = Field(default_factory=dict)
    """From your labels to magicbev's. Null leaves a class out."""
    drives: Annotated[list[Path], Field(min_length=1)]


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
class _Files(Recording):
    views: list[tuple[Lens, Path]]

    def images(self) -> list[Image.Image]:
        return [lens.read(path) for lens, path in self.views]

    def lidar(self) -> None:
        return None


def read_manifest(path: Path) -> tuple[list[Clip], str]:
    """The clips, and a fingerprint of the files that describe them. Everything but the images is checked now."""
    manifest = validate(Manifest, read_typed(path), path)
    try:
        lenses, cameras = [Lens(camera) for camera in manifest.cameras], manifest.cameras
        sizes, poses = [(c.height, c.width) for c in cameras], [c.ego_from_camera for c in cameras]
        rig = Rig([c.name for c in cameras], np.array([lens.intrinsics for lens in lenses]), poses, sizes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    clips, files = [], [path.parent / name for name in manifest.drives]
    for number, file in enumerate(files):
        drive = validate(DriveEntry, read_typed(file), file)
        drive.frames.sort(key=lambda frame: frame.time)
        if len({frame.time for frame in drive.frames}) < len(drive.frames):
            raise InputError(f"{file}: two frames have the same time.")
        read = partial(_scene, file, drive, manifest, rig, lenses, BevMap.from_shapes(drive.map))
        clips.append(Clip(f"{number:04}-{file.stem}", Lazy(read, range(len(drive.frames)))))
        for index in range(len(drive.frames)):
            read(index)
    return clips, digest([file.read_bytes().hex() for file in (path, *files)])


def _scene(
    file: Path, drive: DriveEntry, manifest: Manifest, rig: Rig, lenses: list[Lens], town: BevMap, index: int
) -> Scene:
    frame = drive.frames[index]
    try:
        for name in set(rig.names).symmetric_difference(frame.images):
            raise InputError(f"images must name each of {', '.join(rig.names)}, and {name} is missing or unknown.")
        first, pose = (frames.checked_poses(each.world_from_ego, "world_from_ego") for each in (drive.frames[0], frame))
        # Survey coordinates run to millions of metres, so each drive starts at the origin.
        start = frames.pose(first[:3, 3], np.eye(3))
        if np.linalg.norm(pose[:2, 3] - first[:2, 3]) > _REACH:
            raise InputError(f"it is more than {_REACH} m from the drive's start. Split the drive.")
        return Scene(
            drive.prompt,
            town.seen_from(pose),
            _boxes(frame.boxes, manifest.classes, str(file.resolve())),
            rig,
            np.linalg.inv(start) @ pose,
            timestamp=round(1e6 * frame.time),
            recording=_Files(
                [(lens, file.parent / frame.images[n]) for lens, n in zip(lenses, rig.names, strict=True)]
            ),
        )
    except InputError as error:
        raise InputError(f"{file}, the frame at {frame.time} s: {error}") from None


def _boxes(entries: list[dict[str, Any]], classes: dict[str, str | None], drive: str) -> Boxes:
    kept, tracks = [], []
    for entry in entries:
        if (label := classes.get(str(entry.get("label")), entry.get("label", ""))) is None:
            continue
        try:
            kept.append({key: value for key, value in entry.items() if key != "track"} | {"label": class_id(label)})
        except InputError as error:
            raise InputError(f"{error} Map it under classes, or to null to leave it out.") from None
        tracks.append(digest(drive, str(entry["track"])) if entry.get("track") is not None else "")
    if len(set(filter(None, tracks))) < len(list(filter(None, tracks))):
        raise InputError("two boxes have the same track.")
    boxes = Boxes.from_list(kept)
    notes = boxes.notes.copy()
    notes["track"] = tracks
    return replace(boxes, notes=notes)
