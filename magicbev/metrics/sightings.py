"""Labels against a judge's detections, one by one, and how far that judge can be trusted on each kind of object."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from magicbev.scene import Boxes, Prediction, Scene

BANDS = (12, 20, 30, 50)
"""The far edge of each band of distance, in metres. Nothing beyond the last is checked."""

_NEAR, _SLACK = 2.0, 0.06  # a detection is of a label within 2 m, or further off by this share of its distance
_LEAST_CASES, _FAINT, _MOST_MISSES, _LEAST_PRECISION, _LEAST_SCORE = 12, 0.25, 0.05, 0.97, 0.3
_FALSE_ALARMS = 0.02  # the share of true samples that each of the two faults may be found in
_PROVEN = 30  # labels of a kind without one miss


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
        """A sample has dozens of objects, so beyond each kind's own test, few whole samples may raise a false alarm."""
        samples = list(samples)
        faint, sure, allowed = _faint_scores(samples), _sure_scores(samples), int(_FALSE_ALARMS * len(samples))
        missed = (max((faint[e.kind] for e in own.labels if _is_missed(e, faint)), default=0) for own in samples)
        imagined = (max((e.score for e in own.detections if _is_imagined(e, sure)), default=0) for own in samples)
        # The kinds that the judge is least sure of go first, and likewise its lowest scores.
        least_faint, least_sure = (sorted(each)[-1 - allowed] for each in (missed, imagined))
        labels = [each for own in samples for each in own.labels if each.is_clear]
        proven = {kind for kind, count in Counter(each.kind for each in labels).items() if count >= _PROVEN}
        proven -= {each.kind for each in labels if _is_missed(each, faint)}
        return cls(
            {kind: score for kind, score in faint.items() if score > least_faint or kind in proven},
            {kind: max(score, least_sure + 1e-4) for kind, score in sure.items()},
        )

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
            if _is_imagined(each, self.sure) and not is_old:
                reasons.append(_reason("drawn and not asked for", each))
        return {"accepted": not reasons, "reasons": reasons, "objects": dict(objects)}


def _faint_scores(samples: list[Sightings]) -> dict[str, float]:
    scores = defaultdict(list)
    for each in (each for sample in samples for each in sample.labels if each.is_clear):
        scores[each.kind].append(each.score)
    faint = {kind: _FAINT * float(np.median(own)) for kind, own in scores.items() if len(own) >= _LEAST_CASES}
    return {kind: low for kind, low in faint.items() if low and np.less(scores[kind], low).mean() <= _MOST_MISSES}


def _sure_scores(samples: list[Sightings]) -> dict[str, float]:
    detections, sure = defaultdict(list), {}
    for each in (each for sample in samples for each in sample.detections if each.score >= _LEAST_SCORE):
        detections[each.kind].append((each.score, each.is_clear))
    for kind, own in detections.items():
        (scores, are_right), ranks = np.array(sorted(own, reverse=True)).T, np.arange(1, len(own) + 1)
        is_precise = (are_right.cumsum() >= _LEAST_PRECISION * ranks) & (ranks >= _LEAST_CASES) & (are_right > 0)
        if is_precise.any():
            sure[kind] = float(scores[is_precise].min())
    return sure


def _is_missed(label: Sighting, faint: dict[str, float]) -> bool:
    return label.is_clear and label.score < faint.get(label.kind, 0)


def _is_imagined(detection: Sighting, sure: dict[str, float]) -> bool:
    return not detection.is_clear and detection.score >= sure.get(detection.kind, np.inf)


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
