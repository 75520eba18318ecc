"""Lift-splat by BEVPoolv2: a cell is the sum of depth times context over its points. The product is never built."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.heads.layers.transfer import sent

_GPU_POINTS = 2**24


@dataclass(frozen=True)
class Frustum:
    """The points that features are lifted to, and the square grid that they fall into."""

    input_size: tuple[int, int]
    feature_size: tuple[int, int]
    depths: tuple[float, float, float]
    """Start, stop and step along the optical axis."""
    reach: float
    cell: float
    heights: tuple[float, float]
    as_bevdet: bool = False
    """Keep two accidents of BEVDet's. Its features stand for pixels spread from edge to edge, not for their patches'
    centres. And it rounds cells towards zero, which doubles the first row and column, and the range of heights."""

    @property
    def bins(self) -> int:
        """The number of depths."""
        return len(np.arange(*self.depths))

    @property
    def cells(self) -> int:
        """To a side of the grid."""
        return round(2 * self.reach / self.cell)

    def points(self, key_from_pixel: Tensor) -> Tensor:
        """(V, D, h, w, 3) from each view's (3, 4) matrix, which takes (u * depth, v * depth, depth, 1) to the grid."""
        depths = sent(np.arange(*self.depths), key_from_pixel)[:, None, None, None]
        return self.rays(key_from_pixel)[:, None] * depths + key_from_pixel[:, None, None, None, :, 3]

    def rays(self, key_from_pixel: Tensor) -> Tensor:
        """(V, h, w, 3) the step along each feature's ray for a metre of depth."""
        v, u = (
            np.linspace(0, pixels - 1, count) if self.as_bevdet else (np.arange(count) + 0.5) * pixels / count
            for pixels, count in zip(self.input_size, self.feature_size, strict=True)
        )
        pixels = sent(np.stack([*np.meshgrid(u, v), np.ones(self.feature_size)], axis=-1), key_from_pixel)
        return pixels @ key_from_pixel[:, None, :, :3].mT

    def indices(self, key_from_pixel: np.ndarray, device: torch.device) -> "PoolIndices":
        """The pooling indices of one scene's calibration. Those of the last few are kept."""
        return _indices(self, key_from_pixel.astype(np.float64).tobytes(), device)

    def batch_indices(self, key_from_pixel: Tensor, owners: Tensor, scenes: int) -> "PoolIndices":
        """The pooling indices of views (N, 3, 4) that each belong to one of `scenes` grids."""
        (bottom, top), area = self.heights, self.feature_size[0] * self.feature_size[1]
        corner, sides = sent([[-self.reach, -self.reach, bottom], [self.cell, self.cell, top - bottom]], key_from_pixel)
        # In cells, so that the many points need no more arithmetic; and on a CPU a view at a time, to spare memory.
        matrices = (key_from_pixel - functional.pad(corner[:, None], (3, 0))) / sides[:, None]
        views = 1 if matrices.is_cpu else _GPU_POINTS // (self.bins * area) + 1
        cells = torch.cat([self._cells(*pair) for pair in zip(matrices.split(views), owners.split(views), strict=True)])
        every = torch.arange(scenes * self.cells**2, dtype=cells.dtype, device=cells.device)
        points, cells, inside = (_inside if cells.is_cpu else _all)(cells, len(every))
        cells, order = cells.sort(stable=True)
        depth, inside = points[order], None if inside is None else inside[order]
        feature = depth // (self.bins * area) * area + depth % area
        return PoolIndices(depth, feature, torch.searchsorted(cells, every), self.cells, inside)

    def _cells(self, cells_from_pixel: Tensor, owners: Tensor) -> Tensor:
        """Each point's flat cell among all scenes', or -1."""
        points, side = self.points(cells_from_pixel).flatten(1, 3), self.cells
        x, y, z = (points if self.as_bevdet else points.floor_()).int().unbind(dim=-1)
        inside = (z == 0) & (x >= 0) & (x < side) & (y >= 0) & (y < side)
        return ((owners.int()[:, None] * side + y) * side + x).where(inside, -1).flatten()


def _inside(cells: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor | None]:
    points = (cells >= 0).nonzero()[:, 0]
    return points, cells[points], None


def _all(cells: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Counting those inside would make the host wait for a GPU. So the rest are spread out, and get no weight."""
    points, inside = torch.arange(len(cells), device=cells.device), cells >= 0
    return points, cells.where(inside, (points % total).to(cells)), inside


@dataclass(frozen=True, eq=False)
class PoolIndices:
    """The points, sorted by cell: where their depths and features are, and where each cell starts."""

    depth: Tensor
    feature: Tensor
    starts: Tensor
    side: int
    inside: Tensor | None
    """Which of them count, unless all do."""


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _indices(frustum: Frustum, calibration: bytes, device: torch.device) -> PoolIndices:
    matrices = sent(np.frombuffer(calibration).reshape(-1, 3, 4), device)
    return frustum.batch_indices(matrices, matrices.new_zeros(len(matrices), dtype=torch.long), 1)


def pool(depth: Tensor, context: Tensor, indices: PoolIndices) -> Tensor:
    """(B, C, cells in y, cells in x) in float32, from the views' depths (N, D, h, w) and context (N, C, h, w)."""
    table = context.float().permute(0, 2, 3, 1).flatten(0, 2)
    weights = depth.float().flatten().index_select(0, indices.depth)
    weights = weights if indices.inside is None else weights * indices.inside
    pooled = functional.embedding_bag(indices.feature, table, indices.starts, mode="sum", per_sample_weights=weights)
    return pooled.unflatten(0, (-1, indices.side, indices.side)).permute(0, 3, 1, 2)
