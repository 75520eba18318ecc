"""Examples as tensors. This is done on the CPU, ahead of the step, and leaves the GPU whole batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magicbev.heads.bevdet import losses, views
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.views import UNCHANGED, Geometry
from magicbev.heads.contract import Example
from magicbev.scene import Observation, Scene, frames


class Views(NamedTuple):
    """The N images of some frames, and where their features go."""

    pixels: Tensor
    horizons: Tensor
    cameras: Tensor
    """(N, 27) for the depth net."""
    matrices: Tensor
    """(N, 3, 4) from pixels to the BEV."""
    owners: Tensor
    """(N,) which frame each belongs to."""
    frames: int

    @classmethod
    def of(cls, parts: Sequence[tuple[np.ndarray, ...]]) -> "Views":
        """From each frame's first four fields."""
        owners = torch.repeat_interleave(torch.tensor([len(part[0]) for part in parts]))
        pixels, horizons, cameras, matrices = (torch.from_numpy(np.concatenate(c)) for c in zip(*parts, strict=True))
        return cls(pixels, horizons.float(), cameras.float(), matrices, owners, len(parts))


class Batch(NamedTuple):
    """B examples."""

    now: Views
    past: Views | None
    """Their P earlier frames."""
    warps: Tensor | None
    """(P, y, x, 2), if those are aligned by resampling."""
    history: Tensor
    """(B, history) among the B current BEVs and then the earlier ones. The current one stands in for a missing one."""
    targets: losses.Targets
    depths: Tensor | None
    masks: Tensor | None


def collate(examples: Sequence[Example], config: BEVDetConfig) -> Batch:
    """Read, augment and label the examples."""
    now, past, warps, boxes, depths, masks = [], [], [], [], [], []  # type: ignore[var-annotated]
    history = torch.arange(len(examples))[:, None].repeat(1, config.history)
    for index, example in enumerate(examples):
        scene, rng, settings = example.scene, example.rng, config.augmentation
        changes = views.image_changes(rng, len(scene.rig), config.input_size, settings) if rng else None
        change = views.bev_change(rng, settings) if rng else UNCHANGED
        observations = [Observation.of(each) for each in (scene, *example.history[: config.history])]
        current = Geometry.of(observations[0], config, changes)
        for age, observation in enumerate(observations):
            own = Geometry.of(observation, config, changes) if age else current
            poses = own if config.alignment == "lift" else current
            placing = current.camera_vectors(change), own.key_from_pixel(poses.key_from_camera(current), change)
            (past if age else now).append((views.input_pixels(observation, config, changes), own.horizons, *placing))
            if age:
                history[index, age - 1] = len(examples) + len(past) - 1
                warps += [own.warp(current, change, config)] if config.alignment == "warp" else []

        labels_from_ego = np.linalg.inv(current.world_from_labels) @ scene.world_from_ego
        boxes.append(losses.changed(scene.boxes[scene.boxes.has_points].transformed(labels_from_ego), change))
        if config.depth_weight:
            depths.append(losses.patch_depths(current.depth_map(_world_points(scene), config.input_size), config))
        if config.segmentation:
            masks.append(torch.from_numpy(losses.segmentation_target(scene, change, config)))
    return Batch(
        Views.of(now),
        Views.of(past) if past else None,
        torch.stack(warps) if warps else None,
        history,
        losses.Targets.of(boxes, config),
        torch.cat(depths) if depths else None,
        torch.stack(masks) if masks else None,
    )


def _world_points(scene: Scene) -> np.ndarray:
    """A sample without a sweep has no depth to learn from, and still counts for the rest."""
    sweep = scene.recording.lidar() if scene.recording else None
    points = np.zeros((0, 3)) if sweep is None else sweep[:, :3]
    return frames.transform(scene.world_from_ego @ scene.rig.ego_from_lidar, points)
