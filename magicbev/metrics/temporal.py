"""Whether a clip's frames show one world, by the motion that its labels and poses give. It needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from magicbev.scene import Rig, Scene
from magicbev.scene.correspondence import Sight, read_stacked, stacked_grid

MAX_INTERVAL = 0.75
"""Seconds, beyond which two frames share too little to be compared."""
_SIZE = (112, 200)
_GROUND_REACH = 30.0
_DEPTH_SLACK = 0.5, 0.05  # metres, and a share of the distance, by which a point may lie behind the surface seen there


@dataclass(frozen=True, eq=False)
class Seen:
    """One frame's pixels (V, 3, H, W), with the layout behind them."""

    pixels: Tensor
    sight: Sight

    @classmethod
    def of(cls, images: Sequence[Image.Image], scene: Scene, cameras: Rig) -> "Seen":
        """`cameras` must describe the images."""
        views = np.array([image.convert("RGB").resize(_SIZE[::-1], Image.Resampling.BOX) for image in images])
        shown = Scene(
            bev_map=scene.bev_map, boxes=scene.boxes[~scene.boxes.hidden], world_from_ego=scene.world_from_ego
        )
        return cls(torch.from_numpy(views).permute(0, 3, 1, 2) / 255, Sight(shown, cameras, _SIZE))


def motion_errors(before: Seen, now: Seen) -> np.ndarray:
    """(2, 2) for boxes and for the near ground: the summed change of colour of points seen twice, and their contrast.

    A point on a box follows its track, and a point on the ground stays where it is in the world. So a frozen video,
    whose pixels stay while the world moves, does badly.
    """
    sight, places = now.sight, now.sight.at_moment(before.sight)
    seen = (places.view >= 0) & (places.depth_behind < _DEPTH_SLACK[0] + _DEPTH_SLACK[1] * sight.distance)
    then = read_stacked(before.pixels, stacked_grid(places.position, places.view, len(before.pixels), _SIZE))
    totals = []
    for region in (sight.box >= 0, (sight.box < 0) & (sight.distance < _GROUND_REACH)):
        own, earlier = now.pixels.transpose(0, 1)[:, seen & region], then[:, seen & region]
        totals.append([(own - earlier).abs().sum().item(), (own - own.mean(dim=1, keepdim=True)).abs().sum().item()])
    return np.array(totals)


def temporal_consistency(errors: np.ndarray) -> dict[str, float]:
    """From pairs' `motion_errors` (P, 2, 2). 1 is a perfect match, and 0 no better than one flat colour.

    Boxes and the ground count alike, although the ground has far more pixels.
    """
    change, contrast = errors.reshape(-1, 2, 2).sum(axis=0).T
    parts = np.where(contrast > 1e-2, 1 - change / contrast.clip(min=1e-2), np.nan)
    overall = float(np.nanmean(parts)) if np.isfinite(parts).any() else np.nan
    return {"temporal consistency": overall, "temporal consistency of boxes": float(parts[0])}
