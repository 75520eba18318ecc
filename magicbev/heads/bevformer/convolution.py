"""The deformable convolution of the published backbone."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

from magicbev.heads.layers.deformable import weighted_readings

_CPU_NUMBERS = 2**22  # read at a time, so that they are still in the cache when they are multiplied


class DeformableConv(nn.Conv2d):
    """DCNv2. It starts as a plain convolution at half strength."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, bias=False)
        self.offsets = nn.Conv2d(width, 27, 3, padding=1)
        for zero in self.offsets.parameters():
            nn.init.zeros_(zero)

    def _conv_forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        offsets, mask = self.offsets(features).float().split([18, 9], dim=1)
        with torch.autocast(features.device.type, enabled=False):  # neither way has a kernel for bfloat16
            convolve = _by_readings if features.is_cpu else _by_torchvision
            return convolve(features.float(), offsets, mask.sigmoid(), weight, bias)


def _by_torchvision(features: Tensor, offsets: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.deform_conv2d(features, offsets, weight, bias, padding=1, mask=mask)


def _by_readings(features: Tensor, offsets: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torchvision's CPU kernel reads one number at a time, on one thread. This reads whole rows of channels."""
    count, channels, height, width = features.shape
    centres = torch.cartesian_prod(torch.arange(height), torch.arange(width))[:, None] + 0.5
    taps = centres + torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    places = ((taps + offsets.flatten(2).mT.unflatten(2, (9, 2))) / torch.tensor([height, width])).flip(-1)
    matrix, rows, results = weight.permute(0, 2, 3, 1).flatten(1), _CPU_NUMBERS // (9 * channels), []
    for image, where, shares in zip(features.flatten(2).mT.contiguous(), places, mask.flatten(2).mT, strict=True):
        for chunk in zip(where[:, :, None, None].split(rows), shares[:, :, None, None].split(rows), strict=True):
            readings = weighted_readings(image[:, None], [(height, width)], *chunk)
            results.append(functional.linear(readings.flatten(1), matrix, bias))
    return torch.cat(results).view(count, height, width, -1).permute(0, 3, 1, 2)
