"""Everything that moves. Agents follow routes, brake for what is ahead and take turns at junctions."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from magicbev.data.simulator.models import THING
from magicbev.data.simulator.routes import STEP, Passage, Place, Route, lane_offset, plan
from magicbev.data.simulator.town import new_thing, pick
from magicbev.scene.classes import CLASS_IDS
from magicbev.scene.roads import RoadNetwork

_TICK = 0.25
_WARM_UP = 5.0  # seconds run before time zero, which fill the junctions
_BRAKING, _CORNERING = 2.0, 2.2  # comfortable, in m/s^2
_LOOK_AHEAD = np.arange(0.0, 36.0, 1.0)
_VEHICLES = {"car": 0.66, "truck": 0.1, "bus": 0.08, "motorcycle": 0.09, "bicycle": 0.07}


@dataclass(frozen=True, eq=False)
class _Agent:
    thing: np.ndarray
    route: Route
    cruise: float


class Traffic:
    """The agents of one drive, the ego car first. The same time always gives the same state."""

    def __init__(self, rng: np.random.Generator, network: RoadNetwork, density: float) -> None:
        self._agents = _spawn(rng, network, density)
        self._things: np.ndarray = np.array([agent.thing for agent in self._agents], dtype=THING)
        self._walks = self._things["kind"] == CLASS_IDS["pedestrian"]
        self._cruise = np.array([agent.cruise for agent in self._agents])
        self._ends = np.array([(len(agent.route.points) - 3) * STEP for agent in self._agents])
        longest = max(len(agent.route.points) for agent in self._agents)
        self._points = np.stack(
            [a.route.points[np.arange(longest).clip(max=len(a.route.points) - 1)] for a in self._agents]
        )
        self._passages = [list(agent.route.passages) for agent in self._agents]
        # Per junction and in order of arrival, each agent with those before it whose paths it would cross.
        self._queues: dict[int, dict[int, set[int]]] = defaultdict(dict)
        self._along = [self._things["size"][:, 0] / 2]
        self._speeds = [np.zeros(len(self._agents))]
        self._speeds[0] = self._safe_speeds()

    def at(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Each agent as a `THING` at `time` seconds, and its velocity (N, 2)."""
        tick, share = divmod((time + _WARM_UP) / _TICK, 1)
        while len(self._along) < tick + 2:
            self._advance()
        along, speed = (
            (1 - share) * log[int(tick)] + share * log[int(tick) + 1] for log in (self._along, self._speeds)
        )
        things = self._things.copy()
        things["position"], direction = self._poses(along)
        things["yaw"] = np.arctan2(direction[:, 1], direction[:, 0])
        return things, direction * speed[:, None]

    def _advance(self) -> None:
        speed = self._speeds[-1]
        faster = speed + _TICK * np.clip((self._safe_speeds() - speed) / 0.4, -6, 1.8)
        self._along.append(np.minimum(self._along[-1] + _TICK * (speed + faster) / 2, self._ends))
        self._speeds.append(faster)

    def _on_route(self, along: np.ndarray) -> np.ndarray:
        """(N, K, 2) points at distances (N, K)."""
        index, share = np.divmod(along.clip(0, self._ends[:, None] + STEP) / STEP, 1)
        before, after = (self._points[np.arange(len(along))[:, None], index.astype(int) + k] for k in (0, 1))
        return before + share[..., None] * (after - before)

    def _poses(self, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centres and unit headings, with both axles on the route."""
        axles = self._on_route(along[:, None] + np.maximum(self._things["size"][:, :1] * 0.3, 0.6) * [-1, 1])
        chord = axles[:, 1] - axles[:, 0]
        return axles.mean(axis=1), chord / np.linalg.norm(chord, axis=1, keepdims=True).clip(min=1e-6)

    def _safe_speeds(self) -> np.ndarray:
        """The fastest that each agent may go, given bends, the agents ahead, stop lines and its route's end."""
        along, (length, width, _) = self._along[-1], self._things["size"].T
        front = along + length / 2
        centers, directions = self._poses(along)
        path = self._on_route(front[:, None] + _LOOK_AHEAD)
        bend = np.linalg.norm(np.diff(path, n=2, axis=1), axis=-1)
        bend[(front[:, None] + _LOOK_AHEAD[2:]) > self._ends[:, None]] = 0
        squares = (_CORNERING / (bend + 1e-4) + 2 * _BRAKING * _LOOK_AHEAD[:-2]).min(axis=1)

        apart = centers - centers[:, None]
        near = (np.linalg.norm(apart, axis=-1) < 45) & ((apart * directions[:, None]).sum(axis=-1) > 0)
        # Vehicles and walkers meet only at junctions, and a walker waits only behind one who goes the same way.
        near &= self._walks == self._walks[:, None]
        own, other = np.nonzero(near & (~self._walks | (directions @ directions.T > 0.9)))
        (dx, dy), (cos, sin) = np.moveaxis(path[own] - centers[other, None], -1, 0), directions[other].T[..., None]
        blocked = np.abs(dx * cos + dy * sin) < length[other, None] / 2 + 0.5
        blocked &= np.abs(dy * cos - dx * sin) < (width[other] + width[own])[:, None] / 2
        gap = np.where(blocked, _LOOK_AHEAD, np.inf).min(axis=1)
        lead = (self._speeds[-1][other] * (directions[own] * directions[other]).sum(axis=1)).clip(min=0)
        np.minimum.at(squares, own, 2 * _BRAKING * (gap - 3) + 0.6 * lead**2)

        room = np.minimum(self._ends - front, self._stop_lines(front) - front)
        squares = np.minimum(squares, 2 * _BRAKING * (room - np.where(self._walks, 0, 2)))
        return np.minimum(self._cruise, np.sqrt(squares.clip(min=0)))

    def _stop_lines(self, front: np.ndarray) -> np.ndarray:
        """How far along its route each agent has to wait. Junctions are first come, first served."""
        stops = np.full(len(front), np.inf)
        coming = [(passages[0].start - front[i], i) for i, passages in enumerate(self._passages) if passages]
        for distance, agent in sorted(coming):
            passage = self._passages[agent][0]
            queue = self._queues[passage.junction]
            if agent not in queue and distance < (1 if self._walks[agent] else 35):
                queue[agent] = {other for other in queue if self._must_yield(agent, passage, other)}
            if front[agent] - self._things["size"][agent, 0] > passage.stop:
                del queue[agent], self._passages[agent][0]
            elif queue.keys() & queue.get(agent, ()):
                stops[agent] = passage.start
        return stops

    def _must_yield(self, agent: int, passage: Passage, other: int) -> bool:
        path = self._passages[other][0].path
        same_lane = np.allclose(path.coords[0], passage.path.coords[0], atol=0.1)
        both_walk = self._walks[agent] and self._walks[other]
        return not (same_lane or both_walk) and path.distance(passage.path) < 3.0


def _spawn(rng: np.random.Generator, network: RoadNetwork, density: float) -> list[_Agent]:
    limit = rng.uniform(7, 11.5)
    ego = new_thing(rng, "car")
    ego["size"] = 4.1, 1.8, 1.6
    offset = lane_offset(network, int(rng.integers(network.roads[0].lanes)), 1)
    home = Place(0, rng.uniform(45, network.blocks(0)[0][1] - 45), 1, offset)
    agents = [_Agent(ego, plan(rng, network, home, turning=0.7), limit)]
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
                        agents.append(_Agent(new_thing(rng, name), route, cruise))
                for sign in (-1, 1):
                    # Each direction keeps to a line and a pace of its own, so that nobody walks through anybody.
                    offset, pace = sign * (road.half_width + 2.55 + 0.42 * travel), 1.35 + 0.1 * sign * travel
                    for station in _stations(rng, start + 3, stop - 3, 1.5, 125 / density):
                        route = plan(rng, network, Place(index, station, travel, offset), 0, going_on=0.3)
                        agents.append(_Agent(new_thing(rng, "pedestrian"), route, pace))
    return agents


def _stations(rng: np.random.Generator, start: float, stop: float, least: float, mean: float) -> np.ndarray:
    stations = start - least + np.cumsum(least + rng.exponential(mean, 60))
    return stations[stations < stop]
