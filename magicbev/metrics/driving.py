"""Closed-loop figures. docs/driving.md defines them, and a change here makes earlier scores incomparable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from magicbev.metrics import resampling
from magicbev.scene import Boxes, vehicle

VERSION = 1
FIGURES = ("driving_score", "route_completion", "collisions", "off_road", "comfort")
ARRIVED, ASTRAY = 0.5, 5.0
"""Metres from the route's end that count as there, and from the route that end a drive."""

_STANDING, _BRAKING, _SPEEDING, _CORNERING = 0.1, 4.0, 2.5, 4.0
_CAR = shapely.Polygon(vehicle.OUTLINE)


def contacts(boxes: Boxes, speed: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the boxes that touch the car, and for each whether the car is to blame.

    It is not when it stands, or when something faster runs into its rear half.
    """
    near = np.flatnonzero(
        np.linalg.norm(boxes.centers[:, :2], axis=1) < boxes.sizes[:, :2].sum(axis=1) + vehicle.LENGTH
    )
    overlaps = shapely.intersection(_CAR, shapely.polygons(boxes.footprints[near]))
    rows, overlaps = near[~shapely.is_empty(overlaps)], overlaps[~shapely.is_empty(overlaps)]
    from_behind = (shapely.get_x(shapely.centroid(overlaps)) < vehicle.REAR_AXLE) & (boxes.velocities[rows, 0] > speed)
    return rows, ~from_behind & (speed > _STANDING)


@dataclass
class Log:
    """Of one drive. Each tick adds its metres, and its acceleration along and across."""

    length: float
    progress: float = 0.0
    ticks: list[tuple[float, bool, float, float]] = field(default_factory=list)
    hit: str | None = None
    struck: int = 0

    def add(self, metres: float, on_road: bool, along: float, across: float) -> None:
        """One more tick."""
        self.ticks.append((metres, on_road, along, across))

    @property
    def has_arrived(self) -> bool:
        """Whether the route is done."""
        return self.progress >= self.length - ARRIVED

    def figures(self) -> dict[str, Any]:
        """`FIGURES`, and what else a route's entry in `drive.json` tells."""
        metres, on_road, along, across = np.array(self.ticks, float).T
        completion, collisions = 1.0 if self.has_arrived else self.progress / self.length, int(self.hit is not None)
        off_road = float(metres @ (1 - on_road) / max(metres.sum(), 1e-6))
        comfort = float(np.mean((along >= -_BRAKING) & (along <= _SPEEDING) & (np.abs(across) <= _CORNERING)))
        score = completion * 0.5**collisions * (1 - off_road) * (0.8 + 0.2 * comfort)
        figures = dict(zip(FIGURES, (score, completion, collisions, off_road, comfort), strict=True))
        return figures | {"hit": self.hit, "struck": self.struck, "metres": self.length}


def overall(routes: Sequence[dict[str, Any]]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """The mean of each figure, but the sum of the collisions; and their intervals."""
    table = np.array([[route[name] for name in FIGURES] for route in routes])

    def figures(weights: np.ndarray) -> dict[str, float]:
        sums = dict(zip(FIGURES, (weights @ table).tolist(), strict=True))
        return {name: round(total) if name == "collisions" else total / len(table) for name, total in sums.items()}

    return figures(np.ones(len(table))), resampling.intervals(figures, np.arange(len(table)))
