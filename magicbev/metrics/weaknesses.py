"""A probe's trials, ranked. What a second judge misses too is no weakness of one head, and is left out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from magicbev.metrics import resampling
from magicbev.scene.factors import OF_OBJECT

OWN = "inserted"
"""The track of a trial's own object."""

_COUNTS = ("objects", "missed", "confirmable", "confirmed")


def counts(found: dict[str, bool], there: dict[str, bool] | None) -> dict[str, dict[str, int]]:
    """Of a trial's own object, and of all: how many the head missed, the judge saw, and both.

    Args:
        found, there: by track, what the head and the judge noticed. With no judge, all is taken to be there.
    """
    rows = {
        track: (1, not own, seen := there is None or there.get(track, False), seen and not own)
        for track, own in found.items()
    }
    sums = {"own": np.array(rows.get(OWN, (0,) * 4), int), "all": np.reshape(list(rows.values()), (-1, 4)).sum(axis=0)}
    return {name: dict(zip(_COUNTS, map(int, own), strict=True)) for name, own in sums.items()}


def ranked(trials: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each setting, the worst first. Every setting has the same scenes and seeds, in the same order."""
    by_setting = defaultdict(list)
    for trial in trials:
        by_setting[trial["setting"]].append(trial)
    baseline = by_setting.pop("baseline")
    rows = [_row(own, baseline) for own in by_setting.values()]
    rows.sort(key=lambda row: -row["confirmed"])  # which decides among equals
    return sorted(rows, key=lambda row: (row["weakness"] is None, -(row["low"] or 0) - (row["weakness"] or 0)))


def _row(trials: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, Any]:
    kind = "own" if trials[0]["factor"] in OF_OBJECT else "all"
    tables = [np.array([[trial[kind][name] for name in _COUNTS] for trial in each]) for each in (trials, baseline)]

    def figures(weights: np.ndarray) -> dict[str, float]:
        (*_, seen, missed), (*_, usually_seen, usually_missed) = (weights @ table for table in tables)
        return {"weakness": missed / seen - usually_missed / max(usually_seen, 1) if seen else np.nan}

    scenes = np.array([trial["scene"] for trial in trials])
    # One scene's seeds are all there is to resample.
    low, high = resampling.intervals(figures, scenes if scenes.any() else np.arange(len(scenes))).get(
        "weakness", (None, None)
    )
    value, totals = (
        figures(np.ones(len(trials)))["weakness"],
        dict(zip(_COUNTS, tables[0].sum(axis=0).tolist(), strict=True)),
    )
    failures = sorted((trial for trial in trials if trial[kind]["missed"]), key=lambda trial: -trial[kind]["confirmed"])
    row = {name: trials[0][name] for name in ("setting", "factor", "level")}
    row |= {"weakness": None if np.isnan(value) else float(value), "low": low, "high": high, **totals}
    return row | {"examples": [trial["trial"] for trial in failures]}
