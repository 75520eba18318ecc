"""ViDAR's latent rendering: each cell's features become its ray's, weighted by the chance that the ray ends there."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from magicbev.heads.bevformer.config import EncoderConfig
from magicbev.heads.layers.deformable import as_image, cell_centres

_MOST_STEPS, _READINGS = 256, 2**19


class LatentRendering(nn.Module):
    """Rays run from the grid's centre through each cell. Each group of channels has an occupancy of its own."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.step, groups = config.latent_step, config.latent_groups
        self.occupancy, self.reduce = (nn.Linear(config.width, groups) for _ in range(2))
        self.expand = nn.Linear(groups, config.width)
        # The published weights lose the cell's own features here. Ours keep them, and start with rays that go far.
        self.residual = config.convention == "magicbev"
        nn.init.constant_(self.occupancy.bias, -3)

    def forward(self, tokens: Tensor) -> Tensor:
        side = math.isqrt(len(tokens))
        centres = 2 * cell_centres(side, tokens.device) - 1
        steps = min(_MOST_STEPS, math.ceil(side / math.sqrt(2) / self.step))
        distances = (torch.arange(steps, device=tokens.device) + 0.5) * (2 * self.step / side)
        chunks, logits = centres.split(_READINGS // steps), self.occupancy(tokens).float()
        passes = [checkpoint(_passing, as_image(logits), each, distances, use_reentrant=False) for each in chunks]
        ends = logits.sigmoid() * torch.cat(passes)
        maps = as_image(torch.cat([ends, self.reduce(tokens).float()], dim=1))
        means = torch.cat([checkpoint(_ray_means, maps, each, distances, use_reentrant=False) for each in chunks])
        rendered = (self.expand(means).unflatten(1, (ends.shape[1], -1)) * ends[..., None]).flatten(1)
        return tokens + rendered if self.residual else rendered


def _along(maps: Tensor, centres: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Readings (C, cells, steps) along each cell's ray, and their places."""
    places = functional.normalize(centres, dim=1)[:, None] * distances[:, None]
    return functional.grid_sample(maps.contiguous(), places[None], align_corners=False)[0], places


def _passing(logits: Tensor, centres: Tensor, distances: Tensor) -> Tensor:
    """(cells, groups) the chance that a ray gets as far as its cell."""
    nearer = distances < centres.norm(dim=1, keepdim=True)
    return (functional.logsigmoid(-_along(logits, centres, distances)[0]) * nearer).sum(dim=-1).exp().T


def _ray_means(maps: Tensor, centres: Tensor, distances: Tensor) -> Tensor:
    readings, places = _along(maps, centres, distances)
    ends, features = readings.chunk(2)
    ends = ends * (places.abs() < 1).all(dim=-1)
    return ((ends * features).sum(dim=-1) / (ends.sum(dim=-1) + 1e-3)).T
