"""Whether neighbouring views show the same world where they overlap. It needs the calibration, and no weights."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from magicbev.scene import Rig
from magicbev.scene.raycast import Rays

_SIZE = (112, 200)
_NEARNESS = torch.linspace(1e-3, 1 / 3, 24)  # from 1 km to 3 m, in steps of about a pixel
_WINDOW = 9


def overlap_errors(images: Sequence[Image.Image], cameras: Rig) -> np.ndarray:
    """The summed mismatch over all overlaps, and the summed contrast there.

    Each patch is sought along its ray in the neighbouring view, and its best match counts. Contrast is the mismatch
    with the overlap's mean colour, so that a blank picture gains nothing.
    """
    views = [np.array(image.convert("RGB").resize(_SIZE[::-1], Image.Resampling.BOX)) for image in images]
    pixels, rays = torch.tensor(np.stack(views)).permute(0, 3, 1, 2) / 255, Rays.from_rig(cameras, _SIZE)
    sizes = np.column_stack([cameras.image_sizes[:, ::-1], np.ones(len(cameras))])
    unit_from_ego = torch.tensor(
        cameras.intrinsics @ np.linalg.inv(cameras.ego_from_camera)[:, :3] / sizes[..., None]
    ).float()
    totals = np.zeros(2)
    for view, other in (
        (view, other) for view, pair in enumerate(cameras.neighbours) for other in set(pair) if other >= 0
    ):
        matrix = unit_from_ego[other]
        far = rays.directions[:, view].permute(1, 2, 0) @ matrix[:, :3].T
        columns = _inside(far).any(dim=0).nonzero()[:, 0]
        if not len(columns):
            continue
        own, far = pixels[view][..., columns], far[:, columns]
        points = far + _NEARNESS[:, None, None, None] * (matrix[:, :3] @ rays.origins[view] + matrix[:, 3])
        grid = (2 * points[..., :2] / points[..., 2:] - 1).nan_to_num()
        theirs = functional.grid_sample(pixels[other].expand(len(grid), -1, -1, -1), grid, "bilinear", "border", False)
        error = functional.avg_pool2d(
            (theirs - own).abs().mean(dim=1), _WINDOW, 1, _WINDOW // 2, count_include_pad=False
        )
        # What the neighbour sees only if it is beyond 12 m may simply be out of its view.
        shared = _inside(points[: len(_NEARNESS) // 4]).all(dim=0)
        colours = own[:, shared]
        contrast = (colours - colours.mean(dim=1, keepdim=True)).abs().mean(dim=0)
        totals += error.amin(dim=0)[shared].sum().item(), contrast.sum().item()
    return totals


def consistency(errors: np.ndarray) -> float:
    """From frames' `overlap_errors` (F, 2): 1 for a perfect match, 0 for no better than one flat colour."""
    mismatch, contrast = errors.sum(axis=0)
    return float(1 - mismatch / contrast) if contrast > 1e-2 else np.nan


def _inside(points: torch.Tensor) -> torch.Tensor:
    return ((points[..., :2] > 0) & (points[..., :2] < points[..., 2:])).all(dim=-1)
