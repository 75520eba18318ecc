"""One head's figures, each beside its interval and its controls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from magicbev.data.sources import Source
from magicbev.metrics import resampling
from magicbev.metrics.detection import Matches
from magicbev.metrics.segmentation import Overlaps
from magicbev.scene import Prediction
from magicbev.viz.report import Shown
from magicbev.workflows.evidence import OWN, Evidence

SHUFFLED = "shuffled"
_BANDS = ((0, 15), (15, 30), (30, 50))
_SHOWN_SCORE, _EXAMPLES = 0.25, 3


class HeadFigures:
    """From a head's predictions on each set of images."""

    def __init__(self, frames: Sequence[Evidence], predictions: dict[str, list[Prediction]]) -> None:
        self.frames, self.predictions = frames, predictions
        self._clips, self._all = np.array([frame.clip for frame in frames]), np.ones(len(frames), int)
        self._labels, sets = [frame.labels for frame in frames], dict(predictions)
        if (partners := resampling.shuffled(self._clips)) is not None:
            sets[SHUFFLED] = [predictions[OWN][partner] for partner in partners]
        self._sets = list(sets)
        self.detections: dict[str, Matches] = {}
        self._overlaps: dict[str, Overlaps] = {}
        for name, own in sets.items():
            if any(prediction.boxes is not None for prediction in own):
                self.detections[name] = Matches(self._labels, own)
            if all(prediction.segmentation for prediction in own):
                self._overlaps[name] = Overlaps([f.masks or {} for f in frames], [p.segmentation or {} for p in own])

    def summary(self) -> dict[str, dict[str, float]]:
        """Each figure's value, interval, references and shuffled control; NaN for those that cannot be had."""
        bounds = resampling.intervals(self._figures(OWN), self._clips)
        columns = {name: self._figures(name)(self._all) for name in self._sets}
        summary = {}
        for figure, value in columns.pop(OWN).items():
            low, high = bounds.get(figure, (np.nan, np.nan))
            blank = {"value": value, "low": low, "high": high, "reference": np.nan, SHUFFLED: np.nan}
            summary[figure] = blank | {name: column.get(figure, np.nan) for name, column in columns.items()}
        return summary

    def breakdowns(self) -> dict[str, Any]:
        """AP by class, and mAP by distance and by condition, each with how much it rests on."""
        if not self.detections:
            return {}
        classes = {name: matches.by_class(self._all) for name, matches in self.detections.items()}
        by_class = {
            label: {"labels": count, **{name: own.get(label, {}).get("AP", np.nan) for name, own in classes.items()}}
            | {"errors": {key: value for key, value in classes[OWN].get(label, {}).items() if key != "AP"}}
            for label, count in self.detections[OWN].label_counts().items()
        }
        by_distance, by_condition = {}, {}
        for band in _BANDS:
            within = {name: Matches(self._labels, own, band) for name, own in self.predictions.items()}
            count = sum(within[OWN].label_counts().values())
            by_distance["{}-{} m".format(*band)] = {"labels": count, **_mean_aps(within, self._all)}
        for condition in sorted({word for frame in self.frames for word in frame.conditions}):
            weights = np.array([condition in frame.conditions for frame in self.frames], int)
            by_condition[condition] = {"samples": weights.sum(), **_mean_aps(self.detections, weights)}
        return {"class": by_class, "distance": by_distance, "condition": by_condition}

    def examples(self, source: Source, with_images: bool) -> dict[str, list[Shown]]:
        """The worst and the best frames, each of another clip."""
        if not self.detections:
            return {}
        quality, used, examples = self.detections[OWN].frame_quality(_SHOWN_SCORE), set(), {}
        for title, sign in (("Worst", 1), ("Best", -1)):
            shown: list[Shown] = []
            for index in np.argsort(sign * quality, kind="stable")[: np.isfinite(quality).sum()]:
                frame, prediction = self.frames[index], self.predictions[OWN][index]
                if frame.clip in used or len(shown) == min(_EXAMPLES, (len(source.clips) + 1) // 2):
                    continue
                used.add(frame.clip)
                clip, labels, found = source.clips[frame.clip], frame.labels, prediction.boxes or frame.labels.boxes[:0]
                found = found[(prediction.scores >= _SHOWN_SCORE) & labels.counted(found)]
                caption = f"{clip.name}, frame {frame.frame}: F1 {quality[index]:.2f}"
                shown.append(
                    Shown(caption, clip[frame.frame], labels.boxes[labels.counted(labels.boxes)], found, with_images)
                )
            examples[title] = shown
        return examples

    def _figures(self, name: str) -> Callable[[np.ndarray], dict[str, float]]:
        parts: list[Any] = [kind[name] for kind in (self.detections, self._overlaps) if name in kind]
        return lambda weights: {figure: value for part in parts for figure, value in part.figures(weights).items()}


def _mean_aps(sets: dict[str, Matches], weights: np.ndarray) -> dict[str, float]:
    return {name: matches.figures(weights)["mAP"] for name, matches in sets.items()}
