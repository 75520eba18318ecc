"""Doubling a feature map and convolving it, in four ninths of the arithmetic."""

from collections.abc import Sequence

from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional


class FoldedUpsample(nn.Module):
    """diffusers' `Upsample2D`, with its weights under its names.

    Each input cell is repeated 2x2, so a 3x3 convolution of the result is a transposed 4x4 one of the input.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, hidden: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        doubled = tuple(2 * side for side in hidden.shape[2:])
        size = tuple(output_size or doubled)
        # An adapter or an offload hook acts only when the convolution itself is called.
        if size != doubled or not isinstance(self.conv, nn.Conv2d) or self.conv.weight.is_meta:
            return self.conv(functional.interpolate(hidden, size))
        kernel = functional.pad(self.conv.weight.float().flip(2, 3), (1, 1, 1, 1))
        kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
        kernel = (kernel[..., 1:] + kernel[..., :-1]).transpose(0, 1).to(hidden.dtype)
        return functional.conv_transpose2d(hidden, kernel, self.conv.bias, stride=2, padding=1)


def fold_upsampling(model: nn.Module) -> None:
    """Put ours in place of each of the model's upsamplers."""
    for block in model.modules():
        layers = getattr(block, "upsamplers", None) or []
        for number, layer in enumerate(layers):
            if isinstance(layer, Upsample2D):
                layers[number] = FoldedUpsample(layer.conv)
