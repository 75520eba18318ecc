"""Road networks built from centre lines: the scene files' templates, and the simulator's towns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike

LANE_WIDTH = 3.5
WALKWAY_WIDTH = 3.5
CROSSING_WIDTH = 3.0
_KERB_RADIUS = 4.0


@dataclass(frozen=True, eq=False)
class Road:
    """A two-way road. A place on it is a station along the centre line and an offset to the left, in metres."""

    points: np.ndarray
    """(n, 2), one metre apart."""
    lanes: int
    """In each direction."""
    shoulder: float = 0.4
    """Paving beyond the outer lane. Two metres or more make it a parking strip."""

    @classmethod
    def through(cls, point: ArrayLike, heading: float, curvature: np.ndarray, station: int, **layout: Any) -> "Road":
        """The road with this curvature at each metre, which passes `point` at `station` with this heading."""
        headings = np.cumsum(curvature)
        headings += heading - headings[station]
        points = np.cumsum(np.column_stack([np.cos(headings), np.sin(headings)]), axis=0)
        return cls(points - points[station] + point, **layout)

    @property
    def length(self) -> float:
        """The last station."""
        return len(self.points) - 1.0

    @property
    def half_width(self) -> float:
        """From the centre line to the kerb."""
        return self.lanes * LANE_WIDTH + self.shoulder

    @cached_property
    def _headings(self) -> np.ndarray:
        dx, dy = np.gradient(self.points, axis=0).T
        return np.unwrap(np.arctan2(dy, dx))

    def heading(self, stations: ArrayLike) -> np.ndarray:
        """The road's direction at each station."""
        return np.interp(np.asarray(stations), np.arange(len(self.points)), self._headings)

    def at(self, stations: ArrayLike, offsets: ArrayLike = 0.0) -> np.ndarray:
        """(..., 2) positions."""
        x, y = (np.interp(np.asarray(stations), np.arange(len(self.points)), values) for values in self.points.T)
        heading = self.heading(stations)
        return np.stack([x - np.sin(heading) * offsets, y + np.cos(heading) * offsets], axis=-1)

    def line(self, start: float, stop: float, offset: float = 0.0) -> np.ndarray:
        """Points at most two metres apart along one offset. `stop` may lie before `start`."""
        return self.at(np.linspace(start, stop, int(abs(stop - start) / 2) + 2), offset)

    def strip(self, start: float, stop: float, right: float, left: float) -> shapely.Polygon:
        """The ground between two stations and two offsets."""
        return shapely.Polygon(np.r_[self.line(start, stop, right), self.line(stop, start, left)])


@dataclass(frozen=True)
class Junction:
    """Where two roads cross: the index of each in its network, and the station on each."""

    roads: tuple[int, int]
    stations: tuple[float, float]


@dataclass(frozen=True, eq=False)
class RoadNetwork:
    """Roads and their junctions. `side` is -1 where traffic keeps to the right, and 1 where it keeps to the left."""

    roads: Sequence[Road]
    junctions: Sequence[Junction] = ()
    side: int = -1

    def mouths(self, junction: Junction, arm: int) -> tuple[float, float]:
        """The stations of the two stop lines on the junction's first (0) or second (1) road."""
        own, other = (self.roads[junction.roads[k]] for k in (arm, 1 - arm))
        angle = own.heading(junction.stations[arm]) - other.heading(junction.stations[1 - arm])
        clear = (other.half_width + own.half_width * abs(np.cos(angle))) / abs(np.sin(angle))
        reach = float(clear) + CROSSING_WIDTH + 3
        return junction.stations[arm] - reach, junction.stations[arm] + reach

    def blocks(self, road: int) -> list[tuple[float, float]]:
        """The stretches of a road between its junctions."""
        cuts = [mouth for j in self.junctions if road in j.roads for mouth in self.mouths(j, j.roads.index(road))]
        ends = [0.0, *sorted(cuts), self.roads[road].length]
        return list(zip(ends[::2], ends[1::2], strict=True))

    @cached_property
    def layers(self) -> dict[str, list[Any]]:
        """The shapes of each map layer."""
        paving = shapely.union_all([r.strip(0, r.length, -r.half_width, r.half_width) for r in self.roads])
        paving = paving.buffer(_KERB_RADIUS, quad_segs=5).buffer(-_KERB_RADIUS, quad_segs=5).simplify(0.02)
        walkway = paving.buffer(WALKWAY_WIDTH, quad_segs=5).simplify(0.02) - paving
        blocks, parking, centre_lines, lane_lines, crossings, stop_lines = ([] for _ in range(6))
        for index, road in enumerate(self.roads):
            edge, kerb = road.lanes * LANE_WIDTH, road.half_width
            for start, stop in self.blocks(index):
                centre_lines.append(shapely.LineString(road.line(start, stop)))
                for sign in (-1, 1):
                    blocks.append(road.strip(start, stop, 0, sign * edge))
                    for lane in range(1, road.lanes):
                        lane_lines.append(shapely.LineString(road.line(start, stop, sign * lane * LANE_WIDTH)))
                    if road.shoulder >= 2:
                        parking.append(road.strip(start + 3, stop - 3, sign * edge, sign * kerb))
                for mouth, travel in ((start, -1), (stop, 1)):
                    if 0 < mouth < road.length:
                        stop_lines.append(road.strip(mouth - travel * 0.6, mouth, 0, travel * self.side * edge))
                        crossings.append(road.strip(mouth + travel, mouth + travel * (1 + CROSSING_WIDTH), -kerb, kerb))
        return {
            "drivable_area": [paving],
            "ped_crossing": crossings,
            "walkway": [walkway],
            "stop_line": stop_lines,
            "carpark_area": parking,
            "road_divider": centre_lines,
            "lane_divider": lane_lines,
            "road_block": blocks,
        }


def _straight(point: tuple[float, float] = (0, 0), heading: float = 0.0) -> Road:
    return Road.through(point, heading, np.zeros(301), 150, lanes=2)


TEMPLATES: dict[str, Callable[[], RoadNetwork]] = {
    "straight": lambda: RoadNetwork([_straight()]),
    "crossroads": lambda: RoadNetwork([_straight(), _straight((24, 0), np.pi / 2)], [Junction((0, 1), (174, 150))]),
    "curve": lambda: RoadNetwork([Road.through((0, 0), 0, np.repeat([0, 1 / 50, 0], [155, 70, 76]), 150, lanes=2)]),
}
