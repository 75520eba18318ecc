"""Labels against a judge's detections, one by one, and how far that judge can be trusted on each kind of object."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from magicbev.scene import Boxes, Prediction, Scene

BANDS = (12, 20, 30, 50)
"""The far edge of each band of distance, in metres. Nothing beyond the last is checked."""

_NEAR, _SLACK = 2.0, 0.06  # a detection is of a label within 2 m, or further off by this share of its distance
_LEAST_CASES, _FAINT, _MOST_MISSES, _LEAST_PRECISION, _LEAST_SCORE = 12, 0.3, 0.05, 0.97, 0.3


class Sighting(NamedTuple):
    """A label and the judge's score for it, or a detection and its score."""

    label: str
    center: tuple[float, float]
    score: float
    is_clear: bool
    """For a label, that it is mostly in sight. For a detection, that some label accounts for it."""
    track: str = ""

    @property
    def kind(self) -> str:
        """Its class and its band."""
        band = int(np.searchsorted(BANDS, np.hypot(*self.center)))
        return f"{self.label} at {(0, *BANDS)[band]}-{BANDS[band]} m"


class Sightings(NamedTuple):
    """Of one sample."""

    labels: list[Sighting]
    detections: list[Sighting]

    @classmethod
    def of(cls, scene: Scene, prediction: Prediction) -> "Sightings":
        """Each detection, the best first, goes to the nearest label of its class that has none yet."""
        found, boxes = prediction.boxes or Boxes(), scene.boxes
        scores, free = np.zeros(len(boxes)), np.ones(len(boxes), bool)
        apart = np.linalg.norm(found.centers[:, None, :2] - boxes.centers[:, :2], axis=-1)
        near = apart < np.maximum(_NEAR, boxes.sizes[:, 0] / 2) + _SLACK * _distances(boxes)
        for row in np.argsort(-prediction.scores, kind="stable"):
            if (options := np.flatnonzero(near[row] & free & (boxes.labels == found.labels[row]))).size:
                nearest = options[apart[row, options].argmin()]
                scores[nearest], free[nearest] = prediction.scores[row], False
        # Of whatever class, since a detector often gives one object several.
        others = boxes + scene.ignored
        sizes = others.sizes + 2 * (0.75 + _SLACK * _distances(others))[:, None] * [1, 1, 9]
        is_known = Boxes(others.centers, sizes, others.yaws, 0 * others.labels).contains(found.centers).any(axis=0)
        in_sight = np.isin(boxes.notes["visibility"], (0, 3, 4)) & scene.cameras.sees(boxes.corners).any(axis=0)
        return cls(_listed(boxes, scores, in_sight), _listed(found, prediction.scores, is_known))


@dataclass(frozen=True)
class Calibration:
    """What a judge does on images that are known to be right, by class and distance."""

    faint: dict[str, float]
    """For each kind of label that it nearly always finds, the score under which it has not."""
    sure: dict[str, float]
    """For each kind of detection, the score from which it is nearly always of something labelled."""

    @classmethod
    def of(cls, samples: Iterable[Sightings]) -> "Calibration":
        """Kinds with too few cases are left out, and so are never held against a sample."""
        labels, detections = defaultdict(list), defaultdict(list)
        for sample in samples:
            for each in (each for each in sample.labels if each.is_clear):
                labels[each.kind].append(each.score)
            for each in (each for each in sample.detections if each.score >= _LEAST_SCORE):
                detections[each.kind].append((each.score, each.is_clear))
        faint = {kind: _FAINT * float(np.median(own)) for kind, own in labels.items() if len(own) >= _LEAST_CASES}
        faint = {
            kind: least
            for kind, least in faint.items()
            if least and np.less(labels[kind], least).mean() <= _MOST_MISSES
        }
        sure = {}
        for kind, own in detections.items():
            scores, are_right = np.array(sorted(own, reverse=True)).T
            ranks = np.arange(1, len(own) + 1)
            if (
                good := (are_right.cumsum() >= _LEAST_PRECISION * ranks) & (ranks >= _LEAST_CASES) & (are_right > 0)
            ).any():
                sure[kind] = float(scores[good].min())
        return cls(faint, sure)

    def verdict(self, sample: Sightings, source: Sightings | None = None) -> dict[str, Any]:
        """Whether to accept a sample and why not, and how each class's labels fared.

        Args:
            source: of the same layout's true images. What the judge gets wrong there too is not held against this one.
        """
        known = {each.track: each.score for each in (source.labels if source else ()) if each.track}
        phantoms = [each for each in (source.detections if source else ()) if each.score >= _LEAST_SCORE]
        reasons: list[dict[str, Any]] = []
        objects: dict[str, dict[str, int]] = defaultdict(lambda: {"confirmed": 0, "missing": 0, "unverifiable": 0})
        for each in sample.labels:
            least = self.faint.get(each.kind)
            is_checked = least is not None and each.is_clear and known.get(each.track, np.inf) >= least
            is_found = each.score >= (_LEAST_SCORE if least is None else least)
            objects[each.label]["confirmed" if is_found else "missing" if is_checked else "unverifiable"] += 1
            reasons += [_reason("asked for and not drawn", each)] if is_checked and not is_found else []
        for each in sample.detections:
            is_old = any(np.hypot(*np.subtract(each.center, other.center)) < _NEAR for other in phantoms)
            if not (each.is_clear or is_old) and each.score >= self.sure.get(each.kind, np.inf):
                reasons.append(_reason("drawn and not asked for", each))
        return {"accepted": not reasons, "reasons": reasons, "objects": dict(objects)}


def _distances(boxes: Boxes) -> np.ndarray:
    return np.linalg.norm(boxes.centers[:, :2], axis=1)


def _listed(boxes: Boxes, scores: np.ndarray, are_clear: np.ndarray) -> list[Sighting]:
    names, rows = boxes.names, np.flatnonzero((_distances(boxes) < BANDS[-1] - 0.1) & boxes.has_points)
    centers = boxes.centers[:, :2].round(2).tolist()
    return [
        Sighting(names[i], tuple(centers[i]), round(float(scores[i]), 4), bool(are_clear[i]), boxes.notes["track"][i])
        for i in rows
    ]


def _reason(fault: str, sighting: Sighting) -> dict[str, Any]:
    return {"fault": fault, "label": sighting.label, "center": sighting.center, "score": sighting.score}
