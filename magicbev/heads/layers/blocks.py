"""Convolutional building blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.layers.folding import normed

Norm = Callable[[int], nn.Module]

NORMS: dict[str, Norm] = {
    "batch": nn.BatchNorm2d,
    "instance": lambda width: nn.GroupNorm(width, width),
    "group": lambda width: nn.GroupNorm(2, width),
}
"""The last two are for batches of one or two scenes, whose statistics are those of their weather."""


class ConvBlock(nn.Module):
    """Convolution, norm, ReLU."""

    def __init__(
        self, inputs: int, width: int, norm: Norm, size: int = 3, dilation: int = 1, bias: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, size, padding=dilation * (size // 2), dilation=dilation, bias=bias)
        self.norm = norm(width)

    def forward(self, features: Tensor) -> Tensor:
        return normed(self.conv, self.norm, features).relu_()


class ResidualBlock(nn.Module):
    """ResNet's basic block. `shortcut` is the kernel size of the convolution on its skip path, or 0 for none."""

    def __init__(self, inputs: int, width: int, norm: Norm, stride: int = 1, shortcut: int = 0) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), norm(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), norm(width)
        # A 1x1 shortcut strides by slicing. oneDNN's own stride corrupts memory when it has few channels, stored last.
        self._step, stride = (stride, 1) if shortcut == 1 else (1, stride)
        self.shortcut = nn.Conv2d(inputs, width, shortcut, stride, shortcut // 2) if shortcut else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        skipped = self.shortcut(features[..., :: self._step, :: self._step])
        return (normed(self.conv2, self.norm2, normed(self.conv1, self.norm1, features).relu_()) + skipped).relu_()


class Stages(nn.ModuleList):
    """Stages of residual blocks, each starting with a stride. Returns every stage's output."""

    def __init__(
        self, inputs: int, widths: Sequence[int], blocks: Sequence[int], norm: Norm, stride: int, shortcut: int
    ) -> None:
        super().__init__(
            nn.Sequential(
                ResidualBlock(before, width, norm, stride, shortcut),
                *(ResidualBlock(width, width, norm) for _ in range(count - 1)),
            )
            for before, width, count in zip((inputs, *widths), widths, blocks, strict=False)
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        return [features := stage(features) for stage in self]


class Fpn(nn.Module):
    """A fine and a coarse feature map added together, without norms or activations."""

    def __init__(self, inputs: Sequence[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(each, width, 1) for each in inputs)
        self.output = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.output(self.laterals[0](fine) + functional.interpolate(self.laterals[1](coarse), fine.shape[2:]))


class FpnLss(nn.Sequential):
    """Lift-Splat-Shoot's neck: a fine and a coarse feature map side by side, through two convolutions."""

    def __init__(self, inputs: Sequence[int], width: int, norm: Norm, first_size: int = 3) -> None:
        super().__init__(ConvBlock(sum(inputs), width, norm, first_size), ConvBlock(width, width, norm))

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([fine, upsampled(coarse, fine.shape[2:])], dim=1))


def upsampled(features: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, with the corner cells aligned."""
    return functional.interpolate(features, tuple(size), mode="bilinear", align_corners=True)
