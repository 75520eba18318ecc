"""What a clip says of a scene that the scene alone does not: where things go, how the ego car moves, what it is told.

`others` are scenes of the same clip, half a second apart.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import cv2
import numpy as np

from magicbev.scene import frames, vehicle
from magicbev.scene.classes import VEHICLES
from magicbev.scene.perception import CELLS, GRAVITY, OCCUPANCY_CELL, PLAN_STEPS, ROUTE_METRES, STEP
from magicbev.scene.scene import Scene

_TURN = 2.0  # metres to the side, at the plan's end
_COMMAND_METRES = 15


def paths(scene: Scene, others: Sequence[Scene], steps: int) -> np.ndarray:
    """(N, steps, 2) how far each box is from its present place at those moments; NaN where its track is not there."""
    result = np.full((len(scene.boxes), steps, 3), np.nan)
    rows = {track: row for row, track in enumerate(scene.boxes.notes["track"]) if track}
    for step, other in enumerate(others[:steps]):
        centers = frames.transform(np.linalg.inv(scene.world_from_ego) @ other.world_from_ego, other.boxes.centers)
        for track, center in zip(other.boxes.notes["track"], centers, strict=True):
            if track in rows:
                result[rows[track], step] = center
    return (result - scene.boxes.centers[:, None])[..., :2]


def ego_path(scene: Scene, others: Sequence[Scene], steps: int = PLAN_STEPS) -> np.ndarray:
    """(steps, 2) the same for the ego car, measured at the origin of `Rig.ego_from_bev`."""
    result, mount = np.full((steps, 2), np.nan), scene.rig.ego_from_bev[:3, 3]
    for step, other in enumerate(others[:steps]):
        result[step] = (frames.transform(np.linalg.inv(scene.world_from_ego) @ other.world_from_ego, mount) - mount)[:2]
    return result


def command(scene: Scene, future: Sequence[Scene]) -> str:
    """The route's instruction, as UniAD derives it from where the car really went."""
    return _instruction(ego_path(scene, future)[min(len(future), PLAN_STEPS) - 1, 1])


def exemplary(future: Sequence[Scene]) -> list[Scene]:
    """The next scenes up to the driver's first lapse."""
    return list(takewhile(lambda scene: not scene.in_lapse, future))


def route(scene: Scene, future: Sequence[Scene]) -> np.ndarray:
    """An observation's `route`, from where the car really went."""
    return route_through(np.linalg.inv(scene.world_from_ego) @ [each.world_from_ego for each in (scene, *future)])


def route_through(poses: np.ndarray, start: float = 0.0, metres: int = ROUTE_METRES) -> np.ndarray:
    """Points (metres + 1, 2) a metre apart, from `start` metres along these poses. Past the last it goes straight."""
    points = np.r_[poses[:, :2, 3], [poses[-1, :2, 3] + (start + metres) * poses[-1, :2, 0]]]
    along = np.r_[0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))]
    return np.column_stack([np.interp(start + np.arange(metres + 1), along, values) for values in points.T])


def route_command(points: np.ndarray) -> str:
    """The instruction that goes with an observation's `route`."""
    return _instruction(points[_COMMAND_METRES, 1])


def controls(scene: Scene, history: Sequence[Scene], future: Sequence[Scene]) -> np.ndarray:
    """(6, 2) the control in each step: from the CAN bus, or else from the path through the bicycle model. NaN after."""
    scenes, result = [*history[:1], scene, *future[:PLAN_STEPS]], np.full((PLAN_STEPS, 2), np.nan)
    if not future:
        return result
    poses = np.array([each.world_from_ego for each in scenes])
    speeds = np.linalg.norm(np.diff(poses[:, :2, 3], axis=0), axis=1) / STEP
    turning = np.diff(np.unwrap(frames.heading(poses))) / STEP
    # The step before tells how the speed changed. A clip's first step has only the one after.
    changes = np.diff(speeds, prepend=2 * speeds[0] - speeds[:2][-1]) / STEP
    known = vehicle.control_of(speeds, changes, turning)[len(history[:1]) :]
    for step, own in enumerate([scene, *future][: len(known)]):
        if bus := own.can_bus:
            known[step] = vehicle.control_of(bus["vel"][0], bus["accel"][0], bus["rotation_rate"][2])
    result[: len(known)] = known
    return result


def _instruction(aside: float) -> str:
    return "left" if aside >= _TURN else "right" if aside <= -_TURN else "straight"


def with_can_bus(scene: Scene, history: Sequence[Scene], future: Sequence[Scene]) -> Scene:
    """The scene with its own CAN bus message, or else a synthetic one from the poses.

    That uses the two frames before it, the latest first, so as to give nothing away. Only a clip's first uses the next.
    """
    if scene.can_bus is not None or not (others := history[:2] or future[:1]):
        return scene
    times = np.array([other.timestamp - scene.timestamp for other in others]) / 1e6
    poses = np.linalg.inv(scene.world_from_ego) @ np.stack([other.world_from_ego for other in others])
    terms = np.column_stack([times, times**2 / 2])[:, : len(times)]
    rates = np.zeros((2, 3))
    rates[: len(times)] = np.linalg.solve(terms, np.column_stack([poses[:, :2, 3], frames.heading(poses)]))
    (forward, _, turning), (*acceleration, _) = rates
    message = {"vel": [forward, 0, 0], "accel": [*acceleration, GRAVITY], "rotation_rate": [0, 0, turning]}
    return replace(scene, can_bus={name: np.array(values) for name, values in message.items()})


def occupancy(scene: Scene, moments: Sequence[Scene]) -> tuple[np.ndarray, list[str]]:
    """(T, 200, 200) the vehicles of those moments on this scene's grid, numbered from 1, and each number's track."""
    numbers: dict[str, int] = {}
    grids = np.zeros((len(moments), CELLS, CELLS), np.int32)
    bev_from_world = np.linalg.inv(scene.world_from_ego @ scene.rig.ego_from_bev)
    for grid, moment in zip(grids, moments, strict=True):
        boxes = moment.boxes[np.isin(moment.boxes.labels, VEHICLES)].transformed(bev_from_world @ moment.world_from_ego)
        outlines = (boxes.footprints / OCCUPANCY_CELL + CELLS / 2).round().astype(np.int32, order="C")
        for row, (track, outline) in enumerate(zip(boxes.notes["track"], outlines, strict=True)):
            cv2.fillPoly(grid, [outline], numbers.setdefault(track or str(row), len(numbers) + 1))
    return grids, list(numbers)
