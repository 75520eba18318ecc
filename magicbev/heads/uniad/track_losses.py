"""Teaching the tracker: a carried slot keeps its object, and new objects are matched to the free slots."""

import numpy as np
import shapely
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.heads.bevformer.config import LOW, SPAN
from magicbev.heads.layers.detection import centre_heatmap, decoded, heatmap_loss
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.matching import assign, focal_cost, focal_loss, known_errors
from magicbev.heads.uniad.proposals import DENSE
from magicbev.heads.uniad.targets import Objects
from magicbev.heads.uniad.tracker import EGO, FREE, NEAR_STEPS, Detections

NOTHING = -1
_CODE_WEIGHTS = (1.0,) * 8 + (0.2, 0.2)
_DROPPED, _FALSE = 0.1, 0.3
_PROPOSAL_REACH = 3.0  # metres beyond which an object is not a proposal's to find


def matched(found: Detections, ids: np.ndarray, held: np.ndarray, objects: Objects, config: UniADConfig) -> np.ndarray:
    """(K,) each slot's object or `NOTHING`, given those that the carried slots have `held`."""
    ego = len(objects.codes) - 1
    free, new = np.flatnonzero(ids == FREE), np.setdiff1d(np.arange(ego), held)
    apart = (found.codes.detach()[free, None, :8] - found.codes.new_tensor(objects.codes[new, :8])).abs()
    costs = 2 * focal_cost(found.logits[free], objects.boxes.labels[new]) + 0.25 * apart.sum(dim=-1)
    too_far = (apart[..., :2].norm(dim=-1) > _PROPOSAL_REACH) & config.proposals
    rows, columns = assign(costs + 1e3 * too_far)
    result, kept = np.where(ids == EGO, ego, held), ~too_far.cpu().numpy()[rows, columns]
    result[free[rows[kept]]] = new[columns[kept]]
    return result


def layer_losses(found: Detections, owners: np.ndarray, objects: Objects, config: UniADConfig) -> dict[str, Tensor]:
    """Of one layer, whose slots have these `owners`."""
    rows = np.flatnonzero(owners != NOTHING)
    codes, paths = (found.codes.new_tensor(each[owners[rows]]) for each in (objects.codes, objects.paths))
    errors = known_errors(found.codes[rows], codes) * codes.new_tensor(_CODE_WEIGHTS)
    near = paths[:, : 2 * NEAR_STEPS]
    return {
        "track_class": 2 * focal_loss(found.logits, rows, objects.boxes.labels[owners[rows]]),
        "track_box": 0.25 * errors.sum() / len(rows),
        "track_path": config.forecasting
        * known_errors(found.near_paths[rows], near).sum()
        / (near.isfinite().sum() + 1),
    }


def overlaps(found: Detections, owners: np.ndarray, objects: Objects) -> np.ndarray:
    """(K,) the IoU in 3D of each slot's box with its object's; 0 where it has none."""
    result, codes = np.zeros(len(owners)), found.codes.detach().cpu().numpy()
    rows = np.flatnonzero((owners != NOTHING) & np.isfinite(codes).all(axis=1))
    ours, theirs = (decoded(each, 0 * rows) for each in (codes[rows], objects.codes[owners[rows]]))
    area = shapely.area(shapely.intersection(shapely.polygons(ours.footprints), shapely.polygons(theirs.footprints)))
    bottoms = np.stack([ours.centers[:, 2], theirs.centers[:, 2]])
    height = (np.add(bottoms, [ours.sizes[:, 2], theirs.sizes[:, 2]]).min(axis=0) - bottoms.max(axis=0)).clip(min=0)
    result[rows] = area * height / (ours.sizes.prod(axis=1) + theirs.sizes.prod(axis=1) - area * height)
    return result


def to_carry(is_good: np.ndarray, is_idle: np.ndarray, scores: Tensor) -> np.ndarray:
    """The good slots, but for a few; and the surest idle ones, so that the tracker learns to let false tracks die."""
    good = np.flatnonzero(is_good & (torch.rand(len(is_good)) >= _DROPPED).numpy())
    idle = np.flatnonzero(is_idle)[np.argsort(-scores.cpu().numpy()[is_idle], kind="stable")]
    return np.r_[good, idle[: int((torch.rand(len(good)) < _FALSE).sum())]]


def dense_losses(dense: Tensor, objects: Objects, side: int, layers: np.ndarray | None) -> dict[str, Tensor]:
    """Of the proposer's maps. `layers` (N, 4) are the map's, on the frame that has them."""
    heat, codes, ground = dense.split(list(DENSE.values()), dim=1)
    truth, cell = objects.codes[:-1].copy(), SPAN[0] / side
    cells = ((truth[:, :2] - LOW[0]) // cell).astype(int)
    truth[:, :2] -= (cells + 0.5) * cell + LOW[0]
    heatmap = centre_heatmap(objects.boxes.labels[:-1], cells, np.full(len(cells), 2), side)
    errors = known_errors(codes[cells @ [1, side]], codes.new_tensor(truth))
    losses = {"dense_heat": 2 * heatmap_loss(heat, heat.new_tensor(heatmap).flatten(1).T)}
    losses["dense_box"] = 0.4 * errors.sum() / max(len(cells), 1)
    if layers is not None:
        losses["dense_map"] = 8 * functional.binary_cross_entropy_with_logits(ground, ground.new_tensor(layers))
    return losses
