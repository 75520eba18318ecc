"""Figures that are one sum over another, such as an IoU or a mean error."""

from collections.abc import Sequence

import numpy as np

Tally = dict[str, tuple[float, float]]
"""What one frame adds to each figure's numerator and denominator."""


class Tallies:
    """Of F frames."""

    def __init__(self, frames: Sequence[Tally]) -> None:
        names = dict.fromkeys(name for tally in sorted(frames, key=len, reverse=True) for name in tally)
        self._sums = {name: np.array([tally.get(name, (0, 0)) for tally in frames], float) for name in names}

    def figures(self, weights: np.ndarray) -> dict[str, float]:
        """Pooled over frames, each counted `weights` (F,) times. NaN where there is nothing to count."""
        totals = {name: weights @ sums for name, sums in self._sums.items()}
        return {name: float(above / below) if below else np.nan for name, (above, below) in totals.items()}
