"""Scenes as rows of nuScenes' tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from magicbev.data.nuscenes.index import LIDAR
from magicbev.data.nuscenes.reader import Capture
from magicbev.scene import Boxes, Clip, Scene, frames
from magicbev.scene.classes import CATEGORIES
from magicbev.storage import digest

Row = dict[str, Any]
Tables = dict[str, list[Row]]

NAMES = (
    "attribute",
    "calibrated_sensor",
    "category",
    "ego_pose",
    "instance",
    "log",
    "map",
    "sample",
    "sample_annotation",
    "sample_data",
    "scene",
    "sensor",
    "visibility",
)
_SHARED = ("attribute", "calibrated_sensor", "category", "log", "sensor")
_VISIBILITY = ("v0-40", "v40-60", "v60-80", "v80-100")


def sample_rows(clip: Clip, scene: Scene, captures: dict[str, Capture]) -> Tables:
    """One sample's rows, not yet linked to those of other samples."""
    tables: Tables = defaultdict(list)
    tables["sample"].append({"token": scene.token, "timestamp": _time(scene.timestamp), "scene_token": clip.token})
    rig, exposures = scene.rig, scene.world_from_exposures
    sign = scene.recording.pose_sign if scene.recording else 1
    for channel, capture in captures.items():
        view = None if channel == LIDAR else rig.names.index(channel)
        sensor = {
            "token": digest("sensor", channel),
            "channel": channel,
            "modality": "lidar" if view is None else "camera",
        }
        mount = _pose(rig.ego_from_lidar if view is None else rig.ego_from_camera[view])
        mount |= {
            "sensor_token": sensor["token"],
            "camera_intrinsic": [] if view is None else rig.intrinsics[view].tolist(),
        }
        pose = _pose(scene.world_from_ego if view is None or exposures is None else exposures[view], sign)
        height, width = (0, 0) if view is None else rig.image_sizes[view].tolist()
        own = {"token": capture.token, "timestamp": _time(capture.timestamp)}
        tables["sensor"].append(sensor)
        tables["calibrated_sensor"].append({"token": digest(mount), **mount})
        tables["ego_pose"].append(own | pose)
        tables["sample_data"].append(
            own
            | {"sample_token": scene.token, "ego_pose_token": capture.token, "calibrated_sensor_token": digest(mount)}
            | {"filename": capture.filename, "fileformat": "pcd" if view is None else "jpg", "is_key_frame": True}
            | {"height": height, "width": width}
        )
    _add_boxes(tables, (scene.boxes + scene.ignored).transformed(scene.world_from_ego), scene.token)
    return tables


def _add_boxes(tables: Tables, boxes: Boxes, sample: str) -> None:
    rotations = frames.quaternion_from_rotation(boxes.rotations).tolist()
    for index, note in enumerate(boxes.notes):
        category = _named("category", note["category"] or CATEGORIES[boxes.labels[index]])
        attributes = [_named("attribute", name) for name in note["attributes"].split()]
        track = note["track"] or digest("instance", sample, index)
        tables["category"].append(category)
        tables["attribute"] += attributes
        tables["instance"].append({"token": track, "category_token": category["token"]})
        tables["sample_annotation"].append(
            {
                "token": note["token"] or digest("annotation", sample, index),
                "sample_token": sample,
                "instance_token": track,
                "visibility_token": str(note["visibility"] or ""),
                "attribute_tokens": [attribute["token"] for attribute in attributes],
                "translation": boxes.centers[index].round(6).tolist(),
                "size": boxes.sizes[index, [1, 0, 2]].round(6).tolist(),
                "rotation": rotations[index],
                "num_lidar_pts": int(note["lidar_points"]),
                "num_radar_pts": int(note["radar_points"]),
            }
        )


def linked(clips: Iterable[list[Tables]]) -> Iterator[tuple[str, list[Row]]]:
    """Each table's rows, a clip at a time, from each clip's in time order. What clips share comes once."""
    known: set[tuple[str, str]] = set()
    constant = {
        "category": [_named("category", name) for name in CATEGORIES],
        "visibility": [{"token": str(n), "level": level, "description": ""} for n, level in enumerate(_VISIBILITY, 1)],
    }
    for parts in chain([[constant]], clips):
        for name, rows in _merged(parts).items():
            yield name, [row for row in rows if (name, row["token"]) not in known]
            known.update((name, row["token"]) for row in rows if name in _SHARED)


def _merged(parts: list[Tables]) -> Tables:
    """Each row once, linked to the one before and after it."""
    unique: dict[str, dict[str, Row]] = {name: {} for name in NAMES}
    for part in parts:
        for name, rows in part.items():
            unique[name].update((row["token"], row) for row in rows)

    def sensor_in_scene(row: Row) -> tuple[str, str]:
        mount, sample = (
            unique["calibrated_sensor"][row["calibrated_sensor_token"]],
            unique["sample"][row["sample_token"]],
        )
        return mount["sensor_token"], sample["scene_token"]

    _chain(unique["sample_data"].values(), sensor_in_scene)
    for token, run in _chain(unique["sample"].values(), lambda row: row["scene_token"]).items():
        unique["scene"][token] |= _ends(run, "sample")
    for token, run in _chain(unique["sample_annotation"].values(), lambda row: row["instance_token"]).items():
        unique["instance"][token] |= _ends(run, "annotation")
    return {name: list(rows.values()) for name, rows in unique.items()}


def _chain(rows: Iterable[Row], owner: Any) -> dict[Any, list[Row]]:
    chains = defaultdict(list)
    for row in rows:
        row.update(prev="", next="")
        chains[owner(row)].append(row)
    for run in chains.values():
        for earlier, later in pairwise(run):
            earlier["next"], later["prev"] = later["token"], earlier["token"]
    return chains


def _ends(run: list[Row], noun: str) -> Row:
    return {
        f"nbr_{noun}s": len(run),
        f"first_{noun}_token": run[0]["token"],
        f"last_{noun}_token": run[-1]["token"],
    }


def _named(table: str, name: str) -> Row:
    return {"token": digest(table, name), "name": name, "description": ""}


def _pose(matrix: np.ndarray, sign: int = 1) -> Row:
    rotation = sign * frames.quaternion_from_rotation(matrix[:3, :3])
    return {"translation": matrix[:3, 3].tolist(), "rotation": rotation.tolist()}


def _time(microseconds: float) -> float:
    """An integer as in nuScenes, unless it has a fraction as in Lyft's tables."""
    return int(microseconds) if microseconds == int(microseconds) else microseconds
