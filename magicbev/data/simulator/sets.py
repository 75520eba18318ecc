"""Sets of drives. Seeds are dealt so that the held-out towns are in no other set."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from magicbev.data.simulator.drive import IMAGE_SIZE, Drive
from magicbev.data.simulator.hazards import HAZARDS
from magicbev.data.simulator.stage import LABEL_RANGE
from magicbev.errors import InputError
from magicbev.scene import Clip, Rig, Scene, frames
from magicbev.scene.scene import Lazy

HELD_OUT_SEEDS = range(48)
HELD_OUT_FRAMES = 20
ROUTE_SEEDS = (
    *(1015, 1016, 1017, 1018, 1022, 1026, 1027, 1028, 1050, 1054),
    *(1055, 1056, 1057, 1058, 1068, 1069, 1070, 1074, 1075, 1076),
)
"""Chosen without a planner: the hazard comes within 6 s, the route is 40 m or more, and every other one turns."""
ROUTE_SECONDS = 10.0
INTERVAL = 0.5
"""Seconds between frames, as between nuScenes' keyframes."""
MAX_FRAMES = 80  # by then the ego car is at the edge of its town
MAX_CLIPS = 10**5
_TRAINING, _SIMULATE = 10**9, 10**10  # the first seed of each


def held_out(clips: int = len(HELD_OUT_SEEDS)) -> list[Clip]:
    """The first `clips` clips of the frozen set on which every simulator figure is measured."""
    if not 1 <= clips <= len(HELD_OUT_SEEDS):
        raise InputError(
            f"The held-out set has {len(HELD_OUT_SEEDS)} clips: ask for sim:1 to sim:{len(HELD_OUT_SEEDS)}."
        )
    return [_clip(f"held-out-{seed:02}", seed, HELD_OUT_FRAMES) for seed in HELD_OUT_SEEDS[:clips]]


def routes(count: int, rate: float, patience: float) -> list[Clip]:
    """The first of the frozen routes, each with a hazard, recorded for `patience` times their length and far around."""
    if not 1 <= count <= len(ROUTE_SEEDS):
        raise InputError(f"There are {len(ROUTE_SEEDS)} held-out routes: ask for sim:1 to sim:{len(ROUTE_SEEDS)}.")
    ticks, seeds = range(round(ROUTE_SECONDS * patience * rate) + 1), enumerate(ROUTE_SEEDS[:count])
    return [Clip(f"route-{n:02}-{_hazard(seed)}", Lazy(partial(_route_frame, seed, rate), ticks)) for n, seed in seeds]


def _route_frame(seed: int, rate: float, tick: int) -> Scene:
    return _drive(seed, hazard=_hazard(seed)).scene(tick / rate, 2 * LABEL_RANGE)


def _hazard(seed: int) -> str:
    return HAZARDS[seed % len(HAZARDS)]


def simulate(clips: int, frame_count: int, seed: int, eventful: bool = False) -> list[Clip]:
    """New clips. No two values of `seed` share a town, and none has a held-out one.

    Short clips start at various times, or none of them would reach its first junction.

    Args:
        eventful: each meets a hazard, and its driver has lapses. A planner learns from these how to recover.
    """
    if not (1 <= clips <= MAX_CLIPS and 1 <= frame_count <= MAX_FRAMES and seed >= 0):
        raise InputError(f"Ask for 1 to {MAX_CLIPS} clips of 1 to {MAX_FRAMES} frames, with a seed of 0 or more.")
    starts = np.random.default_rng(seed).integers(max(HELD_OUT_FRAMES - frame_count, 0) + 1, size=clips).tolist()
    first = _SIMULATE + seed * MAX_CLIPS
    return [_clip(f"sim-{seed}-{i:05}", first + i, frame_count, start, eventful) for i, start in enumerate(starts)]


def training_clip(index: int, size: tuple[int, int] = IMAGE_SIZE, frame_count: int = 1) -> Clip:
    """A few frames at 2 to 12 Hz in a town of its own, seen by six cameras that are more or less like nuScenes'."""
    return Clip(f"training-{index}", Lazy(partial(_training_frame, index, size), range(frame_count)))


def _training_frame(index: int, size: tuple[int, int], frame: int) -> Scene:
    drive, start, interval = _training_drive(index, size)
    return drive.scene(start + frame * interval)


@lru_cache(maxsize=1)
def _training_drive(index: int, size: tuple[int, int]) -> tuple[Drive, float, float]:
    rng = np.random.default_rng([_TRAINING, index])
    drive = Drive(_TRAINING + index, _varied_rig(rng, size))
    return drive, rng.uniform(0, 7), INTERVAL / rng.choice([1, 2, 3, 6], p=[0.55, 0.15, 0.1, 0.2])


def _clip(name: str, seed: int, frame_count: int, start: int = 0, eventful: bool = False) -> Clip:
    return Clip(name, Lazy(partial(_frame, seed, eventful), range(start, start + frame_count)))


_drive = lru_cache(maxsize=2)(Drive)


def _frame(seed: int, eventful: bool, index: int) -> Scene:
    drive = _drive(seed, hazard=_hazard(seed), lapses=True) if eventful else _drive(seed)
    return drive.scene(index * INTERVAL)


def _varied_rig(rng: np.random.Generator, size: tuple[int, int]) -> Rig:
    rig, spread = Rig.nuscenes().cropped(size), rng.choice([0.1, 1.0], p=[0.55, 0.45])
    views = len(rig)
    # Turned about the camera's own axes: z is roll, y is yaw and x is pitch.
    angles = spread * np.radians(rng.normal(0, [1, 4, 2.5], (views, 3)) + np.r_[0, rng.uniform(-20, 20), 0])
    poses = rig.ego_from_camera @ frames.pose(np.zeros(3), frames.rotation_from_angles(angles))
    poses[:, :3, 3] += spread * (rng.normal(0, 0.08, (views, 3)) + np.r_[0, 0, rng.uniform(-0.35, 0.8)])
    intrinsics = rig.intrinsics.copy()
    intrinsics[:, [0, 1], [0, 1]] *= np.exp(spread * rng.uniform(-0.45, 0.2, (views, 1)))
    intrinsics[:, :2, 2] += rng.normal(0, 0.015 * size[0], (views, 2))
    return replace(rig, intrinsics=intrinsics, ego_from_camera=poses)
