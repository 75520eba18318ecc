"""Reading a nuScenes-format dataset as clips of scenes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from magicbev.data.nuscenes.index import CAN_FIELDS, LIDAR, Index
from magicbev.errors import InputError, unknown
from magicbev.journal import UNFINISHED
from magicbev.scene import CLASSES, BevMap, Boxes, Clip, Recording, Rig, Scene, frames
from magicbev.scene.bev_map import VectorMap
from magicbev.scene.boxes import blank_notes
from magicbev.scene.classes import CLASS_IDS, IGNORED
from magicbev.scene.rig import MAX_IMAGE_SIDE
from magicbev.scene.scene import Lazy

RECORD = "magicbev.json"
RECORD_VERSION = 1
_SPLITS = {
    "train": "trainval",
    "val": "trainval",
    "train_detect": "trainval",
    "train_track": "trainval",
    "mini_train": "mini",
    "mini_val": "mini",
    "test": "test",
}


@dataclass(frozen=True)
class Capture:
    """One sensor's row of `sample_data`."""

    token: str
    filename: str
    timestamp: float


@dataclass(frozen=True, eq=False)
class FileRecording(Recording):
    """The files of one sample, by channel. Any of them may be missing until it is asked for."""

    root: Path
    captures: dict[str, Capture]
    synthetic_lidar: bool = False
    pose_sign: int = 1

    def images(self) -> list[Image.Image]:
        return [read_image(path) for path in self._image_paths()]

    def reduced_images(self, least: Sequence[tuple[int, int]]) -> list[Image.Image]:
        return [read_image(path, size) for path, size in zip(self._image_paths(), least, strict=True)]

    def _image_paths(self) -> list[Path]:
        return [self.root / capture.filename for channel, capture in self.captures.items() if channel != LIDAR]

    def lidar(self) -> np.ndarray | None:
        if LIDAR not in self.captures or not (path := self.root / self.captures[LIDAR].filename).is_file():
            return None
        return np.fromfile(path, np.float32).reshape(-1, 5)


class Dataset:
    """A dataroot's keyframes. `clips` are its scenes, in nuScenes' sense; each frame is read when it is asked for.

    Args:
        split: an official split. Trainval requires one, so that nobody mixes the two by accident.
    """

    def __init__(self, root: str | Path, split: str | None = None) -> None:
        self.root = Path(root)
        if split is not None and split not in _SPLITS:
            raise unknown("split", split, _SPLITS)
        self.version = _find_version(self.root, split)
        self.record = read_record(self.root)
        """How magicbev made this dataset, or None if it did not."""
        samples = (self.record or {}).get("samples", ())
        self._synthetic, self._lapses = (
            {sample["token"] for sample in samples if sample.get(note)} for note in ("synthetic_lidar", "in_lapse")
        )
        self.split = split or (self.record or {}).get("split")
        if self.version.endswith("trainval") and self.split is None:
            raise InputError(f"{self.root} holds both train and val. Choose one with --split train or --split val.")
        self.index = Index(self.root, self.version)
        chosen = [clip for clip in self.index.clips if split is None or split in clip["splits"]]
        if not chosen:
            raise InputError(f"No scene of {self.root / self.version} is in the split {split}. Choose another.")
        self._runs = [range(clip["start"], clip["stop"]) for clip in chosen]
        self.is_nuscenes = all(clip["splits"] for clip in chosen)
        """Whether every scene is one of nuScenes' own."""
        own = {"mini_val"} if self.version.endswith("mini") else {"val", "test"}
        self.is_held_out = any(own.intersection(clip["splits"]) for clip in chosen)
        """Whether any is one of its validation or test scenes."""
        self.splits = {clip["name"]: clip["splits"] for clip in chosen}
        self.masks = {clip["log"]["token"]: clip["mask"] for clip in chosen}
        """The file of each log's map mask."""
        self.clips = [
            Clip(c["name"], Lazy(partial(self._scene, c), range(c["start"], c["stop"])), c["token"], c["log"])
            for c in chosen
        ]

    def classes_present(self) -> np.ndarray:
        """(frames, 10) which classes each frame of `clips` has a box of."""
        labels = np.array([CLASS_IDS.get(word, len(CLASSES)) for word in self.index.words])
        present = np.zeros((len(self.index.samples), len(CLASSES) + 1), bool)
        present[self.index.boxes["sample"], labels[self.index.boxes["category"]]] = True
        return present[np.concatenate(self._runs), :-1]

    def _scene(self, clip: dict[str, Any], number: int) -> Scene:
        sample, words = self.index.samples[number], self.index.words
        rows = {words[row["channel"]]: row for row in self.index.captures[slice(*sample["captures"])]}
        usual = Rig.nuscenes().names
        names = [name for name in usual if name in rows] + [name for name in rows if name not in (*usual, LIDAR)]
        if not names:
            raise InputError(f"Sample {sample['token'].decode()} of {self.root} has no camera in sample_data.json.")
        cameras = np.array([rows[name] for name in names])
        lidar_mount = _matrices(rows[LIDAR]["mount"]) if LIDAR in rows else Rig.nuscenes().ego_from_lidar
        pose, token = rows.get(LIDAR, cameras[0])["pose"], sample["token"].decode()
        world_from_ego = _matrices(pose)
        boxes = self._boxes(self.index.boxes[slice(*sample["boxes"])], world_from_ego)
        shapes = self.index.map(clip["log"]["location"])
        captures = {
            name: Capture(rows[name]["token"].decode(), rows[name]["filename"].decode(), float(rows[name]["timestamp"]))
            for name in (*names, LIDAR)
            if name in rows
        }
        return Scene(
            prompt=clip["description"],
            bev_map=VectorMap(shapes, world_from_ego) if shapes else BevMap.template("straight"),
            boxes=boxes[boxes.labels != IGNORED],
            rig=Rig(names, cameras["intrinsics"], _matrices(cameras["mount"]), cameras["size"], lidar_mount),
            world_from_ego=world_from_ego,
            world_from_exposures=_matrices(cameras["pose"]),
            timestamp=float(sample["timestamp"]),
            token=token,
            location=clip["log"]["location"],
            ignored=boxes[boxes.labels == IGNORED],
            can_bus={name: np.array(sample[name]) for name in CAN_FIELDS} if np.isfinite(sample["pos"]).all() else None,
            recording=FileRecording(self.root, captures, token in self._synthetic, -1 if pose[3] < 0 else 1),
            in_lapse=token in self._lapses,
        )

    def _boxes(self, rows: np.ndarray, world_from_ego: np.ndarray) -> Boxes:
        notes = blank_notes(len(rows))
        for name in ("token", "track"):
            notes[name] = [value.decode() for value in rows[name]]
        for name in ("category", "attributes"):
            notes[name] = [self.index.words[number] for number in rows[name]]
        for name in ("visibility", "lidar_points", "radar_points"):
            notes[name] = rows[name]
        poses = np.linalg.inv(world_from_ego) @ _matrices(rows["pose"])
        angles = frames.angles_from_rotation(poses[:, :3, :3])
        labels = [CLASS_IDS.get(category, IGNORED) for category in notes["category"]]
        velocities = frames.turn_level(np.linalg.inv(world_from_ego), rows["velocity"])
        return Boxes(poses[:, :3, 3], rows["size"], angles[:, 0], labels, angles[:, 1:], velocities, notes)


def read_image(path: Path, least: tuple[int, int] | None = None) -> Image.Image:
    """An RGB image. A JPEG is decoded at a fraction of its size if that is no less than `least` (height, width)."""
    try:
        with Image.open(path) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise Image.DecompressionBombError
            if least:
                image.draft("RGB", least[::-1])
            return image.convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(f"{path} is larger than the limit of {MAX_IMAGE_SIDE} pixels a side.") from None
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot read the image {path}. Extract or copy it again. ({cause})") from None


def _matrices(poses: np.ndarray) -> np.ndarray:
    return frames.pose(poses[..., :3], frames.rotation_from_quaternion(poses[..., 3:]))


def _find_version(root: Path, split: str | None) -> str:
    """The folder of tables. Where several share a dataroot, the split says which."""
    versions = sorted(path.parent.name for path in root.glob("[!.]*/sample.json"))
    if not versions and (root / UNFINISHED).is_dir():
        raise InputError(f"{root} is not finished. Run the command that began it again, and it will go on.")
    if not versions:
        raise InputError(f"{root} is not a nuScenes dataroot. Give the folder that has v1.0-mini/ or the like in it.")
    if len(versions) > 1:
        fitting = [version for version in versions if split and version == f"v1.0-{_SPLITS[split]}"]
        if not fitting:
            raise InputError(f"{root} holds {' and '.join(versions)}. Say which with --split, such as val or mini_val.")
        return fitting[0]
    return versions[0]


def read_record(root: Path) -> dict[str, Any] | None:
    """How magicbev made the dataset there, if it did."""
    if not (root / RECORD).exists():
        return None
    record = json.loads((root / RECORD).read_bytes())
    if record["format_version"] > RECORD_VERSION:
        raise InputError(f"{root} was written by a newer magicbev. Upgrade to open it.")
    return record
