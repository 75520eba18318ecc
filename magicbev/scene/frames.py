"""Rigid transforms, as 4x4 matrices named by direction: `a_from_b @ point_in_b` is that point in frame a."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.spatial.transform import Rotation

from magicbev.errors import InputError


def checked(values: ArrayLike, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """A read-only copy of `values`, which must be finite and of `shape` (-1 for any length)."""
    wanted = f"({', '.join('N' if size < 0 else str(size) for size in shape)})"
    try:
        array = np.array(to_numpy(values), dtype=dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers of shape {wanted}: {error}") from None
    if array.size == 0 and shape[0] <= 0:
        array = array.reshape(0, *shape[1:])
    if array.ndim != len(shape) or any(size not in (-1, got) for size, got in zip(shape, array.shape, strict=True)):
        raise InputError(f"{name} must have shape {wanted}, got {array.shape}.")
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{name} holds NaN or infinity at {where}. Give a finite number there.")
    array.setflags(write=False)
    return array


def to_numpy(values: Any) -> Any:
    """Bring a tensor to the host; anything else NumPy already understands."""
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def checked_poses(values: ArrayLike, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """As `checked`, for rigid transforms."""
    poses = checked(values, name, (*shape, 4, 4))
    rotation = poses[..., :3, :3]
    orthonormal = np.allclose(rotation @ rotation.swapaxes(-1, -2), np.eye(3), atol=1e-2)
    if not (orthonormal and (np.linalg.det(rotation) > 0).all() and np.allclose(poses[..., 3, :], [0, 0, 0, 1])):
        raise InputError(f"{name} must be a rotation beside a translation, over the row 0, 0, 0, 1. Is it transposed?")
    return poses


def pose(translation: ArrayLike, rotation: np.ndarray) -> np.ndarray:
    """(..., 4, 4) from translations (..., 3) and rotation matrices (..., 3, 3)."""
    matrix = np.zeros((*rotation.shape[:-2], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = rotation, translation, 1
    return matrix


def planar_pose(x: float, y: float, yaw: float) -> np.ndarray:
    """A pose on the ground plane."""
    return pose([x, y, 0], rotation_from_angles(np.array([yaw, 0, 0])))


def heading(poses: np.ndarray) -> np.ndarray:
    """Where the x axis of each pose points, seen from above."""
    return np.arctan2(poses[..., 1, 0], poses[..., 0, 0])


def level(pose: np.ndarray) -> np.ndarray:
    """A pose without its height, pitch and roll."""
    return planar_pose(pose[0, 3], pose[1, 3], float(heading(pose)))


def transform(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (..., 3) in frame b, or (..., 2) on its ground plane, taken to frame a."""
    dims = points.shape[-1]
    return points @ a_from_b[:dims, :dims].T + a_from_b[:dims, 3]


def turn_level(a_from_b: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Level vectors (..., 2) taken to frame a by the nearest turn about z, which the inverse pose undoes exactly."""
    cos, sin = a_from_b[0, 0] + a_from_b[1, 1], a_from_b[1, 0] - a_from_b[0, 1]
    return vectors @ np.array([[cos, sin], [-sin, cos]]) / np.hypot(cos, sin)


def rotation_from_angles(angles: np.ndarray) -> np.ndarray:
    """(..., 3, 3) from (..., 3) radians of yaw, pitch (nose down) and roll."""
    return Rotation.from_euler("ZYX", np.array(angles).reshape(-1, 3)).as_matrix().reshape(*angles.shape, 3)


def angles_from_rotation(rotation: np.ndarray) -> np.ndarray:
    """The inverse of `rotation_from_angles`."""
    return Rotation.from_matrix(np.array(rotation).reshape(-1, 3, 3)).as_euler("ZYX").reshape(rotation.shape[:-1])


def rotation_from_quaternion(wxyz: ArrayLike) -> np.ndarray:
    """(..., 3, 3) from (..., 4) in nuScenes' order, scalar first."""
    values = np.array(wxyz, dtype=float)
    return Rotation.from_quat(values.reshape(-1, 4), scalar_first=True).as_matrix().reshape(*values.shape[:-1], 3, 3)


def quaternion_from_rotation(rotation: np.ndarray) -> np.ndarray:
    """The inverse of `rotation_from_quaternion`."""
    flat = Rotation.from_matrix(np.array(rotation).reshape(-1, 3, 3))
    return flat.as_quat(canonical=True, scalar_first=True).reshape(*rotation.shape[:-2], 4)
