"""Clips from motion: frames between a dataset's labelled ones, and frames of a scene file whose things move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.interpolate import CubicHermiteSpline, PchipInterpolator
from scipy.spatial.transform import Rotation

from magicbev.errors import InputError
from magicbev.scene import frames
from magicbev.scene.boxes import Boxes
from magicbev.scene.scene import Clip, Lazy, Scene
from magicbev.scene.schema import MotionSpec, SceneSpec
from magicbev.storage import digest

MAX_FRAME_RATE = 120.0
_STANDING = 0.05  # metres a second, under which a thing keeps its heading


def check_frame_rate(frame_rate: float) -> None:
    """Refuse a rate that cannot be meant."""
    if not 0.1 <= frame_rate <= MAX_FRAME_RATE:
        raise InputError(f"The frame rate must be from 0.1 to {MAX_FRAME_RATE:g} a second, got {frame_rate:g}.")


def interpolated(clip: Clip, frame_rate: float) -> Clip:
    """The clip at another rate. At a multiple of its own, each of its frames is kept as it is."""
    check_frame_rate(frame_rate)
    if len(clip) < 2:
        return clip
    if not clip.interval > 0:
        raise InputError(f"The frames of {clip.name} need timestamps that rise, in microseconds.")
    steps = frame_rate * clip.interval
    steps = round(steps) if abs(steps - round(steps)) < 0.04 * steps else steps  # recorded frames are never quite even
    count = int((len(clip) - 1) * steps + 1e-6) + 1
    return replace(clip, frames=Lazy(partial(_between, clip.frames, steps), range(count)))


def _between(scenes: Sequence[Scene], steps: float, number: int) -> Scene:
    index, share = divmod(round(number / steps, 6), 1)
    first = scenes[int(index)]
    if not share:
        return first
    second = scenes[int(index) + 1]
    nearer, seconds = (first, second)[share > 0.5], (second.timestamp - first.timestamp) / 1e6
    world_from_ego = _mixed_poses(first.world_from_ego, second.world_from_ego, share)

    def mixed(own: Boxes, next_ones: Boxes) -> Boxes:
        ends = own.transformed(first.world_from_ego), next_ones.transformed(second.world_from_ego)
        return _mixed_boxes(*ends, share, seconds).transformed(np.linalg.inv(world_from_ego))

    return replace(
        nearer.seen_from(np.linalg.inv(nearer.world_from_ego) @ world_from_ego),
        boxes=mixed(first.boxes, second.boxes),
        ignored=mixed(first.ignored, second.ignored),
        timestamp=round(first.timestamp + 1e6 * share * seconds),
        token=first.token and digest(first.token, share),
    )


def _mixed_poses(first: np.ndarray, second: np.ndarray, share: float) -> np.ndarray:
    """Along a straight line, turning the short way round."""
    turn = Rotation.from_matrix((first[..., :3, :3].swapaxes(-1, -2) @ second[..., :3, :3]).reshape(-1, 3, 3))
    part = Rotation.from_rotvec(share * turn.as_rotvec()).as_matrix().reshape(first[..., :3, :3].shape)
    return frames.pose((1 - share) * first[..., :3, 3] + share * second[..., :3, 3], first[..., :3, :3] @ part)


def _mixed_boxes(first: Boxes, second: Boxes, share: float, seconds: float) -> Boxes:
    """The boxes of the nearer frame. One whose track the other frame lacks goes on at its own velocity."""
    near, far, seconds, share = (
        (first, second, seconds, share) if share <= 0.5 else (second, first, -seconds, 1 - share)
    )
    numbers = {track: number for number, track in enumerate(far.notes["track"]) if track}
    partners = np.array([numbers.get(track, -1) for track in near.notes["track"]], int)
    tracked, ends = partners >= 0, far[partners[partners >= 0]]
    start, sizes, velocities = frames.pose(near.centers, near.rotations), near.sizes.copy(), near.velocities.copy()
    stop = start.copy()
    stop[:, :2, 3] += np.nan_to_num(velocities) * seconds
    stop[tracked] = frames.pose(ends.centers, ends.rotations)
    sizes[tracked] += share * (ends.sizes - sizes[tracked])
    velocities[tracked] = (stop - start)[tracked, :2, 3] / seconds
    poses = _mixed_poses(start, stop, share)
    angles = frames.angles_from_rotation(poses[:, :3, :3])
    hidden = near.hidden.copy()
    hidden[tracked] &= ends.hidden
    notes = near.unmeasured(keep=hidden).notes
    return Boxes(poses[:, :3, 3], sizes, angles[:, 0], near.labels, angles[:, 1:], velocities, notes)


@dataclass(frozen=True, eq=False)
class _Path:
    """Where one thing of a scene file is, in the ego frame of time zero."""

    start: np.ndarray
    yaw: float
    velocity: np.ndarray
    curve: CubicHermiteSpline | None = None

    @classmethod
    def of(cls, spec: MotionSpec, start: np.ndarray, yaw: float) -> "_Path":
        if not spec.waypoints:
            return cls(start, yaw, np.nan_to_num(spec.velocity_at(yaw)))
        times, points = np.split(np.array([(0, *start), *spec.waypoints]), [1], axis=1)
        # Slopes that never overshoot a waypoint, except that a thing sets off the way it faces.
        slopes = PchipInterpolator(times[:, 0], points).derivative()(times[:, 0])
        facing = np.array([np.cos(yaw), np.sin(yaw)])
        slopes[0] = facing * max(slopes[0] @ facing, 0)
        return cls(start, yaw, np.zeros(2), CubicHermiteSpline(times[:, 0], points, slopes))

    def at(self, time: float) -> tuple[np.ndarray, float, np.ndarray]:
        """Position, yaw and velocity. After its last waypoint a thing stands still."""
        if self.curve is None:
            return self.start + time * self.velocity, self.yaw, self.velocity
        until = min(time, self.curve.x[-1])
        velocities = self.curve(np.linspace(0, until, 200), 1)
        moving = velocities[np.linalg.norm(velocities, axis=1) > _STANDING]
        yaw = np.arctan2(moving[-1, 1], moving[-1, 0]) if len(moving) else self.yaw
        return self.curve(until), yaw, velocities[-1] * (time == until)


def animated(scene: Scene, spec: SceneSpec, name: str, frame_rate: float) -> Clip:
    """A scene file's first moment, set in motion."""
    check_frame_rate(frame_rate)
    notes = scene.boxes.notes.copy()
    notes["track"] = [digest("track", name, index) for index in range(len(notes))]
    scene = replace(scene, boxes=replace(scene.boxes, notes=notes))
    starts = zip(spec.boxes, scene.boxes.centers[:, :2], scene.boxes.yaws, strict=True)
    paths = [_Path.of(*start) for start in starts]
    moment = partial(_moment, scene, _Path.of(spec.ego, np.zeros(2), 0), paths, frame_rate)
    return Clip(name, Lazy(moment, range(int(spec.seconds * frame_rate + 1e-6) + 1)))


def _moment(scene: Scene, ego: _Path, paths: list[_Path], frame_rate: float, number: int) -> Scene:
    time = number / frame_rate
    if paths:
        places, yaws, velocities = map(np.array, zip(*(path.at(time) for path in paths), strict=True))
        centers = np.column_stack([places, scene.boxes.centers[:, 2]])
        scene = replace(scene, boxes=replace(scene.boxes, centers=centers, yaws=yaws, velocities=velocities))
    (x, y), yaw, _ = ego.at(time)
    return replace(scene.seen_from(frames.planar_pose(x, y, yaw)), timestamp=round(1e6 * time))
