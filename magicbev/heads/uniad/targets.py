"""An example's labels in the BEV's frame, and the anchors that come from many."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.cluster.vq import kmeans2

from magicbev.heads.bevformer.shots import Shot
from magicbev.heads.contract import Example
from magicbev.heads.layers.detection import encoded
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.motion import GROUPS, MODES
from magicbev.heads.uniad.tracker import NEAR_STEPS
from magicbev.scene import Boxes, Observation, Scene, frames, map_lines, outcomes
from magicbev.scene.perception import LINES, MAP_REACH, OCCUPANCY_STEPS, PATH_STEPS, PLAN_STEPS

EGO_SIZE = (4.08, 1.73, 1.56)


@dataclass(frozen=True, eq=False)
class Objects:
    """One frame's N labels, and then the ego car. What is unknown is NaN."""

    boxes: Boxes
    codes: np.ndarray
    paths: np.ndarray
    """(N + 1, 4 + 12, 2) the last four steps, the latest first, and then the next twelve."""

    @classmethod
    def of(cls, scene: Scene, history: Sequence[Scene], future: Sequence[Scene], velocity: np.ndarray) -> "Objects":
        """Those on the grid that a sensor saw. `velocity` is the ego car's."""
        bev_from_ego, both = np.linalg.inv(scene.rig.ego_from_bev), ((history, NEAR_STEPS), (future, PATH_STEPS))
        boxes = scene.boxes.transformed(bev_from_ego)
        kept = boxes.has_points & (np.abs(boxes.centers[:, :2]) < MAP_REACH).all(axis=1)
        ego = Boxes([[0, 0, 0]], [EGO_SIZE], [np.pi / 2], ["car"], velocities=[velocity])
        boxes = boxes[kept] + ego
        paths = [np.r_[outcomes.paths(scene, *each)[kept], [outcomes.ego_path(scene, *each)]] for each in both]
        paths[1][-1, len(outcomes.exemplary(future)) :] = np.nan
        codes = encoded(replace(boxes, centers=boxes.centers - boxes.sizes * [0, 0, 0.5]))
        return cls(boxes, codes, frames.turn_level(bev_from_ego, np.hstack(paths)))


@dataclass(frozen=True, eq=False)
class MapLabels:
    """How much of each of the model's cells the drivable area (N,) and each of L lines (L, N) cover."""

    road: np.ndarray
    lines: np.ndarray
    kinds: np.ndarray
    boxes: np.ndarray
    """(L, 4) centre and extent, from 0 to 1."""

    @classmethod
    def of(cls, scene: Scene, config: UniADConfig) -> "MapLabels":
        """The published weights have their lines around the rear axle, and all else around the LiDAR."""
        pose = scene.rig.ego_from_bev
        masks, kinds = map_lines.line_masks(scene, frames.pose((0, 0, 0), pose[:3, :3]) if config.accidents else pose)
        corners = np.array([cv2.boundingRect(mask.view(np.uint8)) for mask in masks]).reshape(-1, 4) / masks.shape[-1]
        corners[:, :2] += corners[:, 2:] / 2
        shares = _shares(np.r_[[map_lines.drivable(scene)], masks], config.cells).reshape(len(masks) + 1, -1)
        return cls(shares[0], shares[1:], kinds, corners)

    @property
    def dense(self) -> np.ndarray:
        """(N, 4) the drivable area and each kind of line."""
        kinds = (self.lines[self.kinds == kind].max(axis=0, initial=0) for kind in range(len(LINES)))
        return np.column_stack([self.road, *kinds])


@dataclass(frozen=True, eq=False)
class Sample:
    """An example, read. Its frames are from the oldest, and all but tracking is taught on the last."""

    shots: list[Shot]
    objects: list[Objects]
    map: MapLabels
    command: str
    occupancy: np.ndarray
    """(steps, 200, 200) for as many steps as the clip has left."""
    occupants: list[str]
    obstacles: list[np.ndarray]
    """For each step of the plan that the clip has, each box's lowest and highest corner (N, 2, 2)."""

    @classmethod
    def of(cls, example: Example, config: UniADConfig) -> "Sample":
        """Read and label it."""
        scene, future, past = example.scene, example.future, example.history
        shots, objects = [], []
        for age in range(min(config.history, len(past)), -1, -1):
            own, *before = [scene, *past][age:]
            after = [*reversed([scene, *past][:age]), *future]
            observation = Observation.of(outcomes.with_can_bus(own, before, after))
            shots.append(Shot.of(observation, config, example.rng if config.augment else None))
            objects.append(Objects.of(own, before, after, shots[-1].ego.velocity))
        ahead = future if config.forecasting else ()
        bev_from_world = np.linalg.inv(shots[-1].ego.world_from_bev)
        outlines = (
            each.boxes.transformed(bev_from_world @ each.world_from_ego).footprints for each in ahead[:PLAN_STEPS]
        )
        obstacles = [np.stack([each.min(axis=1), each.max(axis=1)], axis=1) for each in outlines]
        grids = outcomes.occupancy(scene, [scene, *ahead][:OCCUPANCY_STEPS])
        return cls(shots, objects, MapLabels.of(scene, config), outcomes.command(scene, future), *grids, obstacles)

    def occupied(self, tracks: Sequence[str], side: int) -> np.ndarray:
        """(V, steps, side, side) how much of each cell these tracks cover."""
        numbers = [self.occupants.index(track) + 1 if track in self.occupants else -1 for track in tracks]
        return np.stack([_shares(self.occupancy == number, side) for number in numbers])


def _shares(masks: np.ndarray, side: int) -> np.ndarray:
    return np.array([cv2.resize(mask.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA) for mask in masks])


def anchors(examples: Iterable[Example]) -> np.ndarray:
    """(4, 6, 12, 2) each group's six k-means centres of whole futures, in the object's own frame with y ahead."""
    groups: list[list[np.ndarray]] = [[] for _ in set(GROUPS)]
    for example in examples:
        boxes, paths = example.scene.boxes, outcomes.paths(example.scene, example.future, PATH_STEPS)
        for label, path in zip(boxes.labels, paths @ [1, 1j] * 1j * np.exp(-1j * boxes.yaws[:, None]), strict=True):
            groups[GROUPS[label]] += [path.view(float)] if np.isfinite(path).all() else []
    result, rng = np.zeros((len(groups), MODES, 2 * PATH_STEPS)), np.random.default_rng(0)
    for own, paths in zip(result, groups, strict=True):  # type: ignore[assignment]
        if len(distinct := np.unique(np.round(paths, 2).reshape(-1, 2 * PATH_STEPS), axis=0)) <= MODES:
            own[: len(distinct)] = distinct
            continue
        with warnings.catch_warnings(action="ignore"):  # of a centre that ends up without members, which is harmless
            own[:] = kmeans2(np.array(paths), MODES, 30, minit="++", seed=rng)[0]
    return result.reshape(len(groups), MODES, PATH_STEPS, 2)
