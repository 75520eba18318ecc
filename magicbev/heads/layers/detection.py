"""What detectors share: a box as ten numbers, and heat maps of centres."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.scene import CLASSES, Boxes
from magicbev.scene.boxes import blank_notes

_MOVING = 0.2
_ATTRIBUTES = {  # when still, and when moving
    **dict.fromkeys(("car", "truck", "construction_vehicle", "trailer"), ("vehicle.parked", "vehicle.moving")),
    **dict.fromkeys(("motorcycle", "bicycle"), ("cycle.without_rider", "cycle.with_rider")),
    **dict.fromkeys(("barrier", "traffic_cone"), ("", "")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}


def encoded(boxes: Boxes) -> np.ndarray:
    """(N, 10) the centre, the logarithm of the size, the yaw's sine and cosine, and the velocity."""
    heading = np.sin(boxes.yaws), np.cos(boxes.yaws)
    return np.column_stack([boxes.centers, np.log(boxes.sizes), *heading, boxes.velocities])


def decoded(codes: np.ndarray, labels: np.ndarray) -> Boxes:
    """The inverse, with the attribute that each box's class and speed suggest."""
    centers, sizes, heading, velocities = np.split(codes, [3, 6, 8], axis=1)
    notes, moving = blank_notes(len(labels)), (np.linalg.norm(velocities, axis=1) > _MOVING).tolist()
    notes["attributes"] = [_ATTRIBUTES[CLASSES[label]][state] for label, state in zip(labels, moving, strict=True)]
    return Boxes(centers, np.exp(sizes.clip(-9, 9)), np.arctan2(*heading.T), labels, velocities=velocities, notes=notes)


def centre_heatmap(labels: np.ndarray, cells: np.ndarray, radii: np.ndarray, side: int) -> np.ndarray:
    """(10, y, x) a Gaussian that peaks at 1 on each cell (x, y)."""
    heatmap = np.zeros((len(CLASSES), side, side), np.float32)
    for label, cell, radius in zip(labels, cells, radii, strict=True):
        apart = np.abs(np.arange(side) - cell[:, None])
        across, along = np.exp(-(apart**2) / (2 * ((2 * radius + 1) / 6) ** 2)) * (apart <= radius)
        np.maximum(heatmap[label], np.outer(along, across), out=heatmap[label])
    return heatmap


def heatmap_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """CenterNet's focal loss."""
    # Through the log-sigmoid: BEVDet clamps the probability, which leaves a badly missed centre without a gradient.
    predicted, is_centre = logits.sigmoid(), heatmap == 1
    at_centres = (1 - predicted).square() * functional.logsigmoid(logits)
    elsewhere = (1 - heatmap) ** 4 * predicted.square() * functional.logsigmoid(-logits)
    return -torch.where(is_centre, at_centres, elsewhere).sum() / is_centre.sum().clamp(min=1)
