"""UniAD's figures on grids: the map's IoU, and the IoU and video panoptic quality (VPQ) of occupancy."""

import numpy as np

from magicbev.metrics.tallies import Tally
from magicbev.scene.perception import LINES

_REACHES = {"near": np.s_[:, 70:130, 70:130], "far": np.s_[:]}


def overlap(mask: np.ndarray, truth: np.ndarray) -> tuple[int, int]:
    """The cells in both, and in either."""
    return int(np.count_nonzero(mask & truth)), int(np.count_nonzero(mask | truth))


def map_tally(masks: dict[str, np.ndarray], truths: dict[str, np.ndarray]) -> Tally:
    """Of each layer that is predicted, and of `lanes`, which are all three kinds of line together."""
    tally: Tally = {f"{name} IoU": overlap(mask, truths[name]) for name, mask in masks.items()}
    if masks.keys() >= set(LINES):
        tally["lanes IoU"] = overlap(*(np.any([each[name] for name in LINES], axis=0) for each in (masks, truths)))
    return tally


def occupancy_tally(grids: np.ndarray, truths: np.ndarray) -> Tally:
    """Of numbered vehicles (steps, 200, 200), within 15 m and within 50 m."""
    tally: Tally = {
        f"occupancy IoU, {name}": overlap(grids[own] > 0, truths[own] > 0) for name, own in _REACHES.items()
    }
    return tally | {f"occupancy VPQ, {name}": _quality(grids[own], truths[own]) for name, own in _REACHES.items()}


def _quality(grids: np.ndarray, truths: np.ndarray) -> tuple[float, float]:
    """The matches' IoUs, over half of all vehicles, true and predicted. A match that changes its number is none."""
    partners: dict[int, int] = {}
    total, vehicles = 0.0, 0
    for grid, truth in zip(grids, truths, strict=True):
        cells = (grid != 0) | (truth != 0)
        (ours, columns), (theirs, rows) = (
            np.unique(np.r_[0, each[cells]], return_inverse=True) for each in (grid, truth)
        )
        shared = np.bincount(rows[1:] * len(ours) + columns[1:], minlength=len(theirs) * len(ours)).reshape(
            len(theirs), -1
        )
        ious = (shared / (shared.sum(axis=0) + shared.sum(axis=1, keepdims=True) - shared).clip(min=1))[1:, 1:]
        vehicles += sum(ious.shape)
        for row, column in np.argwhere(ious > 0.5):
            true, own = theirs[row + 1], ours[column + 1]
            total += ious[row, column] * (partners.get(true, own) == own)
            partners[true] = own
    return total, vehicles / 2
