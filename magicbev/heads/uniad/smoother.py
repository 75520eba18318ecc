"""The target smoother: the path that a vehicle could drive from where it was detected, close to the true one."""

import numpy as np
from scipy.optimize import minimize

from magicbev.scene.perception import STEP

_MOST_CURVATURE, _MOST_ACCELERATION, _MOST_SPEED, _MOST_TURNING = 0.2, 4.0, 35.0, 1.75
_PROBE = 1e-20j  # a complex step gives every derivative exactly


def smoothed(true_pose: np.ndarray, detected: np.ndarray, future: np.ndarray, from_origin: bool = False) -> np.ndarray:
    """(n, 2) the offsets to learn. They are the true ones, unless the object moves and was detected well.

    Args:
        true_pose: x, y and heading.
        detected: x, y, heading and speed.
        future: (n, 2) where it will be.
        from_origin: take the first step's heading from the BEV's origin, as the published training did.
    """
    offsets, count = future - true_pose[:2], len(future)
    is_near = np.linalg.norm(detected[:2] - true_pose[:2]) <= 2 and np.cos(detected[2] - true_pose[2]) >= np.cos(
        np.pi / 6
    )
    if count < 2 or np.linalg.norm(offsets[-1]) <= 2 or not is_near:
        return offsets
    points = future @ [1, 1j]
    steps = np.diff(points, prepend=0 if from_origin else true_pose[:2] @ [1, 1j])
    headings = np.angle(steps)
    if not from_origin:  # one that stands still keeps its heading, and none jumps by a turn
        latest = np.maximum.accumulate(np.r_[0, np.arange(1, count + 1) * (np.abs(steps) > 0.1)])
        headings = np.unwrap(np.r_[detected[2], headings][latest])[1:]
    reference = np.vstack([future.T, headings])

    def evaluate(controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = _cost_and_margins(controls + _PROBE * np.eye(2 * count), detected, reference)
        return values[0].real, values.imag.T / _PROBE.imag

    margins = {"type": "ineq", "fun": lambda x: evaluate(x)[0][1:], "jac": lambda x: evaluate(x)[1][1:]}
    bounds = [(-most, most) for most in (_MOST_CURVATURE, _MOST_ACCELERATION) for _ in range(count)]
    best = minimize(
        lambda x: tuple(np.array(each[0]) for each in evaluate(x)),
        np.zeros(2 * count),
        method="SLSQP",
        jac=True,
        bounds=bounds,
        constraints=margins,
        options={"maxiter": 200, "ftol": 1e-11},
    )
    path = _drive(best.x[None], detected)[0][0, :2].T
    strays = np.linalg.norm(np.r_[path - future, [detected[:2] - true_pose[:2]]], axis=1).mean()
    return path - detected[:2] if strays < 1.5 else offsets


def _drive(controls: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runge-Kutta steps of (B, 2n) curvatures and accelerations: poses (B, 3, n), speeds before each, and turns."""
    curvature, acceleration = np.split(controls, 2, axis=1)
    gain = STEP * acceleration
    before = start[3] + gain.cumsum(axis=1) - gain
    middle = before + gain / 2
    turn = STEP * middle * curvature
    heading = start[2] + turn.cumsum(axis=1)
    stages = (1, before, 0), (2, middle, STEP / 2 * before * curvature), (2, middle, turn / 2), (1, before + gain, turn)
    x, y = (np.sum([k * v * f(heading - turn + part) for k, v, part in stages], 0) * STEP / 6 for f in (np.cos, np.sin))
    return np.stack([start[0] + x.cumsum(axis=1), start[1] + y.cumsum(axis=1), heading], axis=1), before, turn


def _cost_and_margins(controls: np.ndarray, start: np.ndarray, reference: np.ndarray) -> np.ndarray:
    (poses, speeds, turns), (curvature, acceleration) = _drive(controls, start), np.split(controls, 2, axis=1)
    errors, sideways, count = (poses - reference) ** 2, speeds**2 * curvature, curvature.shape[1]
    effort = np.hstack([controls, np.diff(curvature) / STEP, np.diff(acceleration) / STEP])
    cost = errors.sum(axis=2) @ [1, 1, 0.1] + count / 4 * errors[..., -1] @ [1, 1, 40]
    cost += 0.08 * (effort**2).sum(axis=1) + 0.06 * (sideways**2).sum(axis=1)
    after, limited = (
        speeds + STEP * acceleration,
        np.hstack([turns / STEP / _MOST_TURNING, sideways / _MOST_ACCELERATION]),
    )
    # The solver's first steps assume a cost of about one.
    return np.column_stack([cost / 1e3, after, _MOST_SPEED - after, 1 - limited, 1 + limited])
