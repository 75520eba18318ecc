"""Teaching motion, occupancy and the plan."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.motion import Forecast
from magicbev.heads.uniad.smoother import smoothed
from magicbev.heads.uniad.targets import Objects
from magicbev.heads.uniad.tracker import NEAR_STEPS

_EGO_EXTENT, _MARGINS = (1.85, 4.084), ((0.0, 2.5), (0.5, 1.0), (1.0, 0.25))


def true_paths(codes: Tensor, owners: np.ndarray, objects: Objects, config: UniADConfig) -> Tensor:
    """(A, 12, 2) what agents that were detected as `codes` should forecast; NaN where that is unknown."""
    paths, boxes = objects.paths[owners, NEAR_STEPS:], objects.boxes[owners]
    for row, code in enumerate(codes.detach().cpu().double().numpy()[:-1] if config.smooth_targets else ()):
        known, centre = np.isfinite(paths[row, :, 0]).cumprod().sum(), boxes.centers[row, :2]
        detected = np.r_[code[:2], np.arctan2(*code[6:8]), np.hypot(*code[8:])]
        paths[row, :known] = smoothed(
            np.r_[centre, boxes.yaws[row]], detected, centre + paths[row, :known], config.accidents
        )
    return codes.new_tensor(paths)


def motion_loss(forecast: Forecast, truth: Tensor) -> Tensor:
    """In each layer an agent's nearest mode should be its likeliest and fit well, and some mode should end well."""
    known, total = truth[..., 0].isfinite(), truth.new_zeros(())
    steps, agents = known.sum(dim=1), torch.arange(len(truth), device=truth.device)
    last = (known * torch.arange(known.shape[1], device=truth.device)).argmax(dim=1)
    for paths, log_chances in zip(forecast.paths, forecast.log_chances, strict=True):
        errors = paths[..., :2] - truth.nan_to_num()[:, None]
        distances = errors.norm(dim=-1) * known[:, None]
        best = distances.sum(dim=-1).argmin(dim=1)
        inverse, correlation = paths[agents, best, :, 2:4].clamp(1e-3, 10), paths[agents, best, :, 4].clamp(-0.99, 0.99)
        (x, y), spare = (errors[agents, best] * inverse).unbind(dim=-1), 1 - correlation**2
        surprise = (x**2 + y**2 - 2 * correlation * x * y) / (2 * spare) + spare.log() / 2 - inverse.log().sum(dim=-1)
        surprise = ((surprise + math.log(2 * math.pi)) * known).sum(dim=1) / steps.clamp(min=1)
        each = 0.5 * (surprise - log_chances[agents, best]) + 0.25 * distances[agents, :, last].amin(dim=1)
        total = total + (each * (steps > 0)).sum() / (steps > 0).sum().clamp(min=1)
    return total


def occupancy_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy on the worst quarter of each map, and Dice for each vehicle, over the truth's steps."""
    logits = functional.interpolate(logits[:, : truth.shape[1]], truth.shape[2:], mode="bilinear")
    errors = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").flatten(2)
    worst = errors.topk(errors.shape[2] // 4, sorted=False).values.mean(dim=(0, 2))
    shares, truth = logits.sigmoid().flatten(1), truth.flatten(1)
    dice = 1 - (2 * (shares * truth).sum(dim=1) + 1) / ((shares + truth).sum(dim=1) + 1)
    return 5 * (worst * 0.95 ** torch.arange(len(worst), device=worst.device)).mean() + dice.mean()


def plan_losses(plan: Tensor, truth: np.ndarray, obstacles: list[np.ndarray]) -> dict[str, Tensor]:
    """The mean distance from the true path, and how much more of other boxes the car would cover than it did."""
    distances, collisions = [], 0 * plan.sum()
    for point, true_point, boxes in zip(plan, plan.new_tensor(truth), obstacles, strict=False):
        distances.append((point - true_point).norm())
        (low, high), centres = plan.new_tensor(boxes).unbind(dim=1), torch.stack([point, true_point])[:, None]
        for margin, weight in _MARGINS:
            half = (plan.new_tensor(_EGO_EXTENT) + margin) / 2
            areas = ((centres + half).minimum(high) - (centres - half).maximum(low)).clamp(min=0).prod(dim=-1)
            collisions = collisions + weight * (areas[0] - areas[1]).clamp(min=0).sum() / len(plan)
    return {"plan": sum(distances, 0 * plan.sum()) / max(len(distances), 1), "collision": collisions}
