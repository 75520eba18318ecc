"""From a plan to the controls that follow it."""

import numpy as np

from magicbev.scene import frames
from magicbev.scene.perception import STEP
from magicbev.scene.vehicle import WHEELBASE, Car

_FORESIGHT, _LEAST_REACH, _REACH_SECONDS, _HALT = 0.75, 3.0, 0.6, 0.15


class Tracker:
    """Follows a `Prediction.plan` that was made in state `car`, for the point `mount` (2,) of the car."""

    def __init__(self, plan: np.ndarray, car: Car, mount: np.ndarray) -> None:
        moves = np.diff(plan, axis=0, prepend=0)
        # A first step backwards, or a later one that doubles back, is a plan to stand.
        moves[(moves * np.r_[[[1, 0]], np.add(plan[:-1], [1, 0])]).sum(axis=1) <= 0] = 0
        self._along = np.r_[0, np.cumsum(np.linalg.norm(moves, axis=1))]
        self._points = frames.transform(car.pose, mount + np.r_[[[0, 0]], moves.cumsum(axis=0)])
        self._mount, self._start = mount, frames.transform(car.pose, mount)

    def control(self, car: Car, seconds: float) -> np.ndarray:
        """So many seconds after the plan was made."""
        done = float(np.linalg.norm(frames.transform(car.pose, self._mount) - self._start))
        wanted = float(np.interp((seconds + _FORESIGHT) / STEP, np.arange(len(self._along)), self._along)) - done
        if wanted < max(car.speed * _FORESIGHT / 2, _HALT):  # it is to stop sooner than that
            acceleration = -max(car.speed**2 / (2 * max(wanted, 0.01)), 1)
        else:
            acceleration = 2 * (wanted - car.speed * _FORESIGHT) / _FORESIGHT**2

        # Pure pursuit: the turn that takes the mount through a point of the plan.
        reach = done + max(_LEAST_REACH, _REACH_SECONDS * car.speed)
        goal = np.array([np.interp(reach, self._along, values) for values in self._points.T])
        goal = frames.transform(np.linalg.inv(car.pose), goal)
        curvature = 2 * (goal[1] - self._mount[1]) / max(goal @ goal - self._mount @ self._mount, _LEAST_REACH**2)
        return np.array([acceleration, np.arctan(WHEELBASE * curvature)])
