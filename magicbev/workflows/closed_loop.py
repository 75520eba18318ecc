"""One drive: see, plan, move, and so on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from magicbev.data.courses import PATIENCE, RATE, Course
from magicbev.data.simulator.stage import LABEL_RANGE
from magicbev.metrics import driving
from magicbev.scene import Scene, frames, vehicle
from magicbev.scene.perception import GRAVITY, PLAN_STEPS, STEP
from magicbev.scene.steering import Tracker

_TIMES = STEP * np.arange(1, PLAN_STEPS + 1)


@dataclass(frozen=True, eq=False)
class Turn:
    """What a driver is asked to plan from: the layout around the car, the route in that frame, and the time."""

    scene: Scene
    route: np.ndarray
    seconds: float


Driver = Callable[[Turn], np.ndarray]
"""Gives a `Prediction.plan`."""


def recorded_driver(course: Course) -> Driver:
    """Plans what the source's own driver did. It shows what the course allows."""

    def plan(turn: Turn) -> np.ndarray:
        mount = turn.scene.rig.ego_from_bev[:3, 3]
        ego_from_world = np.linalg.inv(frames.level(turn.scene.world_from_ego))
        return frames.transform(ego_from_world, course.recorded(turn.seconds + _TIMES, mount)) - mount[:2]

    return plan


def blind_driver(course: Course) -> Driver:
    """Keeps to the route at its first speed, whatever is in the way."""

    def plan(turn: Turn) -> np.ndarray:
        mount = turn.scene.rig.ego_from_bev[:2, 3]
        metres = mount[0] + course.start.speed * _TIMES
        return np.column_stack([np.interp(metres, np.arange(len(turn.route)), own) for own in turn.route.T]) - mount

    return plan


class Trip:
    """Other agents keep to their recorded tracks. One that runs into the car is taken off the road."""

    def __init__(self, course: Course, driver: Driver) -> None:
        self.course, self.log, self.car = course, driving.Log(course.length), course.start
        self.ended: str | None = None
        self._driver, self._tick, self._rates = driver, 0, np.zeros(2)
        self._gone: set[str] = set()
        self._trace: list[list[float]] = []

    def steps(self) -> Iterator[tuple[Turn, np.ndarray]]:
        """Drive to the end, and give each step's turn and plan on the way."""
        while not self.ended:
            turn = self.turn()
            self._trace.append([turn.seconds, *(float(each) for each in vars(self.car).values())])
            plan = self._driver(turn)
            yield turn, plan
            tracker = Tracker(plan, self.car, turn.scene.rig.ego_from_bev[:2, 3])
            for tick in range(round(STEP * RATE)):
                self.ended = self.ended or self._advance(tracker.control(self.car, tick / RATE))

    def finished(self) -> dict[str, Any]:
        """The route's entry in `drive.json`, after any steps that are left."""
        for _ in self.steps():
            pass
        times = {"ended": self.ended, "seconds": self._tick / RATE, "trace": np.round(self._trace, 3).tolist()}
        return {"name": self.course.name} | self.log.figures() | times

    def turn(self) -> Turn:
        """The world from where the car now is."""
        world, pose = self.course.world(self._tick), self.course.pose(self.car, self.log.progress)
        scene, seconds = world.seen_from(np.linalg.inv(world.world_from_ego) @ pose), self._tick / RATE
        shown = (np.linalg.norm(scene.boxes.centers[:, :2], axis=1) < LABEL_RANGE) & self._present(scene)
        (along, turning), speed = self._rates, self.car.speed
        bus = {"vel": [speed, 0, 0], "accel": [along, speed * turning, GRAVITY], "rotation_rate": [0, 0, turning]}
        can_bus = {name: np.array(values, float) for name, values in bus.items()}
        scene = replace(scene, boxes=scene.boxes[shown], timestamp=round(1e6 * seconds), can_bus=can_bus)
        return Turn(
            scene, frames.transform(np.linalg.inv(self.car.pose), self.course.ahead(self.log.progress)), seconds
        )

    def _advance(self, control: np.ndarray) -> str | None:
        """One tick, and why the drive ends there if it does."""
        before, log = self.car, self.log
        self.car = car = before.driven(control, 1 / RATE)
        self._tick, self._rates = self._tick + 1, RATE * np.array([car.speed - before.speed, car.yaw - before.yaw])
        log.progress, astray = self.course.progress(car, log.progress)

        world = self.course.world(self._tick)
        recorded_from_ego = np.linalg.inv(world.world_from_ego) @ self.course.pose(car, log.progress)
        centre = recorded_from_ego @ frames.planar_pose(vehicle.REAR_AXLE, 0, 0)
        on_road = bool(world.bev_map.rasterize(1, 0.25, centre)[0, 4, 4])
        log.add(np.hypot(car.x - before.x, car.y - before.y), on_road, self._rates[0], car.speed * self._rates[1])

        near = np.linalg.norm(world.boxes.centers - centre[:3, 3], axis=1) < world.boxes.sizes.sum(axis=1) + 3
        boxes = world.boxes[near & self._present(world)].transformed(np.linalg.inv(recorded_from_ego))
        for row, is_to_blame in zip(*driving.contacts(boxes, car.speed), strict=True):
            if is_to_blame:
                log.hit = boxes.names[row]
                return "collision"
            self._gone.add(boxes.notes["track"][row])
            log.struck += 1
        is_late = self._tick >= PATIENCE * self.course.seconds * RATE
        return "astray" if astray > driving.ASTRAY else "arrived" if log.has_arrived else "time" if is_late else None

    def _present(self, scene: Scene) -> np.ndarray:
        return np.array([track not in self._gone for track in scene.boxes.notes["track"]], bool)
