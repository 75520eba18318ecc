"""Courses to drive in closed loop: a recorded world, and the route that its own driver took."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import shapely

from magicbev.data import simulator
from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene, frames, outcomes
from magicbev.scene.vehicle import Car

RATE, PATIENCE, LEAST_METRES = 10, 1.5, 5.0
"""Ticks a second; the time limit, over the recorded driver's time; and the shortest route."""

_WINDOW = 10.0  # metres of the route among which the car is looked for, so that a loop is no short cut


@dataclass(frozen=True, eq=False)
class Course:
    """A clip, and how many of its seconds make the route. What follows them only shows where the road leads."""

    clip: Clip
    seconds: float

    @property
    def name(self) -> str:
        """The clip's."""
        return self.clip.name

    @cached_property
    def length(self) -> float:
        """Of the route, in metres."""
        return float(np.interp(self.seconds, self._times, self._along))

    @property
    def start(self) -> Car:
        """Where the recorded car was at first, and how fast."""
        pose = self._poses[0]
        return Car(pose[0, 3], pose[1, 3], float(frames.heading(pose)), self._along[1] / self._times[1])

    def world(self, tick: int) -> Scene:
        """The recorded scene. Past the clip's end, each box goes on at its last velocity."""
        last = len(self._ticks) - 1
        scene = self._scene(min(tick, last))
        if tick <= last:
            return scene
        moves = np.c_[np.nan_to_num(scene.boxes.velocities), np.zeros(len(scene.boxes))] * (tick - last) / RATE
        return replace(scene, boxes=replace(scene.boxes, centers=scene.boxes.centers + moves))

    def progress(self, car: Car, before: float) -> tuple[float, float]:
        """How far along the route a car is that was `before` metres along it, and how far from it."""
        line, place = shapely.LineString(self.ahead(before)[: int(_WINDOW) + 1]), shapely.Point(car.x, car.y)
        return before + line.project(place), line.distance(place)

    def ahead(self, along: float) -> np.ndarray:
        """An observation's `route` from so many metres along, in the world."""
        return outcomes.route_through(self._poses, along)

    def pose(self, car: Car, along: float) -> np.ndarray:
        """The car's, at the height and the tilt that the recorded one had there."""
        recorded = self._poses[np.abs(self._along - along).argmin()]
        return car.pose @ np.linalg.inv(frames.level(recorded)) @ recorded

    def recorded(self, seconds: np.ndarray, mount: np.ndarray) -> np.ndarray:
        """(N, 2) where the point `mount` (3,) of the recorded car was in the world at those times."""
        points = self._poses[:, :2] @ np.r_[mount, 1]
        speed = (points[-1] - points[-2]) / (self._times[-1] - self._times[-2])
        within = np.column_stack([np.interp(seconds, self._times, values) for values in points.T])
        return within + (seconds - self._times[-1]).clip(min=0)[:, None] * speed

    @cached_property
    def _ticks(self) -> Sequence[Scene]:
        return self.clip.at_rate(RATE).frames

    @cached_property
    def _scene(self) -> "partial[Scene]":
        return partial(lru_cache(256)(self._ticks.__getitem__))

    @cached_property
    def _log(self) -> tuple[np.ndarray, np.ndarray]:
        poses, times = zip(*((scene.world_from_ego, scene.timestamp) for scene in self.clip.frames), strict=True)
        return np.array(poses), (np.array(times) - times[0]) / 1e6

    @property
    def _poses(self) -> np.ndarray:
        return self._log[0]

    @property
    def _times(self) -> np.ndarray:
        return self._log[1]

    @cached_property
    def _along(self) -> np.ndarray:
        return np.r_[0, np.cumsum(np.linalg.norm(np.diff(self._poses[:, :2, 3], axis=0), axis=1))]


def open_courses(name: str | Path, split: str | None = None, limit: int | None = None) -> tuple[Source, list[Course]]:
    """A scene file's course, one for each clip of a dataset in which the car moves, or `sim:N` held-out routes."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be at least 1 route, got {limit}.")
    source = open_source(name, split)
    if source.imagery == "simulator" and source.dataset is None:
        clips = simulator.routes(int(re.sub(r"\D", "", source.name)), RATE, PATIENCE)[:limit]
        return replace(source, clips=clips), [Course(clip, simulator.ROUTE_SECONDS) for clip in clips]
    clips = [Clip.from_file(source.name, RATE)] if source.imagery is None else source.clips
    courses: list[Course] = []
    for clip in clips:
        course = Course(clip, (clip[-1].timestamp - clip[0].timestamp) / 1e6)
        if len(courses) != limit and len(clip) > 1 and course.length >= LEAST_METRES:
            courses.append(course)
    if not courses:
        raise InputError(
            f"The ego car of {source.name} never moves {LEAST_METRES:g} m, so there is no route. In a scene file, give "
            "it a velocity or waypoints, such as `ego: {velocity: 8}` and `duration: 8`."
        )
    return replace(source, clips=[course.clip for course in courses]), courses
