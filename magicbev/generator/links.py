"""Links: for each latent cell, where another view or the frame before shows the same point of the layout.

Attention has to learn such correspondences, which a small model is slow to do. Links hand it what is there.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from magicbev.generator.attention import zeroed
from magicbev.generator.context import Context
from magicbev.scene.correspondence import Places, Sight, read_stacked, stacked_grid

_OVERLAP_SCENERY = 30.0
# Buildings and trees are not in the layout, so the frame before is also read at these distances along each ray.
_MOTION_SCENERY = (9.0, 14.0, 22.0, 40.0)
MOTION_LINKS = 1 + len(_MOTION_SCENERY)


def overlap_links(sight: Sight) -> Tensor:
    """(V, 1, h, w, 3) to the other views: a position across and down, and the view or -1."""
    return _stacked([sight.in_other_views(_OVERLAP_SCENERY)])


def motion_links(sight: Sight, before: Sight | None) -> Tensor:
    """(V, 5, h, w, 3) to the frame before, if there is one."""
    if before is None:
        return sight.distance.new_full((len(sight.box), MOTION_LINKS, *sight.box.shape[1:], 3), -1)
    return _stacked([sight.at_moment(before, distance) for distance in (None, *_MOTION_SCENERY)])


def _stacked(places: list[Places]) -> Tensor:
    return torch.stack([torch.cat([each.position, each.view[..., None]], dim=-1) for each in places], dim=1)


def sampling_grid(links: Tensor, frames: int, back: int) -> Tensor:
    """Links to the scene `back` before, as grids (R, K * h, w, 2) over all rows stacked into one image."""
    scenes, views, _, height, width, _ = links.shape
    scene = torch.arange(scenes, device=links.device).view(-1, 1, 1, 1, 1)
    position, view = links[..., :2].float(), links[..., 2].float()
    grid = stacked_grid(position, (scene - back) * views + view, scenes * views, (height, width))
    return grid.where(((view >= 0) & (scene % frames >= back))[..., None], -9).view(scenes * views, -1, width, 2)


class LinkEncoder(nn.Sequential):
    """The linked cells' noisy latents, with their noise levels, as a feature map. It starts at zero."""

    def __init__(self, links: int, latent_channels: int, widths: Sequence[int], width: int) -> None:
        layers = [nn.Conv2d((1 + links) * (latent_channels + 2) + width, widths[0], 1), nn.SiLU()]
        for pair in pairwise(widths):
            layers += [nn.Conv2d(*pair, 3, padding=1), nn.SiLU()]
        super().__init__(*layers, zeroed(nn.Conv2d(widths[-1], width, 3, padding=1)))

    def forward(self, hidden: Tensor, sample: Tensor, timestep: Tensor, grid: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        rows, _, height, width = sample.shape
        ones = torch.ones_like(sample[:, :1], dtype=torch.float32)
        own = torch.cat([sample.float(), ones * (1 - timestep.view(-1, 1, 1, 1) / 1000), ones], dim=1)
        found = read_stacked(context.whole(self, own), grid)
        found = found.view(own.shape[1], rows, -1, height, width).transpose(0, 1).flatten(1, 2)
        return super().forward(torch.cat([hidden, own.to(hidden), found.to(hidden)], dim=1))
