"""Wide 3x3 convolutions as matrix products on a CPU. A GPU's libraries choose such ways themselves."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_LEAST_CHANNELS, _LEAST_CELLS = 256, 300  # below which Winograd's transforms cost more than they save
_TILES = 256  # at a time: enough for an efficient product, and few enough to stay in the cache
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])  # and infinity. Points near 1 in size keep the rounding small


class WideConv(nn.Conv2d):
    """It takes those ways in float32 on a CPU when no gradients are wanted, and is otherwise a plain convolution."""

    def _conv_forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_watched = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        if is_watched or not features.is_cpu or features.dtype != torch.float32:
            return super()._conv_forward(features, weight, bias)
        convolve = _by_winograd if features.shape[2] * features.shape[3] >= _LEAST_CELLS else _by_patches
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return convolve(features.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


def use_wide_convs(model: nn.Module) -> None:
    """Store the model's kernels channels-last, and make a `WideConv` of each convolution that it suits."""
    for conv in model.to(memory_format=torch.channels_last).modules():
        if type(conv) is nn.Conv2d and min(conv.weight.shape[:2]) >= _LEAST_CHANNELS:
            shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
            conv.__class__ = WideConv if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) else nn.Conv2d


def _by_patches(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """oneDNN rearranges the weights at every call, which on a small map takes as long as the arithmetic."""
    patches = functional.pad(features, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
    return functional.linear(patches.flatten(3), weight.movedim(1, -1).flatten(1), bias)


def _evaluation(terms: int) -> np.ndarray:
    """(6, terms) from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OF_KERNEL, _OF_TILE, _TO_TILE = (
    torch.from_numpy(np.kron(each, each)).float()
    for each in (_evaluation(3), np.linalg.inv(_evaluation(6)).T, _evaluation(4).T)
)


def _by_winograd(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F(4x4, 3x3) of Lavin and Gray (2016): 36 multiplications for a tile of 16 cells, in place of 144."""
    count, height, width, channels = features.shape
    padded = functional.pad(features, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
    kernels = (_OF_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, -1, channels).mT
    down, across = tiles.shape[3:5]
    result, rows = features.new_empty(count, down, 4, across, 4, len(weight)), max(_TILES // across, 1)
    for image in range(0, count, images := max(rows // down, 1)):
        for row in range(0, down, rows):
            own = tiles[:, :, image : image + images, row : row + rows]
            products = (_OF_TILE @ own.reshape(36, -1)).view(36, -1, channels) @ kernels
            cells = (_TO_TILE @ products.flatten(1)).view(4, 4, *own.shape[2:5], -1).permute(2, 3, 0, 4, 1, 5)
            torch.add(cells, bias, out=result[image : image + images, row : row + rows])
    return result.view(count, 4 * down, 4 * across, -1)[:, :height, :width].contiguous()
