"""What sensors would measure of a layout: a LiDAR sweep, and each box's point count and visibility."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from magicbev.scene import frames
from magicbev.scene.boxes import UNMEASURED, Boxes
from magicbev.scene.raycast import Rays, Solids, cast
from magicbev.scene.rig import Rig
from magicbev.scene.scene import Scene

# nuScenes' LiDAR: 32 rings of 1,084 shots.
_ELEVATIONS = np.radians(np.linspace(-30.67, 10.67, 32))
_AZIMUTHS = np.linspace(0, 2 * np.pi, 1084, endpoint=False)
_RANGE = 100.0
_VISIBILITY_GRID = (112, 200)
_VISIBILITY_LEVELS = (0.4, 0.6, 0.8)


def sweep(rig: Rig, solids: Solids, reflectivity: np.ndarray | None = None) -> np.ndarray:
    """(N, 5) float32 x, y, z, intensity and ring in the LiDAR's frame, of the solids and the ground.

    `reflectivity` is each solid's intensity, from 0 to 255.
    """
    up, around = np.meshgrid(_ELEVATIONS, _AZIMUTHS, indexing="ij")
    beams = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], axis=-1)
    directions = np.moveaxis(beams @ rig.ego_from_lidar[:3, :3].T, -1, 0)[:, None]
    rays = Rays(solids.centers.new_tensor(rig.ego_from_lidar[None, :3, 3]), solids.centers.new_tensor(directions))
    hits = cast(rays, solids)
    # A centimetre into the surface, so that a return counts as inside its box whatever the rounding.
    distance = torch.minimum(hits.distance + 0.01, rays.ground_distance)[0].cpu().numpy()
    solid = hits.solid.where(hits.distance < rays.ground_distance, -1)[0].cpu().numpy()
    intensities = np.append(np.full(len(solids), 40) if reflectivity is None else reflectivity, 10)
    ring, shot = np.nonzero(distance < _RANGE)
    points = beams[ring, shot] * distance[ring, shot, None]
    return np.column_stack([points, intensities[solid[ring, shot]].round(), ring]).astype(np.float32)


def returns(scene: Scene) -> tuple[np.ndarray, bool]:
    """(N, 3) ego-frame LiDAR returns but for the car's own, and whether they are synthetic.

    A scene without a sweep gets one cast from its layout, which holds only the rays that hit a box or the ground.
    """
    recorded = scene.recording.lidar() if scene.recording else None
    points = sweep(scene.rig, Solids.cuboids(scene.boxes)) if recorded is None else recorded
    points = frames.transform(scene.rig.ego_from_lidar, points[:, :3])
    right, ahead, _ = frames.transform(np.linalg.inv(scene.rig.ego_from_bev), points).T
    is_synthetic = recorded is None or scene.recording is None or scene.recording.synthetic_lidar
    return points[(np.abs(right) > 0.8) | (ahead < -1.5) | (ahead > 2.5)], is_synthetic


def visible_shares(boxes: Boxes, cameras: Rig, occluders: Solids | None = None) -> np.ndarray:
    """(N,) how much of each box's outline the cameras see past the other boxes and the occluders."""
    solids = Solids.cuboids(boxes) if occluders is None else Solids.cuboids(boxes, occluders.centers.device) + occluders
    hits = cast(Rays.from_rig(cameras, _VISIBILITY_GRID, solids.centers.device), solids)
    seen = torch.bincount(hits.solid.flatten() + 1, minlength=len(solids) + 1)[1:]
    return (seen / hits.coverage.clamp(min=1))[: len(boxes)].cpu().numpy()


def count_points(boxes: Boxes, points: np.ndarray) -> np.ndarray:
    """(N,) how many ego-frame points (M, 3) lie in each box."""
    return np.array([len(rows) for rows in _inside(boxes, points)], dtype=int)


def within(boxes: Boxes, points: np.ndarray) -> np.ndarray:
    """(M,) whether each point lies in any box."""
    return np.isin(np.arange(len(points)), np.concatenate([[], *_inside(boxes, points)]))


def on_moving(boxes: Boxes, points: np.ndarray) -> np.ndarray:
    """(M,) whether each return is from something that moves."""
    boxes = boxes[boxes.moving]
    # Wider than the labels, which are tight, and lower, so as not to take in the ground.
    return within(replace(boxes, sizes=boxes.sizes * [1, 1, 0.9] + [0.2, 0.2, 0]), points)


def _inside(boxes: Boxes, points: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of the points in each box."""
    order = np.argsort(points[:, 0])
    points, reach = points[order], np.linalg.norm(boxes.sizes, axis=1) / 2
    runs = np.searchsorted(points[:, 0], [boxes.centers[:, 0] - reach, boxes.centers[:, 0] + reach]).T
    for (start, stop), center, rotation, size in zip(runs, boxes.centers, boxes.rotations, boxes.sizes, strict=True):
        yield order[start:stop][(np.abs((points[start:stop] - center) @ rotation) <= size / 2).all(axis=1)]


def observed(scene: Scene) -> Scene:
    """A simulator's scene with its boxes `measured` past its buildings, as a dataset's already are."""
    if scene.recording is None or (scene.boxes.notes["lidar_points"] != UNMEASURED).all():
        return scene
    return replace(scene, boxes=measured(scene, scene.recording.lidar()))


def measured(scene: Scene, lidar: np.ndarray | None) -> Boxes:
    """The scene's boxes, with a point count and a visibility level for those that have none.

    A box that a camera sees gets at least one point, because the nuScenes devkit silently drops a box without any.
    """
    boxes, cameras = scene.boxes, scene.cameras
    new = boxes.notes["lidar_points"] == UNMEASURED
    if not new.any():
        return boxes
    shares = visible_shares(boxes, cameras, scene.recording.occluders() if scene.recording else None)
    lidar = sweep(cameras, Solids.cuboids(boxes)) if lidar is None else lidar
    counts = count_points(boxes, frames.transform(cameras.ego_from_lidar, lidar[:, :3]))
    notes = boxes.notes.copy()
    notes["lidar_points"][new] = np.maximum(counts, shares > 0)[new]
    notes["visibility"][new] = 1 + np.digitize(shares, _VISIBILITY_LEVELS)[new]
    return replace(boxes, notes=notes)
