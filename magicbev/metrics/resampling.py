"""Intervals and controls. Frames of one clip are alike, so the clip is the unit of both."""

from collections.abc import Callable

import numpy as np

RESAMPLES = 200


def intervals(figures: Callable[[np.ndarray], dict[str, float]], clips: np.ndarray) -> dict[str, list[float]]:
    """95% bootstrap intervals of figures that take a weight for each frame. `clips` (F,) numbers each frame's clip."""
    rows = [figures(weights) for weights in draws(clips)]
    columns = {name: [row[name] for row in rows if not np.isnan(row[name])] for name in (rows[0] if rows else ())}
    return {name: np.percentile(values, [2.5, 97.5]).tolist() for name, values in columns.items() if values}


def draws(clips: np.ndarray) -> list[np.ndarray]:
    """How often each frame comes in each resampling. They are the same for the same clips; one clip has none."""
    _, clips = np.unique(clips, return_inverse=True)
    count, rng = clips.max() + 1, np.random.default_rng(0)
    return [
        np.bincount(rng.integers(count, size=count), minlength=count)[clips] for _ in range(RESAMPLES * (count > 1))
    ]


def shuffled(clips: np.ndarray) -> np.ndarray | None:
    """For each frame, another to hold it against, of another clip as far as possible. None for one frame."""
    if len(clips) < 2:
        return None
    rng, longest = np.random.default_rng(0), np.bincount(clips).max()
    order = np.lexsort((rng.random(len(clips)), rng.permutation(clips.max() + 1)[clips]))
    partners = np.empty_like(order)
    partners[order] = np.roll(order, min(longest, len(clips) // 2))
    return partners
