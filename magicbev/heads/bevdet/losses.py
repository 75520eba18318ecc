"""BEVDet's targets and losses. All are computed in float32, whatever the network ran in."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.networks import CODE
from magicbev.heads.layers.detection import centre_heatmap, encoded, heatmap_loss
from magicbev.scene import Boxes, Scene
from magicbev.scene.perception import SEGMENTS, true_segmentation


class Targets(NamedTuple):
    """Heat maps (B, 10, y, x), and each box's scene (N,), flat centre cell (N,) and code (N, 10), NaN if unknown."""

    heatmaps: Tensor
    scenes: Tensor
    cells: Tensor
    codes: Tensor

    @classmethod
    def of(cls, scenes: Sequence[Boxes], config: BEVDetConfig) -> "Targets":
        """For the boxes whose centres are on the grid."""
        heatmaps, cells, codes = zip(*(_targets(boxes, config) for boxes in scenes), strict=True)
        owners = torch.repeat_interleave(torch.tensor([len(own) for own in cells]))
        flat_cells, flat_codes = (torch.from_numpy(np.concatenate(column)) for column in (cells, codes))
        return cls(torch.from_numpy(np.stack(heatmaps)), owners, flat_cells, flat_codes.float())


def _targets(boxes: Boxes, config: BEVDetConfig) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    side, places = config.frustum.cells, (boxes.centers[:, :2] + config.reach) / config.cell
    cells = (np.trunc if config.convention == "bevdet" else np.floor)(places).astype(int)
    codes = np.column_stack([places - cells, encoded(boxes)[:, 2:]])
    length, width = boxes.sizes[:, :2].T / config.cell
    radii = np.maximum(2, np.sqrt(0.01 * (length + width) ** 2 + 0.36 * length * width) - 0.1 * (length + width))
    inside = ((cells >= 0) & (cells < side)).all(axis=1)
    heatmap = centre_heatmap(boxes.labels[inside], cells[inside], radii[inside].astype(int), side)
    return heatmap, (cells @ [1, side])[inside], codes[inside]


def changed(boxes: Boxes, change: np.ndarray) -> Boxes:
    """The boxes after a (3, 3) turn, scale and flips."""
    forward = boxes.rotations[:, :, 0] @ change.T
    yaws, velocities = np.arctan2(forward[:, 1], forward[:, 0]), boxes.velocities @ change[:2, :2].T
    return Boxes(boxes.centers @ change.T, boxes.sizes * change[2, 2], yaws, boxes.labels, velocities=velocities)


def detection_losses(maps: dict[str, Tensor], targets: Targets, config: BEVDetConfig) -> dict[str, Tensor]:
    """A focal loss on the heat map, and an L1 loss for each part of the code."""
    heatmap, scenes, cells, codes = targets
    losses = {"heatmap": heatmap_loss(maps["heatmap"], heatmap)}
    for name, code in zip(CODE, codes.split(list(CODE.values()), dim=1), strict=True):
        error = (maps[name].flatten(2)[scenes, :, cells] - code.nan_to_num()).abs() * code.isfinite()
        weight = config.box_weight * (config.velocity_weight if name == "velocity" else 1)
        losses[name] = weight * error.sum() / (len(cells) + 1e-4)
    return {name: config.detection_weight * loss for name, loss in losses.items()}


def patch_depths(depth_maps: Tensor, config: BEVDetConfig) -> Tensor:
    """(N, h, w) the nearest point of each feature's patch of sparse maps (N, H, W), or one beyond every depth."""
    patches = depth_maps.where(depth_maps > 0, 1e5).unflatten(1, (-1, config.stride)).amin(dim=2)
    return patches.unflatten(2, (-1, config.stride)).amin(dim=3)


def depth_loss(depth: Tensor, nearest: Tensor, config: BEVDetConfig) -> Tensor:
    """Of depth distributions (N, D, h, w), against `patch_depths`."""
    bins = ((nearest - config.depths[0]) / config.depths[2]).floor()
    is_bin = bins[:, None] == torch.arange(depth.shape[1], device=depth.device)[:, None, None]
    known = is_bin.any(dim=1)
    with torch.autocast(depth.device.type, enabled=False):
        errors = -torch.where(is_bin, depth, 1 - depth).clamp(min=1e-12).log().sum(dim=1)
    return config.depth_weight * (errors * known).sum() / known.sum().clamp(min=1)


def segmentation_target(scene: Scene, change: np.ndarray, config: BEVDetConfig) -> np.ndarray:
    """(2, y, x) how much of each cell is road and vehicle, after a (3, 3) change of the ego frame."""
    reach, cell, side = 1.5 * config.reach, config.cell / 2, 2 * config.frustum.cells
    masks = true_segmentation(scene, reach, cell)
    undo = np.linalg.inv(change[:2, :2])
    source_from_cell = np.column_stack([undo, (undo @ np.full(2, cell / 2 - config.reach) + reach) / cell])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    fine = [
        cv2.warpAffine(masks[name].T.astype(np.float32), source_from_cell, (side, side), flags=flags)
        for name in SEGMENTS
    ]
    return np.reshape(fine, (-1, side // 2, 2, side // 2, 2)).mean(axis=(2, 4))


def segmentation_loss(logits: Tensor, target: Tensor, config: BEVDetConfig) -> Tensor:
    """Cross-entropy, with the few vehicle cells counted as much as the many of road."""
    errors = functional.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(dim=(0, 2, 3))
    return config.segmentation_weight * (errors[0] + 10 * errors[1])
