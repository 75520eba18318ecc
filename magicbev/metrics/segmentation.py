"""Intersection over union of BEV masks."""

from collections.abc import Sequence

import numpy as np

Masks = dict[str, np.ndarray]


class Overlaps:
    """Each frame's intersection and union, for the segments that are predicted."""

    def __init__(self, truths: Sequence[Masks], predictions: Sequence[Masks]) -> None:
        pairs = list(zip(truths, predictions, strict=True))
        self._cells = {
            name: np.array([((a[name] & b[name]).sum(), (a[name] | b[name]).sum()) for a, b in pairs])
            for name in truths[0]
            if all(name in masks for masks in predictions)
        }

    def figures(self, weights: np.ndarray) -> dict[str, float]:
        """Pooled over frames, each counted `weights` (F,) times. NaN where there is none of a segment."""
        totals = {name: weights @ cells for name, cells in self._cells.items()}
        return {f"{name} IoU": float(both / either) if either else np.nan for name, (both, either) in totals.items()}
