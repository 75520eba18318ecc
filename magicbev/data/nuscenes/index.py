"""A dataset's keyframes as memory-mapped arrays, built once through the devkit and kept in the user's cache.

An index's folder is named after the size and time of every file it was built from, so a changed table gets a new one.
"""

import json
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely
from filelock import FileLock

from magicbev.errors import InputError, require_extra
from magicbev.scene.bev_map import LINE_LAYERS, MAP_LAYERS, MapShapes
from magicbev.storage import atomic, cache_folder, digest

logger = logging.getLogger(__name__)

_FORMAT = 1
LIDAR = "LIDAR_TOP"
CAN_FIELDS = {"pos": 3, "orientation": 4, "vel": 3, "accel": 3, "rotation_rate": 3}
_MAX_CAN_GAP = 100_000  # microseconds
_MAX_VELOCITY_GAP = 1.5  # seconds to each side, as the devkit's box_velocity


class Index:
    """`clips` own runs of `samples`, which own runs of `captures` and `boxes`. Poses are in the world frame."""

    def __init__(self, root: Path, version: str) -> None:
        sources = [
            *root.glob(f"{version}/*.json"),
            *root.glob("maps/expansion/*.json"),
            *root.glob("can_bus/*_pose.json"),
        ]
        stats = sorted((path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources)
        home = cache_folder() / "index" / digest(root.resolve(), version)
        self.folder = home / digest(_FORMAT, stats)
        if not self.folder.exists():
            require_extra("nuscenes", f"Reading {root} for the first time")
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home.with_suffix(".lock")):
                if not self.folder.exists():
                    for outdated in home.iterdir():
                        shutil.rmtree(outdated)
                    with atomic(self.folder) as aside:
                        _build(root, version, aside)
        self.clips: list[dict[str, Any]] = json.loads((self.folder / "clips.json").read_bytes())
        self.samples, self.captures, self.boxes = (
            np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ("samples", "captures", "boxes")
        )
        self.words: list[str] = json.loads((self.folder / "words.json").read_bytes())
        """Channels, categories and attributes, which the arrays hold by number."""
        self._maps: dict[str, MapShapes | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the arrays again, in place of receiving copies.
        return {name: value for name, value in vars(self).items() if not isinstance(value, np.memmap)} | {"_maps": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in ("samples", "captures", "boxes"):
            setattr(self, name, np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def map(self, location: str) -> MapShapes | None:
        """The vector map of a location, if the dataset has one."""
        if location not in self._maps:
            path = self.folder / f"{digest(location)}.json"
            layers = json.loads(path.read_bytes()) if path.exists() else None
            self._maps[location] = layers and MapShapes({k: shapely.from_wkb(v) for k, v in layers.items()})
            if layers is None:
                logger.warning("There is no maps/expansion/%s.json, so its scenes get a plain straight road.", location)
        return self._maps[location]


def _build(root: Path, version: str, folder: Path) -> None:
    from nuscenes import NuScenes

    logger.info("Indexing %s. This is done once.", root / version)
    folder.mkdir()
    try:
        tables = NuScenes(version, str(root), verbose=False)
        words: dict[str, int] = {}
        clips, samples = _clips(tables)
        arrays = {"captures": _captures(tables, samples, words), "boxes": _boxes(tables, samples, words)}
        arrays["samples"] = _samples(root, clips, samples, **arrays)
        for location in {clip["log"]["location"] for clip in clips}:
            if (root / "maps" / "expansion" / f"{location}.json").is_file():
                (folder / f"{digest(location)}.json").write_text(json.dumps(_map_layers(root, location)))
    except InputError:
        raise
    except Exception as error:  # the devkit reports bad input by assertions and bare exceptions
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{root / version} is not a whole nuScenes dataset. Extract it again. ({cause})") from error
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    (folder / "clips.json").write_text(json.dumps(clips))
    (folder / "words.json").write_text(json.dumps(list(words)))


def _clips(tables: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Clips and their samples, in order. By timestamp, since an excerpt's links may lead nowhere."""
    from nuscenes.utils.splits import create_splits_scenes

    splits = {split: set(names) for split, names in create_splits_scenes().items()}
    by_scene: dict[str, list[dict[str, Any]]] = {}
    for sample in sorted(tables.sample, key=lambda sample: sample["timestamp"]):
        by_scene.setdefault(sample["scene_token"], []).append(sample)
    clips, samples = [], []  # type: ignore[var-annotated]
    for scene in tables.scene:
        if own := by_scene.get(scene["token"]):
            log = dict(tables.get("log", scene["log_token"]))
            mask = _inside(tables.get("map", log.pop("map_token"))["filename"])
            clips.append(
                {key: scene[key] for key in ("name", "token", "description")}
                | {"log": log, "mask": mask, "start": len(samples), "stop": len(samples) + len(own)}
                | {"splits": [split for split, names in splits.items() if scene["name"] in names]}
            )
            samples += own
    if not samples:
        raise InputError(f"{tables.table_root} holds no samples.")
    return clips, samples


def _captures(tables: Any, samples: list[dict[str, Any]], words: dict[str, int]) -> np.ndarray:
    owned = [
        (index, row)
        for index, sample in enumerate(samples)
        for row in (tables.get("sample_data", token) for token in sample["data"].values())
        if row["sensor_modality"] == "camera" or row["channel"] == LIDAR
    ]
    rows = [row for _, row in owned]
    mounts = [tables.get("calibrated_sensor", row["calibrated_sensor_token"]) for row in rows]
    poses = [tables.get("ego_pose", row["ego_pose_token"]) for row in rows]
    return _records(
        sample=np.array([index for index, _ in owned], np.int32),
        token=_text(row["token"] for row in rows),
        filename=_text(_inside(row["filename"]) for row in rows),
        channel=_numbered((row["channel"] for row in rows), words),
        timestamp=np.array([row["timestamp"] for row in rows], float),
        size=np.array([(row.get("height", 0), row.get("width", 0)) for row in rows], np.int32),
        intrinsics=np.array([mount.get("camera_intrinsic") or np.eye(3) for mount in mounts], float),
        mount=_poses(mounts),
        pose=_poses(poses),
    )


def _boxes(tables: Any, samples: list[dict[str, Any]], words: dict[str, int]) -> np.ndarray:
    rows = [tables.get("sample_annotation", token) for sample in samples for token in sample["anns"]]
    owner = np.repeat(np.arange(len(samples), dtype=np.int32), [len(sample["anns"]) for sample in samples])
    attributes = {row["token"]: row["name"] for row in tables.attribute}
    levels = {row["token"]: _level(row["level"]) for row in tables.visibility}
    poses = _poses(rows)

    numbers = {row["token"]: number for number, row in enumerate(rows)}
    own = np.arange(len(rows))
    before, after = (np.array([numbers.get(r[link], i) for i, r in enumerate(rows)], int) for link in ("prev", "next"))
    times = np.array([sample["timestamp"] for sample in samples], float)[owner]
    seconds = 1e-6 * times[after] - 1e-6 * times[before]  # rounded as the devkit rounds it
    usable = (seconds > 0) & (seconds <= _MAX_VELOCITY_GAP * (1 + ((before != own) & (after != own))))
    return _records(
        sample=owner,
        token=_text(row["token"] for row in rows),
        track=_text(row["instance_token"] for row in rows),
        category=_numbered((row["category_name"] for row in rows), words),
        attributes=_numbered((" ".join(attributes[token] for token in row["attribute_tokens"]) for row in rows), words),
        visibility=np.array([levels.get(row["visibility_token"], 0) for row in rows], np.int8),
        lidar_points=np.array([row["num_lidar_pts"] for row in rows], np.int32),
        radar_points=np.array([row["num_radar_pts"] for row in rows], np.int32),
        size=np.array([row["size"] for row in rows], float).reshape(-1, 3)[:, [1, 0, 2]],
        pose=poses,
        velocity=(poses[after, :2] - poses[before, :2]) / np.where(usable, seconds, np.nan)[:, None],
    )


def _samples(
    root: Path, clips: list[dict[str, Any]], samples: list[dict[str, Any]], captures: np.ndarray, boxes: np.ndarray
) -> np.ndarray:
    times = np.array([sample["timestamp"] for sample in samples], float)
    can_bus = {name: np.full((len(samples), width), np.nan) for name, width in CAN_FIELDS.items()}
    for clip in clips:
        path = root / _inside(f"can_bus/{clip['name']}_pose.json")
        if path.is_file() and (messages := json.loads(path.read_bytes())):
            gaps = np.abs(times[clip["start"] : clip["stop"], None] - [message["utime"] for message in messages])
            for frame in np.flatnonzero(gaps.min(axis=1) <= _MAX_CAN_GAP):
                for name, values in can_bus.items():
                    values[clip["start"] + frame] = messages[gaps[frame].argmin()][name]
    runs = np.arange(len(samples))[:, None] + [0, 1]
    return _records(
        token=_text(sample["token"] for sample in samples),
        timestamp=times,
        captures=np.searchsorted(captures["sample"], runs),
        boxes=np.searchsorted(boxes["sample"], runs),
        **can_bus,
    )


def _map_layers(root: Path, location: str) -> dict[str, list[str]]:
    from nuscenes.map_expansion.map_api import NuScenesMap

    town, layers = NuScenesMap(str(root), location), {}
    for layer in MAP_LAYERS:
        records = getattr(town, layer)
        if layer in LINE_LAYERS:
            shapes = [town.extract_line(record["line_token"]) for record in records]
        elif layer == "drivable_area":
            shapes = [town.extract_polygon(token) for record in records for token in record["polygon_tokens"]]
            shapes = [shape if shape.is_valid else shapely.make_valid(shape) for shape in shapes]
        else:
            # The devkit's masks leave out the few polygons that cross themselves.
            shapes = [shape for r in records if (shape := town.extract_polygon(r["polygon_token"])).is_valid]
        layers[layer] = [shape.wkb_hex for shape in shapes]
    return layers


def _inside(filename: str) -> str:
    """A name from the tables, which must not lead out of the dataset's folder, nor out of an export's."""
    path = PurePosixPath(filename.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in filename:
        raise InputError(f"The tables name the file {filename!r}, which is outside the dataset. Make it relative.")
    return str(path)


def _level(level: str) -> int:
    return {"v0-40": 1, "v40-60": 2, "v60-80": 3, "v80-100": 4}.get(level, 0)


def _poses(rows: list[dict[str, Any]]) -> np.ndarray:
    return np.array([row["translation"] + row["rotation"] for row in rows], float).reshape(-1, 7)


def _text(values: Iterable[str]) -> np.ndarray:
    return np.array([value.encode() for value in values], dtype=bytes)


def _numbered(values: Iterable[str], words: dict[str, int]) -> np.ndarray:
    return np.array([words.setdefault(value, len(words)) for value in values], np.int16)


def _records(**columns: np.ndarray) -> np.ndarray:
    dtype = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        records[name] = column
    return records
