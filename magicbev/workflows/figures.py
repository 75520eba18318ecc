"""One head's figures, each beside its interval and its controls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from magicbev.data.sources import Source
from magicbev.metrics import grids, resampling
from magicbev.metrics.detection import Matches
from magicbev.metrics.motion import PathMatches, constant_velocity
from magicbev.metrics.tallies import Tallies
from magicbev.metrics.tracking import TrackMatches
from magicbev.scene import Prediction
from magicbev.scene.perception import CONFIDENT
from magicbev.viz.report import Shown, with_detections
from magicbev.workflows.evidence import OWN, SHUFFLED, Evidence
from magicbev.workflows.timeline import CONSTANT_VELOCITY

_BANDS = ((0, 15), (15, 30), (30, 50))
_EXAMPLES = 3
_KEY = "Labels are in their class's colour, and detections in red"


class HeadFigures:
    """From a head's predictions on each set of images."""

    def __init__(self, frames: Sequence[Evidence], predictions: dict[str, list[Prediction]], judge: int = -1) -> None:
        self.frames, self.predictions, self._judge = frames, predictions, judge
        self._clips, self._all = np.array([frame.clip for frame in frames]), np.ones(len(frames), int)
        self._labels, sets = [frame.labels for frame in frames], dict(predictions)
        if (partners := resampling.shuffled(self._clips)) is not None:
            sets[SHUFFLED] = [predictions[OWN][partner] for partner in partners]
        self.detections: dict[str, Matches] = {}
        self._parts: dict[str, list[Any]] = defaultdict(list)
        for name, own in sets.items():
            self._add(name, own)
        tallies = [frame.tallies.get(judge, {}) for frame in frames]
        for name in dict.fromkeys(name for own in tallies for name in own):
            self._parts[name].append(Tallies([own.get(name, {}) for own in tallies]))

    @classmethod
    def of(cls, frames: Sequence[Evidence], judge: int) -> "HeadFigures":
        """On the frames that this judge saw."""
        frames = [frame for frame in frames if frame.predictions[OWN][judge]]
        sets = {
            name: [frame.predictions[name][judge] or Prediction() for frame in frames] for name in frames[0].predictions
        }
        return cls(frames, sets, judge)

    def _add(self, name: str, predictions: list[Prediction]) -> None:
        parts, tracks = self._parts[name], [each.tracks for each in predictions if each.tracks]
        if any(prediction.boxes is not None for prediction in predictions):
            parts.append(self.detections.setdefault(name, Matches(self._labels, predictions)))
        if all(prediction.segmentation for prediction in predictions):
            pairs = (
                (own.segmentation or {}, frame.masks or {}) for own, frame in zip(predictions, self.frames, strict=True)
            )
            parts.append(Tallies([grids.map_tally(*pair) for pair in pairs]))
        paths = [frame.paths for frame in self.frames if frame.paths is not None]
        if len(tracks) == len(paths) == len(predictions):
            times = np.array([frame.timestamp for frame in self.frames])
            parts.append(TrackMatches(self._labels, tracks, self._clips, times))
            if all(each.paths is not None for each in tracks):
                parts.append(PathMatches(self._labels, paths, tracks))
                if name == OWN:
                    plain = [constant_velocity(each) for each in tracks]
                    self._parts[CONSTANT_VELOCITY].append(PathMatches(self._labels, paths, plain))

    def summary(self) -> dict[str, dict[str, float]]:
        """Each figure's value, interval, references and shuffled control; NaN for those that cannot be had."""
        bounds = resampling.intervals(self.of_set(OWN), self._clips)
        columns = {name: self.of_set(name)(self._all) for name in list(self._parts)}
        summary = {}
        for figure, value in columns.pop(OWN).items():
            low, high = bounds.get(figure, (np.nan, np.nan))
            blank = {"value": value, "low": low, "high": high, "reference": np.nan, SHUFFLED: np.nan}
            summary[figure] = blank | {name: column[figure] for name, column in columns.items() if figure in column}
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
        """A few forecasts, and the worst and the best frames, each of another clip."""
        pictured = [frame for frame in self.frames if self._judge in frame.outlooks]
        forecasts = [Shown(f"{source.clips[f.clip].name}, frame {f.frame}", f.outlooks[self._judge]) for f in pictured]
        examples = {"Forecast": forecasts}
        if not self.detections:
            return examples
        quality, used = self.detections[OWN].frame_quality(CONFIDENT), set()
        for title, sign in (("Worst", 1), ("Best", -1)):
            shown: list[Shown] = []
            for index in np.argsort(sign * quality, kind="stable")[: np.isfinite(quality).sum()]:
                frame, prediction = self.frames[index], self.predictions[OWN][index]
                if frame.clip in used or len(shown) == min(_EXAMPLES, (len(source.clips) + 1) // 2):
                    continue
                used.add(frame.clip)
                clip, labels, found = source.clips[frame.clip], frame.labels, prediction.boxes or frame.labels.boxes[:0]
                found = found[(prediction.scores >= CONFIDENT) & labels.counted(found)]
                caption = f"{clip.name}, frame {frame.frame}: F1 {quality[index]:.2f}. {_KEY}"
                scene = replace(clip[frame.frame], boxes=labels.boxes[labels.counted(labels.boxes)])
                shown.append(Shown(caption, with_detections(scene, found, with_images)))
            examples[title] = shown
        return examples

    def of_set(self, name: str) -> Callable[[np.ndarray], dict[str, float]]:
        """The figures of one set of images or control, by how often each frame counts."""
        parts = self._parts[name]
        return lambda weights: {figure: value for part in parts for figure, value in part.figures(weights).items()}


def _mean_aps(sets: dict[str, Matches], weights: np.ndarray) -> dict[str, float]:
    return {name: matches.figures(weights)["mAP"] for name, matches in sets.items()}
