"""Open-loop planning figures. Paths (steps, 2) are in `Rig.ego_from_bev`'s frame."""

from dataclasses import dataclass

import numpy as np

from magicbev.metrics.tallies import Tally
from magicbev.scene.perception import CELLS, OCCUPANCY_CELL, PLAN_STEPS

_BOX, _POINT = (np.arange(97, 105), np.arange(98, 102)), (np.array([99.5]), np.array([99.5]))
"""The rows and columns that the car covers at the origin. In UniAD's test it never turns."""


@dataclass(frozen=True, eq=False)
class Steps:
    """(6,) each. Steps past the clip's end are all zero."""

    l2: np.ndarray
    box_hits: np.ndarray
    point_hits: np.ndarray
    masked: np.ndarray
    """Where the true path collides too, which the protocols do not count."""
    known: int


def steps(plan: np.ndarray, truth: np.ndarray, vehicles: np.ndarray) -> Steps:
    """Against the true path and the true vehicles (steps, 200, 200), for as many steps as those have."""

    def hits(path: np.ndarray, cells: tuple[np.ndarray, np.ndarray]) -> list[bool]:
        rows, columns = ((path[:, [1 - i]] / OCCUPANCY_CELL + cells[i]).astype(int).clip(0, CELLS - 1) for i in (0, 1))
        return [grid[np.ix_(*each)].any() for grid, *each in zip(vehicles, rows, columns, strict=False)]

    columns = (
        np.linalg.norm(plan[: len(truth)] - truth, axis=1),
        hits(plan, _BOX),
        hits(plan, _POINT),
        hits(truth, _BOX),
    )
    l2, box, point, masked = (np.pad(np.array(each, float), (0, PLAN_STEPS - len(truth))) for each in columns)
    return Steps(l2, box > 0, point > 0, masked > 0, len(truth))


def tally(own: Steps) -> Tally:
    """UniAD's protocol takes the value at each horizon, and ST-P3's the mean up to it."""
    result: Tally = {}
    for name, values in (("L2", own.l2), ("collision %", 100.0 * (own.box_hits & ~own.masked))):
        for protocol, series in (("UniAD", values), ("ST-P3", values.cumsum() / np.arange(1, PLAN_STEPS + 1))):
            result |= {f"{name} at {i + 1} s ({protocol})": (value, 1) for i, value in enumerate(series[1::2])}
            result[f"{name} ({protocol})"] = series[1::2].mean(), 1
    return result | {
        "collision %, unmasked (UniAD)": (100 * own.box_hits[1::2].mean(), 1),
        "steps masked %": (100 * own.masked.sum(), PLAN_STEPS),
        "steps past the end %": (100 * (PLAN_STEPS - own.known), PLAN_STEPS),
    }
