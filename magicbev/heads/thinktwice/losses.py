"""ThinkTwice's losses. Labels are tensors here, with a batch axis, and count only where they are not NaN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from magicbev.heads.thinktwice.trunk import Stage
from magicbev.scene.perception import PLAN_STEPS

_CAP = 5.0


def driving(stages: Sequence[Stage], labels: Any) -> dict[str, Tensor]:
    """Of every stage. The nearer steps, which the car will really follow, count for more."""
    nearness = torch.arange(1, PLAN_STEPS + 1, device=labels.waypoints.device)[:, None] ** -0.5
    waypoints, controls = labels.waypoints.nan_to_num(), labels.controls.nan_to_num(0.5)
    apart = sum(functional.smooth_l1_loss(each.waypoints, waypoints, reduction="none", beta=0.1) for each in stages)
    surprise = -sum(each.betas.log_prob(controls) for each in stages)
    return {
        "waypoints": 8 * _mean(nearness * apart, labels.waypoints) / len(stages),
        "controls": 0.2 * _mean(nearness * surprise, labels.controls) / len(stages),
    }


def extras(found: Tensor, labels: Any, state: Tensor) -> dict[str, Tensor]:
    """Of the coarse head's two values and its speed."""
    value = _mean((found[:, :2] - labels.value.nan_to_num()[:, None]).abs().mean(dim=1), labels.value)
    return {"value": 0.2 * value, "speed": 0.2 * functional.l1_loss(found[:, 2], state[:, 0])}


def distillation(stages: Sequence[Stage], teacher: Stage) -> Tensor:
    """Every stage's BEV and summary against the teacher's."""
    errors = (
        _capped(each.bev, teacher.bev).mean() + 0.2 * _capped(each.summary, teacher.summary).mean() for each in stages
    )
    return torch.stack(list(errors)).mean()


def forcing(stages: Sequence[Stage], given: Stage, futures: Tensor, labels: Any) -> dict[str, Tensor]:
    """Of layers that were each given the true actions: they are to foresee what followed, and to change nothing."""
    foreseen = sum(_capped(each.futures, futures).mean(dim=(2, 3, 4)) for each in stages if each.futures is not None)
    changes = (
        functional.smooth_l1_loss(each.waypoints, given.waypoints)
        + functional.smooth_l1_loss(each.controls, given.controls)
        for each in stages
    )
    futures = _mean(torch.as_tensor(foreseen), labels.waypoints[..., 0]) / len(stages)
    return {"futures": futures, "forced": 0.1 * torch.stack(list(changes)).mean()}


def layout(logits: Tensor, rasters: Tensor) -> Tensor:
    """Of the fine map's guess at the teacher's raster. The few cells of objects count for more."""
    logits, objects = logits.float(), rasters[:, 3:5].amax(dim=1, keepdim=True)
    errors = functional.binary_cross_entropy_with_logits(logits[:, :5], rasters[:, :5], reduction="none")
    velocity = ((logits[:, 5:] * objects - rasters[:, 5:]).abs() * objects).sum() / objects.sum().clamp(min=1)
    return errors[:, :3].mean() + (errors[:, 3:] * (10 + 30 * rasters[:, 3:5])).mean() + velocity


def segmentation(logits: Tensor, classes: Tensor) -> Tensor:
    """Focal, over the features that have a class."""
    errors = functional.cross_entropy(logits, classes, ignore_index=-1, reduction="none")
    return ((1 - (-errors).exp()).square() * errors).sum() / (classes >= 0).sum().clamp(min=1)


def _capped(found: Tensor, wanted: Tensor) -> Tensor:
    return functional.smooth_l1_loss(found.float(), wanted.detach().float(), reduction="none").clamp(max=_CAP)


def _mean(errors: Tensor, labels: Tensor) -> Tensor:
    known = labels.isfinite()
    return (errors * known).sum() / known.sum().clamp(min=1)
