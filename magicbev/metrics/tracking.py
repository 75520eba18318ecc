"""nuScenes' tracking figures (`tracking_nips_2019`) on any set of clips.

The devkit fills the gaps in tracks, and its accumulator matches them. The counts are kept by frame and score threshold,
so that a resampling costs only their sums. It keeps the whole set's thresholds.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.tracking.data_classes import TrackingBox
from nuscenes.eval.tracking.loaders import interpolate_tracks
from nuscenes.eval.tracking.mot import MOTAccumulatorCustom

from magicbev.metrics.detection import Labels
from magicbev.scene import Boxes, frames
from magicbev.scene.perception import Tracks

CONFIG = config_factory("tracking_nips_2019")
_RECALLS = np.linspace(CONFIG.min_recall, 1, 40).round(12)
_EVENTS = ("MATCH", "FP", "SWITCH")

Frames = list[list[TrackingBox]]


class TrackMatches:
    """Of F frames in order, each with its clip's number and its timestamp."""

    def __init__(
        self, labels: Sequence[Labels], tracks: Sequence[Tracks], clips: np.ndarray, times: np.ndarray
    ) -> None:
        pairs = []
        for rows in np.split(np.arange(len(clips)), np.flatnonzero(np.diff(clips)) + 1):
            truths = _filled(
                [(labels[row], labels[row].boxes, np.ones(len(labels[row].boxes))) for row in rows], times[rows]
            )
            pairs.append(
                (truths, _filled([(labels[row], tracks[row].boxes, tracks[row].scores) for row in rows], times[rows]))
            )
        self._classes = {name: _counts([_Clip(name, *pair) for pair in pairs]) for name in CONFIG.tracking_names}

    def by_class(self, weights: np.ndarray) -> dict[str, tuple[float, float]]:
        """The AMOTA of each class that has labels, and its identity switches at the threshold with the best MOTA."""
        result = {}
        for name, (truths, counts) in self._classes.items():
            if total := truths @ weights:
                matches, false, switches = np.tensordot(weights, counts, 1).T
                amota = ((1 - false / matches.clip(min=1)).clip(min=0) * (matches > 0)).sum() / len(_RECALLS)
                best = ((matches - false) / total).clip(min=0)[::-1].argmax() if len(matches) else None
                result[name] = amota, np.nan if best is None else switches[::-1][best]
        return result

    def figures(self, weights: np.ndarray) -> dict[str, float]:
        """Over the classes that have labels, with each frame counted `weights` (F,) times."""
        classes = self.by_class(weights)
        amotas, switches = np.reshape(list(classes.values()), (-1, 2)).T
        return {
            "AMOTA": float(amotas.mean()) if classes else np.nan,
            "car AMOTA": classes.get("car", (np.nan,))[0],
            "identity switches": float(np.nansum(switches)) if np.isfinite(switches).any() else np.nan,
        }


def _filled(moments: list[tuple[Labels, Boxes, np.ndarray]], times: np.ndarray) -> Frames:
    """One clip's boxes that count, each with its track's mean score, and with the gaps in tracks interpolated."""
    by_time: dict[float, list[TrackingBox]] = {}
    scores = defaultdict(list)
    for time, (labels, boxes, own) in zip(times.tolist(), moments, strict=True):
        kept = labels.counted(boxes) & np.isin(boxes.names, CONFIG.tracking_names)
        centres = frames.transform(labels.world_from_ego, boxes.centers[kept]).tolist()
        by_time[time] = []
        for centre, name, track, score in zip(
            centres, boxes[kept].names, boxes.notes["track"][kept], own[kept], strict=True
        ):
            track = track or f"{time} {centre}"
            by_time[time].append(TrackingBox("", centre, rotation=(1, 0, 0, 0), tracking_id=track, tracking_name=name))
            scores[track].append(score)
    for box in (box for boxes in by_time.values() for box in boxes):
        box.tracking_score = float(np.mean(scores[box.tracking_id]))
    return list(interpolate_tracks(by_time).values())


class _Clip:
    """One class's boxes. Most thresholds keep the same few tracks of a clip, so each such set is matched only once."""

    def __init__(self, name: str, truths: Frames, found: Frames) -> None:
        self.truths, self._found = (
            [[box for box in boxes if box.tracking_name == name] for boxes in own] for own in (truths, found)
        )
        self._scores = np.array([box.tracking_score for boxes in self._found for box in boxes])
        self._known: dict[int, tuple[np.ndarray, list[float]]] = {0: (np.zeros((len(truths), len(_EVENTS))), [])}

    def events(self, threshold: float) -> tuple[np.ndarray, list[float]]:
        """Each frame's counts (F, 3) of `_EVENTS`, and the scores of the matches."""
        if (kept := int((self._scores >= threshold).sum())) not in self._known:
            self._known[kept] = self._match(
                [[box for box in own if box.tracking_score >= threshold] for own in self._found]
            )
        return self._known[kept]

    def _match(self, found: Frames) -> tuple[np.ndarray, list[float]]:
        numbers: dict[str, int] = {}
        scores: dict[int, float] = {}
        accumulator = MOTAccumulatorCustom()
        for frame, pair in enumerate(zip(self.truths, found, strict=True)):
            if any(pair):
                theirs, ours = (np.reshape([box.translation[:2] for box in boxes], (-1, 2)) for boxes in pair)
                apart = np.linalg.norm(theirs[:, None] - ours, axis=-1)
                ids = [[numbers.setdefault(box.tracking_id, len(numbers)) for box in boxes] for boxes in pair]
                accumulator.update(*ids, np.where(apart < CONFIG.dist_th_tp, apart, np.nan), frameid=frame)
                scores |= {number: box.tracking_score for number, box in zip(ids[1], pair[1], strict=True)}
        events = accumulator.events
        kinds, at = events["Type"].to_numpy(), events.index.get_level_values(0).to_numpy()
        counts = np.column_stack([np.bincount(at[kinds == kind], minlength=len(found)) for kind in _EVENTS])
        return counts, [scores[number] for number in events["HId"].to_numpy()[kinds == "MATCH"]]


def _counts(clips: list[_Clip]) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's labels (F,), and its events (F, T, 3) at the T recalls that are reached, from the lowest."""
    truths = np.array([len(boxes) for clip in clips for boxes in clip.truths])
    scores = np.sort([score for clip in clips for score in clip.events(-np.inf)[1]] if truths.any() else [])[::-1]
    recalls = np.arange(1, len(scores) + 1) / max(truths.sum(), 1)
    thresholds = np.interp(_RECALLS[recalls[-1] >= _RECALLS], recalls, scores) if len(scores) else ()
    counts = [np.concatenate([clip.events(threshold)[0] for clip in clips]) for threshold in thresholds]
    return truths, np.reshape(counts, (-1, len(truths), len(_EVENTS))).swapaxes(0, 1)
