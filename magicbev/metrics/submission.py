"""nuScenes' detection submission files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from magicbev.errors import InputError
from magicbev.scene import Boxes, Prediction, frames
from magicbev.scene.boxes import blank_notes
from magicbev.storage import write_json

Row = dict[str, Any]


def submission_rows(prediction: Prediction, token: str, world_from_ego: np.ndarray) -> list[Row]:
    """One sample's boxes in the world frame. An unknown velocity is written as standing still."""
    boxes = (prediction.boxes or Boxes()).transformed(world_from_ego)
    columns = {
        "translation": boxes.centers.tolist(),
        "size": boxes.sizes[:, [1, 0, 2]].tolist(),
        "rotation": frames.quaternion_from_rotation(boxes.rotations).tolist(),
        "velocity": np.nan_to_num(boxes.velocities).tolist(),
        "detection_name": boxes.names,
        "detection_score": prediction.scores.tolist(),
        "attribute_name": [names.partition(" ")[0] for names in boxes.notes["attributes"]],
    }
    return [dict(zip(columns, row, strict=True), sample_token=token) for row in zip(*columns.values(), strict=True)]


def write_submission(path: Path, samples: Iterable[tuple[Prediction, str, np.ndarray]], used_lidar: bool) -> None:
    """Write each sample's prediction, given with its token and its ego pose."""
    meta = {"use_camera": True, "use_lidar": used_lidar, "use_radar": False, "use_map": False, "use_external": False}
    write_json(path, {"meta": meta, "results": {sample[1]: submission_rows(*sample) for sample in samples}})


class Submission:
    """A submission file, as predictions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.results: dict[str, list[Row]] = dict(json.loads(path.read_bytes())["results"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not a JSON file with `results` by sample token. ({error!r})") from None

    def prediction(self, token: str, world_from_ego: np.ndarray) -> Prediction:
        """One sample's boxes, in its ego frame."""
        if token not in self.results:
            raise InputError(f"{self.path} has no results for sample {token}. Is it for another --split?")
        try:
            rows = self.results[token]
            notes = blank_notes(len(rows))
            notes["attributes"] = [row.get("attribute_name") or "" for row in rows]
            centers, sizes, rotations, velocities = (
                np.array([row[key] for row in rows], float).reshape(len(rows), width)
                for key, width in (("translation", 3), ("size", 3), ("rotation", 4), ("velocity", 2))
            )
            angles = frames.angles_from_rotation(frames.rotation_from_quaternion(rotations))
            names, scores = ([row[key] for row in rows] for key in ("detection_name", "detection_score"))
            boxes = Boxes(centers, sizes[:, [1, 0, 2]], angles[:, 0], map(str, names), angles[:, 1:], velocities, notes)
            return Prediction(boxes.transformed(np.linalg.inv(world_from_ego)), np.array(scores))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"A box lacks {error}." if isinstance(error, KeyError) else error
            raise InputError(f"{self.path}, sample {token}: {cause}") from None
