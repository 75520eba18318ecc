"""Who is on the roads of a town, and where they are going."""

from dataclasses import dataclass

import numpy as np

from magicbev.data.simulator.routes import Place, Route, lane_offset, plan
from magicbev.data.simulator.town import new_thing, pick
from magicbev.scene.roads import RoadNetwork

WARM_UP = 5.0
"""Seconds run before time zero, which fill the junctions."""

_VEHICLES = {"car": 0.66, "truck": 0.1, "bus": 0.08, "motorcycle": 0.09, "bicycle": 0.07}


@dataclass(frozen=True)
class Script:
    """A hazard's top speed: `waiting` until the ego car is `cue` metres along its route, then each of `spells`."""

    cue: float
    waiting: float
    spells: tuple[tuple[float, float], ...]
    """Seconds, and metres a second."""

    def speed(self, since_cue: float | None) -> float:
        """At so many seconds after the cue, or before it."""
        if since_cue is None:
            return self.waiting
        seconds, speeds = zip(*self.spells, strict=True)
        return (*speeds, np.inf)[np.searchsorted(np.cumsum(seconds), since_cue, side="right")]


@dataclass(frozen=True, eq=False)
class Agent:
    """A `THING` that follows its route, at `cruise` metres a second where it can."""

    thing: np.ndarray
    route: Route
    cruise: float
    script: Script | None = None


def spawn(rng: np.random.Generator, network: RoadNetwork, density: float) -> list[Agent]:
    """The ego car, and then the others."""
    limit = rng.uniform(7, 11.5)
    ego = new_thing(rng, "car")
    ego["size"] = 4.1, 1.8, 1.6
    offset = lane_offset(network, int(rng.integers(network.roads[0].lanes)), 1)
    home = Place(0, rng.uniform(45, network.blocks(0)[0][1] - 45), 1, offset)
    agents = [Agent(ego, plan(rng, network, home, turning=0.7), limit)]
    for index, road in enumerate(network.roads):
        for start, stop in network.blocks(index):
            for travel in (-1, 1):
                for lane in range(road.lanes):
                    offset = lane_offset(network, lane, travel)
                    for station in _stations(rng, start + 14, stop - 14, 15, 42 * road.lanes**0.6 / density):
                        if index == 0 and offset == home.offset and abs(station - home.station) < 15:
                            continue
                        name = pick(rng, _VEHICLES)
                        route = plan(
                            rng, network, Place(index, station, travel, offset), 0.0 if name == "bus" else 0.45
                        )
                        cruise = rng.uniform(4, 6) if name == "bicycle" else limit * rng.uniform(0.85, 1.1)
                        agents.append(Agent(new_thing(rng, name), route, cruise))
                for sign in (-1, 1):
                    # Each direction keeps to a line and a pace of its own, so that nobody walks through anybody.
                    offset, pace = sign * (road.half_width + 2.55 + 0.42 * travel), 1.35 + 0.1 * sign * travel
                    for station in _stations(rng, start + 3, stop - 3, 1.5, 125 / density):
                        route = plan(rng, network, Place(index, station, travel, offset), 0, going_on=0.3)
                        agents.append(Agent(new_thing(rng, "pedestrian"), route, pace))
    return agents


def _stations(rng: np.random.Generator, start: float, stop: float, least: float, mean: float) -> np.ndarray:
    stations = start - least + np.cumsum(least + rng.exponential(mean, 60))
    return stations[stations < stop]
