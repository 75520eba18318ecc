"""Arms of a study against each other, with intervals that allow for both the seeds and the evaluation's clips."""

from typing import Any

import numpy as np
from scipy import stats


def compared(arms: dict[str, np.ndarray], controls: tuple[str, ...], lower_is_better: bool) -> dict[str, Any]:
    """Each arm's figure, and the others' differences from the best of the controls.

    Args:
        arms: (seeds, 1 + R) the figure on the whole evaluation, and then on R resamplings that all runs share.
    """
    baseline = (min if lower_is_better else max)(controls, key=lambda arm: arms[arm][:, 0].mean())
    differences = {arm: _estimate(own - arms[baseline]) for arm, own in arms.items() if arm not in controls}
    values = {arm: _estimate(own) | {"seeds": [_plain(each) for each in own[:, 0]]} for arm, own in arms.items()}
    return {"arms": values, "baseline": baseline, "differences": differences}


def _estimate(runs: np.ndarray) -> dict[str, float | None]:
    seeds, draws = runs[:, 0], runs[:, 1:].mean(axis=0)
    draws = draws[np.isfinite(draws)]
    of_seeds = stats.t.ppf(0.975, len(seeds) - 1) * stats.sem(seeds)
    margin = np.hypot(of_seeds, stats.norm.ppf(0.975) * draws.std()) if len(draws) else np.nan
    return {
        name: _plain(seeds.mean() + sign * margin if sign else seeds.mean())
        for name, sign in (("value", 0), ("low", -1), ("high", 1))
    }


def _plain(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
