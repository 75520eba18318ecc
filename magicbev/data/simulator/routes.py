"""Paths through a town, along its lanes and walkways."""

from dataclasses import dataclass, replace

import numpy as np
import shapely

from magicbev.scene.roads import LANE_WIDTH, RoadNetwork

STEP = 0.5
"""Metres between a route's points."""


@dataclass(frozen=True, eq=False)
class Passage:
    """The part of a route that lies in a junction, from `start` to `stop` metres along it."""

    junction: int
    start: float
    stop: float
    path: shapely.LineString


@dataclass(frozen=True, eq=False)
class Route:
    """Evenly spaced points (n, 2), and the junctions on the way."""

    points: np.ndarray
    passages: list[Passage]

    def beyond(self, metres: float) -> "Route":
        """What is left of it after so many metres."""
        first = round(metres / STEP)
        ahead = (each for each in self.passages if each.start > first * STEP)
        passages = [replace(each, start=each.start - first * STEP, stop=each.stop - first * STEP) for each in ahead]
        return Route(self.points[first:], passages)


@dataclass(frozen=True)
class Place:
    """Where a route starts. `travel` is 1 with the road's stations and -1 against them."""

    road: int
    station: float
    travel: int
    offset: float


def lane_offset(network: RoadNetwork, lane: int, travel: int) -> float:
    """The middle of a lane, counted from the centre line."""
    return network.side * travel * (lane + 0.5) * LANE_WIDTH


def plan(rng: np.random.Generator, network: RoadNetwork, place: Place, turning: float, going_on: float = 1) -> Route:
    """A route from `place`. At a junction it goes on with chance `going_on`, then turns with chance `turning`."""
    pieces: list[tuple[np.ndarray, int | None]] = []
    while True:
        road = network.roads[place.road]
        ahead = _next_junction(network, place)
        end = ahead[2] if ahead else road.length * (place.travel > 0)
        pieces.append((road.line(place.station, end, place.offset), None))
        if not ahead or rng.random() >= going_on:
            return _join(pieces)
        index, arm, entry = ahead
        junction = network.junctions[index]
        after = _turn(rng, network, place, index, arm) if rng.random() < turning else None
        if after is None:
            after = Place(place.road, 2 * junction.stations[arm] - entry, place.travel, place.offset)
            pieces.append((road.line(entry, after.station, place.offset), index))
        else:
            pieces.append((_bend(network, Place(place.road, entry, place.travel, place.offset), after), index))
        place = after


def _next_junction(network: RoadNetwork, place: Place) -> tuple[int, int, float] | None:
    """The next junction, which of its roads this is, and the station of the stop line."""
    found = []
    for index, junction in enumerate(network.junctions):
        if place.road in junction.roads:
            arm = junction.roads.index(place.road)
            entry = network.mouths(junction, arm)[place.travel < 0]
            if (entry - place.station) * place.travel > 0:
                found.append((index, arm, entry))
    return min(found, key=lambda option: option[2] * place.travel, default=None)


def _turn(rng: np.random.Generator, network: RoadNetwork, place: Place, index: int, arm: int) -> Place | None:
    """Where a turn comes out: to the kerb's side from the outer lane, or across traffic from the inner one."""
    junction = network.junctions[index]
    own, other = (network.roads[junction.roads[k]] for k in (arm, 1 - arm))
    travel = int(rng.choice([-1, 1]))
    angle = other.heading(junction.stations[1 - arm]) - own.heading(junction.stations[arm])
    kerbside = np.sign(np.sin(angle)) * travel * place.travel == network.side
    if int(abs(place.offset) / LANE_WIDTH) != (own.lanes - 1 if kerbside else 0):
        return None
    offset = lane_offset(network, other.lanes - 1 if kerbside else 0, travel)
    return Place(junction.roads[1 - arm], network.mouths(junction, 1 - arm)[travel > 0], travel, offset)


def _bend(network: RoadNetwork, entry: Place, way_out: Place) -> np.ndarray:
    """A Bezier curve from one lane into another."""
    ends = [network.roads[p.road].at(p.station, p.offset) for p in (entry, way_out)]
    angles = [float(network.roads[p.road].heading(p.station)) for p in (entry, way_out)]
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    corner = ends[0] + directions[0] * np.linalg.solve(directions.T, ends[1] - ends[0])[0]
    t = np.linspace(0, 1, 24)[:, None]
    return (1 - t) ** 2 * ends[0] + 2 * t * (1 - t) * corner + t**2 * ends[1]


def _join(pieces: list[tuple[np.ndarray, int | None]]) -> Route:
    points = np.concatenate([piece for piece, _ in pieces])
    along = np.r_[0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))]
    stops = np.cumsum([len(piece) for piece, _ in pieces])
    passages = [
        Passage(junction, along[stop - len(piece)], along[stop - 1], shapely.LineString(piece))
        for (piece, junction), stop in zip(pieces, stops, strict=True)
        if junction is not None
    ]
    even = np.arange(0, along[-1] + 3 * STEP, STEP).clip(max=along[-1])
    return Route(np.column_stack([np.interp(even, along, values) for values in points.T]), passages)
