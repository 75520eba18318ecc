"""Norms with fixed statistics, folded into the convolutions before them. That saves passes over the features."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d


def normed(conv: Any, norm: Any, features: Tensor) -> Tensor:
    """`norm(conv(features))`, with the same gradients."""
    is_fixed = isinstance(norm, FrozenBatchNorm2d) or (isinstance(norm, nn.BatchNorm2d) and not norm.training)
    if not is_fixed:
        return norm(conv(features))
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    return conv._conv_forward(features, conv.weight * scale[:, None, None, None], norm.bias + scale * shift)


class ResNet(nn.Module):
    """One of torchvision's, under its parameter names. It gives the outputs of its last three stages."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        whole = models.get_model(name, **options)
        self.conv1, self.bn1, self.maxpool = whole.conv1, whole.bn1, whole.maxpool
        self.layer1, self.layer2, self.layer3, self.layer4 = whole.layer1, whole.layer2, whole.layer3, whole.layer4

    def forward(self, images: Tensor) -> list[Tensor]:
        stem = self.maxpool(normed(self.conv1, self.bn1, images)).relu_()
        second = _stage(self.layer2, _stage(self.layer1, stem))
        return [second, third := _stage(self.layer3, second), _stage(self.layer4, third)]


def _stage(blocks: Any, features: Tensor) -> Tensor:
    for block in blocks:
        inner = normed(block.conv2, block.bn2, normed(block.conv1, block.bn1, features).relu_())
        if hasattr(block, "conv3"):
            inner = normed(block.conv3, block.bn3, inner.relu_())
        skipped = normed(block.downsample[0], block.downsample[1], features) if block.downsample else features
        features = inner.add_(skipped).relu_()
    return features
