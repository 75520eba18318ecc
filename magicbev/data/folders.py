"""A folder of images with one calibration file."""

import glob
import re
from pathlib import Path
from typing import Literal

from magicbev.data.lenses import CameraEntry, Files, calibrated
from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene
from magicbev.storage import Spec, digest, read_typed, validate

_SUFFIXES = (".jpg", ".jpeg", ".png")


class Calibration(Spec):
    """The cameras of a manifest."""

    version: Literal[1, "1"] = 1
    cameras: list[CameraEntry]


def open_folder(folder: Path) -> Source | None:
    """Each moment as a clip of its own, since nothing says how the car moved. None if there is no calibration file.

    A camera has one image, `NAME.jpg`, or a folder `NAME` of them, which are paired with the others' in order of name.
    """
    paths = [path for kind in ("yaml", "yml", "json") if (path := folder / f"calibration.{kind}").is_file()]
    if not paths:
        return None
    if len(paths) > 1:
        raise InputError(f"{folder} has both {paths[0].name} and {paths[1].name}. Keep one.")
    rig, lenses = calibrated(validate(Calibration, read_typed(paths[0]), paths[0]).cameras, paths[0])
    files = {name: _images(folder, name) for name in rig.names}
    if len(counts := {len(own) for own in files.values()}) > 1 or counts == {0}:
        found = ", ".join(f"{len(own)} for {name}" for name, own in files.items())
        raise InputError(f"Each camera needs NAME.jpg, or as many images in NAME/ as the others. {folder} has {found}.")
    clips = [
        Clip(moment[0].stem, [Scene(rig=rig, recording=Files(list(zip(lenses, moment, strict=True))))])
        for moment in zip(*files.values(), strict=True)
    ]
    return Source(str(folder.resolve()), clips, digest(paths[0].read_bytes().hex(), files), "real")


def _images(folder: Path, camera: str) -> list[Path]:
    found = (path for pattern in ("{}.*", "{}/[!.]*") for path in folder.glob(pattern.format(glob.escape(camera))))
    return sorted((path for path in found if path.suffix.lower() in _SUFFIXES), key=_counted)


def _counted(path: Path) -> list[str | int]:
    """So that 9.jpg comes before 10.jpg."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]
