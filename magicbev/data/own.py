"""Your own recordings as clips: a manifest of cameras and classes, and for each drive its poses, images and boxes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from magicbev.data.lenses import CameraEntry, Files, Lens, Matrix, calibrated
from magicbev.errors import InputError
from magicbev.scene import BevMap, Boxes, Clip, Rig, Scene, frames
from magicbev.scene.classes import class_id
from magicbev.scene.scene import Lazy
from magicbev.scene.schema import Points
from magicbev.storage import Spec, digest, read_typed, validate

_REACH = 850  # so that the maps of drives, which a dataset holds side by side, stay apart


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


def read_manifest(path: Path) -> tuple[list[Clip], str]:
    """The clips, and a fingerprint of the files that describe them. Everything but the images is checked now."""
    manifest = validate(Manifest, read_typed(path), path)
    rig, lenses = calibrated(manifest.cameras, path)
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
            recording=Files([(lens, file.parent / frame.images[n]) for lens, n in zip(lenses, rig.names, strict=True)]),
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
