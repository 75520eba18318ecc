"""nuScenes' detection figures (`detection_cvpr_2019`) on any set of scenes.

The devkit matches the boxes, once. The matches are kept by frame, so that any resampling or subset of frames costs only
its precision and recall curves, which the devkit's code then turns into figures.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from nuscenes.eval.common import utils
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.detection import algo
from nuscenes.eval.detection.constants import ATTRIBUTE_NAMES
from nuscenes.eval.detection.data_classes import DetectionBox, DetectionMetricData

from magicbev.errors import InputError
from magicbev.metrics.submission import submission_rows
from magicbev.scene import CLASSES, Boxes, Prediction

CONFIG = config_factory("detection_cvpr_2019")
ERRORS = {"mATE": "trans_err", "mASE": "scale_err", "mAOE": "orient_err", "mAVE": "vel_err", "mAAE": "attr_err"}
_UNDEFINED = {"traffic_cone": ("orient_err", "vel_err", "attr_err"), "barrier": ("vel_err", "attr_err")}
_RANGES = np.array([CONFIG.class_range[name] for name in CLASSES])
_NO_PREDICTIONS = DetectionMetricData.no_predictions()
_CYCLES = [CLASSES.index("bicycle"), CLASSES.index("motorcycle")]


@dataclass(frozen=True, eq=False)
class Labels:
    """What one frame's detections are held against, in its ego frame."""

    boxes: Boxes
    ignored: Boxes
    world_from_ego: np.ndarray

    def counted(self, boxes: Boxes, band: tuple[float, float] = (0, np.inf)) -> np.ndarray:
        """Which of `boxes` are in range, not known to be without points, and not cycles in a rack."""
        distance = np.linalg.norm(boxes.centers @ self.world_from_ego[:2, :3].T, axis=1)
        racks = self.ignored[self.ignored.notes["category"] == "static_object.bicycle_rack"]
        parked = np.isin(boxes.labels, _CYCLES) & racks.contains(boxes.centers).any(axis=0)
        return (
            (distance >= band[0]) & (distance < np.minimum(_RANGES[boxes.labels], band[1])) & boxes.has_points & ~parked
        )


@dataclass(frozen=True, eq=False)
class _ClassMatches:
    truths: np.ndarray
    """(F,) labels in each frame."""
    frames: np.ndarray
    """(P,) the frame of each detection, the best first."""
    scores: np.ndarray
    hits: np.ndarray
    """(4, P) at each distance threshold."""
    errors: np.ndarray
    """(5, P) of the hits at the threshold for errors."""


class Matches:
    """Detections matched to labels, within an optional band of distances."""

    def __init__(
        self, labels: Sequence[Labels], predictions: Sequence[Prediction], band: tuple[float, float] = (0, np.inf)
    ) -> None:
        truths, found = ({name: EvalBoxes() for name in CLASSES} for _ in range(2))
        for frame, (own, prediction) in enumerate(zip(labels, predictions, strict=True)):
            if len(prediction.scores) > CONFIG.max_boxes_per_sample:
                raise InputError(
                    f"nuScenes scores at most 500 boxes a sample, got {len(prediction.scores)}. Keep the best."
                )
            for each, sorted_boxes in ((Prediction(own.boxes, np.zeros(len(own.boxes))), truths), (prediction, found)):
                boxes = devkit_boxes(each, own, band, str(frame))
                for name in CLASSES:
                    sorted_boxes[name].add_boxes(str(frame), [box for box in boxes if box.detection_name == name])
        self._classes = {name: _match(name, truths[name], found[name]) for name in CLASSES}

    def label_counts(self) -> dict[str, int]:
        """How many labels of each class count."""
        return {name: int(matches.truths.sum()) for name, matches in self._classes.items()}

    def by_class(self, weights: np.ndarray, among: Sequence[str] = CLASSES) -> dict[str, dict[str, float]]:
        """AP and errors of each class that has labels, with each frame counted `weights` (F,) times."""
        present = {name: own for name, own in self._classes.items() if name in among and own.truths @ weights}
        return {name: _class_figures(name, matches, weights) for name, matches in present.items()}

    def figures(self, weights: np.ndarray) -> dict[str, float]:
        """Means over the classes that have labels, and the official ones in which the others score nothing."""
        present = self.by_class(weights)
        worst = {
            name: _class_figures(name, self._classes[name], 0 * weights) for name in CLASSES if name not in present
        }
        official = _summary(present | worst)
        return _summary(present) | {f"official {name}": value for name, value in official.items()}

    def frame_quality(self, least_score: float) -> np.ndarray:
        """(F,) F1 of each frame's detections above a score, at 2 m; NaN where there is nothing to find or found."""
        hits, total = 0, 0
        for matches in self._classes.values():
            frames, shown = len(matches.truths), matches.scores >= least_score
            hit = matches.hits[CONFIG.dist_ths.index(CONFIG.dist_th_tp)]
            hits += np.bincount(matches.frames[shown & hit], minlength=frames)  # type: ignore[assignment]
            total += np.bincount(matches.frames[shown], minlength=frames) + matches.truths
        return 2 * hits / np.where(total, total, np.nan)


def devkit_boxes(prediction: Prediction, labels: Labels, band: tuple[float, float], token: str) -> list[DetectionBox]:
    """Those of the boxes that count, in the world."""
    boxes = prediction.boxes or Boxes()
    kept = labels.counted(boxes, band)
    rows = submission_rows(Prediction(boxes[kept], prediction.scores[kept]), token, labels.world_from_ego)
    for row, unknown in zip(rows, np.isnan(boxes.velocities[kept]).any(axis=1), strict=True):
        row["velocity"] = [np.nan] * 2 if unknown else row["velocity"]
        row["attribute_name"] *= row["attribute_name"] in ATTRIBUTE_NAMES  # Lyft has others
    return [DetectionBox(**row) for row in rows]


def _match(name: str, truths: EvalBoxes, found: EvalBoxes) -> _ClassMatches:
    boxes = found.all
    scores = np.array([box.detection_score for box in boxes])
    order = np.argsort(scores, kind="stable")[::-1]
    pairs = [devkit_pairs(name, truths, found, threshold) for threshold in CONFIG.dist_ths]
    hits = np.array([[id(box) in each for box in boxes] for each in pairs], bool)
    errors, period = np.full((len(ERRORS), len(boxes)), np.nan), np.pi if name == "barrier" else 2 * np.pi
    for index, box in enumerate(boxes):
        if truth := pairs[CONFIG.dist_ths.index(CONFIG.dist_th_tp)].get(id(box)):
            geometry = (
                utils.center_distance(truth, box),
                1 - utils.scale_iou(truth, box),
                utils.yaw_diff(truth, box, period),
            )
            errors[:, index] = *geometry, utils.velocity_l2(truth, box), 1 - utils.attr_acc(truth, box)
    counts = np.array([len(truths[token]) for token in truths.sample_tokens])
    frames = np.array([int(box.sample_token) for box in boxes], int)
    return _ClassMatches(counts, frames[order], scores[order], hits[:, order], errors[:, order])


def devkit_pairs(name: str, truths: EvalBoxes, found: EvalBoxes, threshold: float) -> dict[int, DetectionBox]:
    """The label that the devkit gives each detection. It returns only curves, so watch the distances it asks for."""
    nearest: dict[int, tuple[float, Any]] = {}

    def distance(truth: DetectionBox, box: DetectionBox) -> float:
        apart = utils.center_distance(truth, box)
        if apart < nearest.get(id(box), (threshold,))[0]:
            nearest[id(box)] = apart, truth
        return apart

    algo.accumulate(truths, found, name, distance, threshold)
    return {key: truth for key, (_, truth) in nearest.items()}


def curves(hits: np.ndarray, scores: np.ndarray, truths: int, errors: dict[str, np.ndarray]) -> DetectionMetricData:
    """The devkit's precision and running errors by recall, of detections that come best first."""
    result = copy(_NO_PREDICTIONS)
    if hits.any():
        recall = hits.cumsum() / truths
        result.precision = np.interp(result.recall, recall, hits.cumsum() / np.arange(1, len(hits) + 1), right=0)
        result.confidence = np.interp(result.recall, recall, scores, right=0)
        for name, values in errors.items():
            setattr(result, name, np.interp(result.confidence, scores[hits][::-1], _running_mean(values[hits])[::-1]))
    return result


def _running_mean(values: np.ndarray) -> np.ndarray:
    """The devkit's `cummean`, which counts its NaNs in a Python loop."""
    known = ~np.isnan(values)
    return np.nancumsum(values) / known.cumsum().clip(min=1) if known.any() else np.ones(len(values))


def _class_figures(name: str, matches: _ClassMatches, weights: np.ndarray) -> dict[str, float]:
    rows = np.repeat(np.arange(len(matches.frames)), weights[matches.frames])
    figures: dict[str, float] = {}
    precisions = []
    for threshold, hits in zip(CONFIG.dist_ths, matches.hits[:, rows], strict=True):
        errors = (
            dict(zip(ERRORS.values(), matches.errors[:, rows], strict=True)) if threshold == CONFIG.dist_th_tp else {}
        )
        own = curves(hits, matches.scores[rows], matches.truths @ weights, errors)
        precisions.append(algo.calc_ap(own, CONFIG.min_recall, CONFIG.min_precision))
        defined = (error for error in errors if error not in _UNDEFINED.get(name, ()))
        figures |= {error: algo.calc_tp(own, CONFIG.min_recall, error) for error in defined}
    return {"AP": float(np.mean(precisions)), **figures}


def _summary(classes: dict[str, dict[str, float]]) -> dict[str, float]:
    def mean(key: str) -> float:
        values = [figures[key] for figures in classes.values() if key in figures]
        return float(np.mean(values)) if values else np.nan

    errors = {name: mean(key) for name, key in ERRORS.items()}
    scores = [max(0, 1 - error) for error in errors.values() if not np.isnan(error)]
    nds = (CONFIG.mean_ap_weight * mean("AP") + sum(scores)) / (CONFIG.mean_ap_weight + len(scores))
    return {"mAP": mean("AP"), "NDS": nds, **errors}
