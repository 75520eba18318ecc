"""The layout's encoders: camera and box tokens, the map from above, and the layout as each view sees it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.generator.attention import zeroed
from magicbev.generator.conventions import PROJECTION_DETAIL
from magicbev.scene import CLASSES, MAP_LAYERS
from magicbev.scene.projection import BOX_CHANNELS, MAP_CHANNELS, RAY_CHANNELS

_OCTAVES = 4
_FOURIER_WIDTH = 3 * (1 + 2 * _OCTAVES)


def _fourier(vectors: Tensor) -> Tensor:
    """(..., K, 3) to (..., K * 27): each vector, then its sine and cosine at each octave."""
    waves = [wave(vectors * 2**octave) for octave in range(_OCTAVES) for wave in (torch.sin, torch.cos)]
    return torch.cat([vectors, *waves], dim=-1).flatten(-2)


class CameraEncoder(nn.Module):
    """One token for each view's (3, 7) camera."""

    def __init__(self, width: int, round_to_half: bool) -> None:
        super().__init__()
        self.round_to_half = round_to_half
        self.null_camera = nn.Parameter(torch.randn(3, 7))
        self.proj = nn.Linear(7 * _FOURIER_WIDTH, width)

    def forward(self, cameras: Tensor, null: Tensor) -> Tensor:
        if self.round_to_half:
            # MagicDrive always rounded its cameras. The sine of a focal length of 1266.42 is unrelated to that of 1266.
            cameras = cameras.half().float()
        cameras = torch.where(null[:, None, None, None], self.null_camera.float(), cameras)
        return self.proj(_fourier(cameras.mT).to(self.null_camera.dtype))


class BoxEncoder(nn.Module):
    """One token for each slot, from its eight corners and its class."""

    def __init__(self, class_width: int, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.class_tokens = nn.Parameter(torch.randn(len(CLASSES), class_width))
        self.null_class = nn.Parameter(torch.zeros(class_width))
        self.null_corners = nn.Parameter(torch.zeros(8 * _FOURIER_WIDTH))
        self.corner_proj = nn.Linear(8 * _FOURIER_WIDTH, widths[0])
        self.mlp = nn.Sequential(
            nn.Linear(widths[0] + class_width, widths[1]),
            nn.SiLU(),
            nn.Linear(widths[1], widths[2]),
            nn.SiLU(),
            nn.Linear(widths[2], width),
        )

    def forward(self, corners: Tensor, labels: Tensor, is_box: Tensor) -> Tensor:
        place = torch.where(is_box[..., None], _fourier(corners).to(self.null_corners.dtype), self.null_corners)
        kind = torch.where(is_box[..., None], self.class_tokens[labels], self.null_class)
        return self.mlp(torch.cat([functional.silu(self.corner_proj(place)), kind], dim=-1))


class MapEncoder(nn.Module):
    """The BEV raster as a feature map of the latent's size, which all views share.

    Without `pooled_size`, MagicDrive's uneven strides and padding set that size: 200 cells give 28x50.
    """

    def __init__(self, widths: Sequence[int], width: int, pooled_size: Sequence[int] | None) -> None:
        super().__init__()
        self.pooled_size = pooled_size
        a, b, c, d = widths
        if pooled_size is None:
            steps = [(1, 1), (2, (2, 1)), (1, 1), (2, (2, 1)), (1, (2, 1)), ((2, 1), (2, 1))]
        else:
            steps = [(1, 1), (1, 1), (1, 1), (2, 1), (1, 1), ((2, 1), 1)]
        self.conv_in = nn.Conv2d(len(MAP_LAYERS), a, 3, padding=1)
        channels = pairwise((a, a, b, b, c, c, d))
        self.blocks = nn.ModuleList(nn.Conv2d(*pair, 3, *step) for pair, step in zip(channels, steps, strict=True))  # type: ignore[arg-type]
        self.conv_out = zeroed(nn.Conv2d(d, width, 3, padding=1))

    def forward(self, maps: Tensor) -> Tensor:
        for conv in (self.conv_in, *self.blocks):
            maps = functional.silu(conv(maps))
        if self.pooled_size is not None:
            # The published 272x736 weights were trained with this second activation.
            maps = functional.silu(functional.adaptive_avg_pool2d(maps, (self.pooled_size[0], self.pooled_size[1])))
        return self.conv_out(maps)


class GeometryEncoder(nn.Sequential):
    """Each view's projected layout and rays as a feature map. It starts at zero, so a trained model can gain one."""

    def __init__(self, widths: Sequence[int], width: int) -> None:
        inputs = (BOX_CHANNELS + MAP_CHANNELS) * PROJECTION_DETAIL**2 + RAY_CHANNELS
        layers = [nn.Conv2d(inputs, widths[0], 1), nn.SiLU()]
        for pair in pairwise(widths):
            layers += [nn.Conv2d(*pair, 3, padding=1), nn.SiLU()]
        super().__init__(*layers, zeroed(nn.Conv2d(widths[-1], width, 3, padding=1)))

    def forward(self, projections: Tensor, rays: Tensor) -> Tensor:  # type: ignore[override]
        # Five ray channels among hundreds would be slow to gain a say.
        return super().forward(torch.cat([functional.pixel_unshuffle(projections, PROJECTION_DETAIL), 4 * rays], dim=1))
