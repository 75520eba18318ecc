"""The ego car: its size, and a kinematic bicycle model about its rear axle. A control is m/s² and radians of steer."""

from dataclasses import dataclass

import numpy as np

from magicbev.scene import frames

LENGTH, WIDTH, WHEELBASE = 4.1, 1.8, 2.6
REAR_AXLE = 1.35
"""Metres behind its centre."""
LEAST_CONTROL, MOST_CONTROL = np.array([-8.0, -0.7]), np.array([4.0, 0.7])
OUTLINE = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * [LENGTH / 2, WIDTH / 2] + [REAR_AXLE, 0]

_CRAWL = 1.0  # metres a second, under which a turn says little of the steering


@dataclass(frozen=True)
class Car:
    """Its state on the ground plane. It does not reverse."""

    x: float
    y: float
    yaw: float
    speed: float

    @property
    def pose(self) -> np.ndarray:
        """(4, 4)."""
        return frames.planar_pose(self.x, self.y, self.yaw)

    def driven(self, control: np.ndarray, seconds: float) -> "Car":
        """After holding a control, which is clipped to what the car can do, for a moment."""
        acceleration, steer = np.clip(control, LEAST_CONTROL, MOST_CONTROL)
        speed = max(self.speed + acceleration * seconds, 0)
        metres = (
            (speed + self.speed) / 2 * seconds if speed or not acceleration else self.speed**2 / (-2 * acceleration)
        )
        turn = metres * np.tan(steer) / WHEELBASE
        chord = metres * np.sinc(turn / (2 * np.pi)) * np.exp(1j * (self.yaw + turn / 2))
        return Car(self.x + chord.real, self.y + chord.imag, self.yaw + turn, speed)


def control_of(speed: np.ndarray, acceleration: np.ndarray, turning: np.ndarray) -> np.ndarray:
    """(..., 2) the control that gives this acceleration and these radians a second."""
    steer = np.arctan(WHEELBASE * turning / np.maximum(speed, _CRAWL))
    return np.clip(np.stack([acceleration, steer], axis=-1), LEAST_CONTROL, MOST_CONTROL)
