"""What a driver has to brake for: a lead car that stops, a car that cuts in, and a pedestrian who steps out."""

from dataclasses import replace

import numpy as np

from magicbev.data.simulator.agents import WARM_UP, Agent, Script
from magicbev.data.simulator.routes import STEP, Place, Route, lane_offset, plan
from magicbev.data.simulator.town import Town, new_thing, pick
from magicbev.errors import unknown
from magicbev.scene.roads import RoadNetwork

HAZARDS = ("braking", "cut_in", "pedestrian")

_LEADS = {"car": 0.75, "truck": 0.15, "motorcycle": 0.1}


def staged(rng: np.random.Generator, hazard: str, agents: list[Agent], town: Town) -> tuple[list[Agent], np.ndarray]:
    """The agents, with the ego car nearer its first junction and the hazard next, and what may stay parked."""
    if hazard not in HAZARDS:
        raise unknown("hazard", hazard, HAZARDS)
    ego = replace(agents[0], route=_ego_route(rng, town.network, agents[0].cruise))
    place = ego.cruise * WARM_UP + rng.uniform(25, 60)
    for passage in ego.route.passages:
        place = passage.stop + rng.uniform(12, 20) if passage.start - 14 < place < passage.stop + 12 else place
    place = min(place, len(ego.route.points) * STEP - 30)
    cue = place - rng.uniform(18, 30)
    if hazard == "braking":
        gap, script = rng.uniform(18, 30), Script(cue, np.inf, ((rng.uniform(3, 5.5), 0),))
        agent = Agent(new_thing(rng, pick(rng, _LEADS)), ego.route.beyond(gap), ego.cruise, script)
    elif hazard == "cut_in":
        route, script = ego.route.beyond(place), Script(cue - 6, 0, ((rng.uniform(3.5, 5), rng.uniform(2.5, 4.5)),))
        along = np.arange(len(route.points)) * STEP
        aside = town.network.side * 3.3 * np.cos(np.pi / 2 * ((along - 3) / 9).clip(0, 1)) ** 2
        route = replace(route, points=route.points + aside[:, None] * _left(route.points))
        agent = Agent(new_thing(rng, "car"), route, ego.cruise, script)
    else:
        at, start, pace = round(place / STEP), rng.uniform(3, 4), rng.uniform(1.3, 1.9)
        across = town.network.side * np.arange(start, -9, -STEP)[:, None] * _left(ego.route.points)[at]
        script = Script(cue - 4, 0, ((start / pace, pace), (rng.uniform(0.5, 2), 0)))
        agent = Agent(new_thing(rng, "pedestrian"), Route(ego.route.points[at] + across, []), pace, script)

    taken = np.array([ego.route.points[0], agent.route.points[0], agent.route.points[12]])
    others = [each for each in agents[1:] if _apart(each.route.points[0], taken) > 14]
    # Thinned at the first junction, or the car would spend most of the drive waiting there.
    junction = ego.route.passages[0].junction
    others = [each for each in others if junction not in _junctions(each.route) or rng.random() < 12 / len(others)]
    return [ego, agent, *others], town.parked[_apart(town.parked["position"], taken[1:]) > 9]


def _ego_route(rng: np.random.Generator, network: RoadNetwork, speed: float) -> Route:
    """One that is near its first junction at time zero."""
    station = max(network.blocks(0)[0][1] - speed * WARM_UP - rng.uniform(12, 90), 5)
    home = Place(0, station, 1, lane_offset(network, int(rng.integers(network.roads[0].lanes)), 1))
    return plan(rng, network, home, turning=0.9)


def _junctions(route: Route) -> list[int]:
    return [passage.junction for passage in route.passages[:1]]


def _left(points: np.ndarray) -> np.ndarray:
    ahead = np.gradient(points, axis=0)
    return ahead[:, ::-1] * [-1, 1] / np.linalg.norm(ahead, axis=1, keepdims=True).clip(min=1e-6)


def _apart(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[..., None, :] - others, axis=-1).min(axis=-1)
