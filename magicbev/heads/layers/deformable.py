"""Multi-scale deformable attention in plain PyTorch.

A bilinear reading is a weighted sum of four rows of the map, so a head's whole answer is one bag of `embedding_bag`.
The single readings are never built, and the indices are made a chunk of queries at a time.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Sizes

Shapes = Sequence[tuple[int, int]]
"""The height and width of each map, whose cells follow one another in a memory."""

_CPU_READINGS, _GPU_READINGS, _KEPT_READINGS = 2**17, 2**23, 2**21


def weighted_readings(values: Tensor, shapes: Shapes, places: Tensor, weights: Tensor) -> Tensor:
    """(Q, heads, C) in float32: sums of bilinear readings, which are zero outside a map.

    Args:
        values: (N, heads, C), or (N, 1, C) for all heads.
        places: (Q, heads, maps, points, 2), x and y from 0 to 1.
        weights: (Q, heads, maps, points).
    """
    values, each = values.float().contiguous(), math.prod(weights.shape[1:])
    rows = [(h, w, sum(math.prod(s) for s in shapes[:i])) for i, (h, w) in enumerate(shapes)]
    table = sent(rows, values.device).int().T[..., None].expand(3, *weights.shape[2:])
    size = (_CPU_READINGS if values.is_cpu else _GPU_READINGS) // each + 1
    chunks = zip(places.float().split(size), weights.float().split(size), strict=True)
    if torch.is_grad_enabled() and weights.numel() > _KEPT_READINGS:
        return torch.cat([checkpoint(_read, values, table, *chunk, use_reentrant=False) for chunk in chunks])
    parts = [_read(values, table, *chunk) for chunk in chunks]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _read(values: Tensor, table: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    (heights, widths, starts), heads = table.flatten(1), values.shape[1]
    places, weights = places.flatten(2, 3), weights.flatten(2)
    columns, rows = _neighbours(places[..., 0], widths), _neighbours(places[..., 1], heights)
    first = starts * heads + torch.arange(heads, dtype=torch.int32, device=values.device)[:, None]
    columns = [(cell * heads + first, share * weights) for cell, share in columns]
    rows = [(cell * (widths * heads), share) for cell, share in rows]
    indices = torch.cat([row + column for row, _ in rows for column, _ in columns], dim=-1).flatten(0, 1)
    shares = torch.cat([down * across for _, down in rows for _, across in columns], dim=-1).flatten(0, 1)
    sums = functional.embedding_bag(indices, values.flatten(0, 1), mode="sum", per_sample_weights=shares)
    return sums.view(*weights.shape[:2], values.shape[-1])


def _neighbours(places: Tensor, sides: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the two cells around each place and their shares."""
    last = sides - 1.0
    places = (places * sides - 0.5).nan_to_num(-2)
    before = places.detach().floor()
    pairs = (before, 1 - (places - before)), (before + 1, places - before)
    inside = [cell.clamp(min=0).minimum(last) for cell, _ in pairs]
    return [(kept.int(), share * (kept == cell)) for kept, (cell, share) in zip(inside, pairs, strict=True)]


class DeformableAttention(nn.Module):
    """Each query reads a few places near its reference, in each of `maps` maps."""

    def __init__(self, sizes: Sizes, maps: int = 1, points: int = 4, query_width: int | None = None) -> None:
        super().__init__()
        width, self.layout = sizes.width, (sizes.heads, maps, points)
        self.offsets = nn.Linear(query_width or width, 2 * math.prod(self.layout))
        self.weights = nn.Linear(query_width or width, math.prod(self.layout))
        self.value = nn.Linear(width, width)
        self.output: nn.Module = nn.Linear(width, width)
        # Each head starts with its points in a row, in a direction of its own.
        angles = torch.arange(sizes.heads) * 2 * math.pi / sizes.heads
        rows = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, None, None] * torch.arange(points)[:, None]
        self.offsets.bias.data.copy_(rows.expand(*self.layout, 2).flatten())
        for zero in (self.offsets.weight, self.weights.weight, self.weights.bias):
            nn.init.zeros_(zero)

    def forward(
        self, tokens: Tensor, references: Tensor, position: Tensor | float = 0, memory: Tensor | None = None
    ) -> Tensor:
        """Into one square map, by default the tokens. References are places (Q, 2), or boxes (Q, 4) with a size."""
        memory = tokens if memory is None else memory
        side = math.isqrt(len(memory))
        return self.output(self.read(memory, [(side, side)], *self.places(tokens + position, references, side)))

    def places(self, queries: Tensor, references: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Where the queries read in a square map, and with what weights."""
        (offsets, weights), references = self.aim(queries), references[:, None, None, None]
        scale = references[..., 2:] / (2 * self.layout[-1]) if references.shape[-1] == 4 else 1 / side
        return references[..., :2] + offsets * scale, weights

    def aim(self, queries: Tensor, by_map: bool = False) -> tuple[Tensor, Tensor]:
        """Offsets in cells (Q, heads, maps, points, 2), and weights that sum to 1 for each head, or each map."""
        weights = self.weights(queries).float().unflatten(1, self.layout)
        weights = weights.softmax(dim=-1) if by_map else weights.flatten(2).softmax(dim=-1).view_as(weights)
        return self.offsets(queries).float().unflatten(1, (*self.layout, 2)), weights

    def read(self, memory: Tensor, shapes: Shapes, places: Tensor, weights: Tensor) -> Tensor:
        """(Q, C) from a memory (N, C)."""
        heads = self.layout[0]
        if 4 * heads * len(places) > len(memory) or memory.requires_grad:
            values = self.value(memory).unflatten(1, (heads, -1))
            return weighted_readings(values, shapes, places, weights).flatten(1)
        # A few queries: read first and project after. A channel of ones finds how much of the bias each should get.
        raw = weighted_readings(functional.pad(memory, (0, 1), value=1)[:, None], shapes, places, weights)
        matrix = torch.cat([self.value.weight, self.value.bias[:, None]], dim=1).unflatten(0, (heads, -1))
        return torch.einsum("qhc,hdc->qhd", raw, matrix).flatten(1)


def cell_centres(side: int, device: torch.device) -> Tensor:
    """(side * side, 2) the x and y of a square grid's cells, from 0 to 1, row by row."""
    axis = (torch.arange(side, device=device) + 0.5) / side
    return torch.cartesian_prod(axis, axis).flip(-1)


def as_image(tokens: Tensor) -> Tensor:
    """(1, C, side, side) from a square grid's (N, C)."""
    return tokens.unflatten(0, (1, math.isqrt(len(tokens)), -1)).permute(0, 3, 1, 2)


def as_tokens(image: Tensor) -> Tensor:
    """The inverse of `as_image`."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)
