"""Everything that moves. Agents follow routes, brake for what is ahead and take turns at junctions."""

from collections import defaultdict

import numpy as np

from magicbev.data.simulator.agents import WARM_UP, Agent
from magicbev.data.simulator.lapses import Lapses
from magicbev.data.simulator.models import THING
from magicbev.data.simulator.routes import STEP, Passage
from magicbev.scene.classes import CLASS_IDS

_TICK = 0.25
_BRAKING, _CORNERING = 2.0, 2.2  # comfortable, in m/s^2
_LOOK_AHEAD = np.arange(0.0, 36.0, 1.0)


class Traffic:
    """The agents of one drive, the ego car first. The same time always gives the same state."""

    def __init__(self, agents: list[Agent], lapses: Lapses | None = None) -> None:
        self._agents, self._lapses = agents, lapses
        self.cues: dict[int, float] = {}
        """When each hazard began, of those that have."""
        self._things: np.ndarray = np.array([agent.thing for agent in self._agents], dtype=THING)
        self._walks = self._things["kind"] == CLASS_IDS["pedestrian"]
        self._cruise = np.array([agent.cruise for agent in self._agents])
        self._scripts = {index: agent.script for index, agent in enumerate(agents) if agent.script}
        self._strays = [np.zeros(2)]  # the ego car's metres to the left of its route, and radians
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
        tick, share = divmod((time + WARM_UP) / _TICK, 1)
        while len(self._along) < tick + 2:
            self._advance()
        logs = self._along, self._speeds, self._strays
        along, speed, (aside, askew) = ((1 - share) * log[int(tick)] + share * log[int(tick) + 1] for log in logs)
        things = self._things.copy()
        things["position"], direction = self._poses(along)
        things["yaw"] = np.arctan2(direction[:, 1], direction[:, 0])
        things["position"][0] += aside * direction[0, ::-1] * [-1, 1]
        things["yaw"][0] += askew
        return things, direction * speed[:, None]

    def _advance(self) -> None:
        speed, safe, stray = self._speeds[-1], self._safe_speeds(), self._strays[-1]
        faster = speed + _TICK * np.clip((safe - speed) / 0.4, -6, 1.8)
        if self._lapses:
            faster[0] = self._lapses.speed(self._now, _TICK, speed[0], safe[0], faster[0])
            stray = self._lapses.strayed(self._now, _TICK * (speed[0] + faster[0]) / 2, stray)
        self._strays.append(stray)
        self._along.append(np.minimum(self._along[-1] + _TICK * (speed + faster) / 2, self._ends))
        self._speeds.append(faster)

    @property
    def _now(self) -> float:
        return (len(self._along) - 1) * _TICK - WARM_UP

    def _top_speeds(self) -> np.ndarray:
        speeds = self._cruise.copy()
        for agent, script in self._scripts.items():
            if self._along[-1][0] >= script.cue:
                self.cues.setdefault(agent, self._now)
            speeds[agent] = min(
                speeds[agent], script.speed(self._now - self.cues[agent] if agent in self.cues else None)
            )
        return speeds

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
        meets = (self._walks == self._walks[:, None]) & (~self._walks | (directions @ directions.T > 0.9))
        meets[:, list(self._scripts)] |= ~self._walks[:, None]  # but for one who steps out
        own, other = np.nonzero(near & meets)
        (dx, dy), (cos, sin) = np.moveaxis(path[own] - centers[other, None], -1, 0), directions[other].T[..., None]
        blocked = np.abs(dx * cos + dy * sin) < length[other, None] / 2 + 0.5
        blocked &= np.abs(dy * cos - dx * sin) < (width[other] + width[own])[:, None] / 2
        for agent in (agent for agent in self.cues if self._walks[agent]):  # drivers see where it is heading
            blocked |= (other == agent)[:, None] & (np.hypot(dx - cos, dy - sin) < 2.6) & ~self._walks[own, None]
        gap = np.where(blocked, _LOOK_AHEAD, np.inf).min(axis=1)
        lead = (self._speeds[-1][other] * (directions[own] * directions[other]).sum(axis=1)).clip(min=0)
        np.minimum.at(squares, own, 2 * _BRAKING * (gap - 3) + 0.6 * lead**2)

        room = np.minimum(self._ends - front, self._stop_lines(front) - front)
        squares = np.minimum(squares, 2 * _BRAKING * (room - np.where(self._walks, 0, 2)))
        return np.minimum(self._top_speeds(), np.sqrt(squares.clip(min=0)))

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
