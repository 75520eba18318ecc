"""UniAD's motion figures, for vehicles: minADE, minFDE and the miss rate of the tracks that match a label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.detection import algo

from magicbev.metrics.detection import CONFIG, Labels, curves, devkit_boxes, devkit_pairs
from magicbev.scene import Boxes, Prediction
from magicbev.scene.classes import VEHICLES
from magicbev.scene.perception import PATH_STEPS, STEP, Tracks

_FIGURES = {"minADE": "trans_err", "minFDE": "scale_err", "miss rate": "orient_err"}
"""Each is averaged in the place of one of the devkit's errors."""
_MISS = 2.0


def constant_velocity(tracks: Tracks) -> Tracks:
    """With one path each, along its own velocity."""
    seconds = STEP * np.arange(1, PATH_STEPS + 1)[:, None]
    return replace(tracks, paths=np.nan_to_num(tracks.boxes.velocities)[:, None, None] * seconds, chances=None)


class PathMatches:
    """Of F frames. `paths` are those of each frame's labels, as `outcomes.paths` gives them."""

    def __init__(self, labels: Sequence[Labels], paths: Sequence[np.ndarray], tracks: Sequence[Tracks]) -> None:
        futures: dict[int, np.ndarray] = {}
        truths, found, owners = EvalBoxes(), EvalBoxes(), []
        for frame, (own, true_paths, tracked) in enumerate(zip(labels, paths, tracks, strict=True)):
            for into, boxes, scores, offsets in (
                (truths, own.boxes, np.zeros(len(own.boxes)), true_paths[:, None]),
                (found, tracked.boxes, tracked.scores, np.asarray(tracked.paths)),
            ):
                kept = own.counted(boxes) & np.isin(boxes.labels, VEHICLES)
                cars = devkit_boxes(Prediction(_as_cars(boxes[kept]), scores[kept]), own, (0, np.inf), str(frame))
                into.add_boxes(str(frame), cars)
                futures |= dict(zip(map(id, cars), boxes.centers[kept, None, None, :2] + offsets[kept], strict=True))
            owners += [frame] * len(cars)
        pairs, boxes = devkit_pairs("car", truths, found, CONFIG.dist_th_tp), found.all
        errors = [_errors(futures[id(b)], futures[id(pairs[id(b)])]) if id(b) in pairs else [np.nan] * 3 for b in boxes]
        self._truths = np.array([len(truths[token]) for token in truths.sample_tokens])
        scores = np.array([box.detection_score for box in boxes])
        order = np.argsort(scores, kind="stable")[::-1]
        self._frames, self._scores = np.array(owners, int)[order], scores[order]
        self._errors = np.reshape(errors, (-1, len(_FIGURES)))[order]

    def figures(self, weights: np.ndarray) -> dict[str, float]:
        """As the devkit averages errors, over recalls above 0.1. NaN if so many are never found."""
        rows = np.repeat(np.arange(len(self._frames)), weights[self._frames])
        errors = dict(zip(_FIGURES.values(), self._errors[rows].T, strict=True))
        own = curves(np.isfinite(self._errors[rows, 0]), self._scores[rows], self._truths @ weights, errors)
        is_reached = own.max_recall_ind > round(100 * CONFIG.min_recall)
        return {
            name: algo.calc_tp(own, CONFIG.min_recall, key) if is_reached else np.nan for name, key in _FIGURES.items()
        }


def _as_cars(boxes: Boxes) -> Boxes:
    return replace(boxes, labels=0 * boxes.labels)


def _errors(modes: np.ndarray, truth: np.ndarray) -> list[float]:
    """As in the published figures, an object without a future has no error."""
    apart = np.linalg.norm(modes - truth, axis=-1)[:, np.isfinite(truth[0, :, 0])]
    return [apart.mean(axis=1).min(), apart[:, -1].min(), apart.max(axis=1).min() > _MISS] if apart.size else [0, 0, 0]
