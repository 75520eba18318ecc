"""What the query-based losses share: the focal loss and its matching cost, Dice, and the assignment."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

_ALPHA = 0.25


def assign(costs: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The cheapest pairing of queries (rows) and labels (columns)."""
    return linear_sum_assignment(costs.detach().nan_to_num(1e6, 1e6, -1e6).cpu().numpy())


def focal_cost(logits: Tensor, labels: np.ndarray) -> Tensor:
    """(Q, N) what each query's focal loss would gain by taking each label."""
    shares = (logits := logits.detach()[:, labels]).sigmoid()
    as_label = -_ALPHA * (1 - shares) ** 2 * functional.logsigmoid(logits)
    return as_label + (1 - _ALPHA) * shares**2 * functional.logsigmoid(-logits)


def focal_loss(logits: Tensor, rows: np.ndarray, labels: np.ndarray) -> Tensor:
    """Over the number of `rows` that have `labels`. The rest are background."""
    targets = torch.zeros_like(logits)
    targets[rows, labels] = 1
    return sigmoid_focal_loss(logits, targets, _ALPHA, reduction="sum") / max(len(rows), 1)


def dice(masks: Tensor, truths: Tensor) -> Tensor:
    """(Q, L) 0 where a mask (Q, N) equals a truth (L, N), and 1 where they share nothing."""
    with torch.autocast(masks.device.type, enabled=False):
        return 1 - 2 * (masks @ truths.T) / (masks.square().sum(1, keepdim=True) + truths.square().sum(1) + 0.002)


def known_errors(predicted: Tensor, truth: Tensor) -> Tensor:
    """Absolute errors, which are zero where the truth is NaN."""
    return (predicted - truth.nan_to_num()).abs() * truth.isfinite()
