"""ViDAR's latent rendering: each cell's features become its ray's, weighted by the chance that the ray ends there."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from magicbev.heads.bevformer.config import EncoderConfig
from magicbev.heads.layers.deformable import cell_centres, weighted_readings

_MOST_STEPS, _CPU_READINGS, _GPU_READINGS = 256, 2**16, 2**21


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
        chunks = centres.split((_CPU_READINGS if tokens.is_cpu else _GPU_READINGS) // steps)
        logits = self.occupancy(tokens).float()
        passes = [checkpoint(_passing, -logits, each, distances, use_reentrant=False) for each in chunks]
        ends = logits.sigmoid() * torch.cat(passes)
        maps = torch.cat([ends, self.reduce(tokens).float()], dim=1)
        means = torch.cat([checkpoint(_ray_means, maps, each, distances, use_reentrant=False) for each in chunks])
        rendered = (self.expand(means).unflatten(1, (ends.shape[1], -1)) * ends[..., None]).flatten(1)
        return tokens + rendered if self.residual else rendered


def _along(maps: Tensor, centres: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Readings (cells, steps, C) of maps (N, C) along each cell's ray, and their places."""
    places, side = functional.normalize(centres, dim=1)[:, None] * distances[:, None], math.isqrt(len(maps))
    shares = (places[:, :, None, None] + 1) / 2
    return weighted_readings(maps[:, None], [(side, side)], shares, torch.ones_like(shares[..., 0])), places


def _passing(logits: Tensor, centres: Tensor, distances: Tensor) -> Tensor:
    """(cells, groups) the chance that a ray gets as far as its cell, from the logits of being free."""
    nearer = (distances < centres.norm(dim=1, keepdim=True))[..., None]
    return functional.logsigmoid(_along(logits, centres, distances)[0]).mul(nearer).sum(dim=1).exp()


def _ray_means(maps: Tensor, centres: Tensor, distances: Tensor) -> Tensor:
    readings, places = _along(maps, centres, distances)
    ends, features = readings.chunk(2, dim=-1)
    ends = ends * (places.abs() < 1).all(dim=-1, keepdim=True)
    return (ends * features).sum(dim=1) / (ends.sum(dim=1) + 1e-3)
