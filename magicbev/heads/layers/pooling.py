"""Lift-splat by BEVPoolv2: a cell is the sum of depth times context over its points. The product is never built."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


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
        depths = key_from_pixel.new_tensor(np.arange(*self.depths))[:, None, None, None]
        return self.rays(key_from_pixel)[:, None] * depths + key_from_pixel[:, None, None, None, :, 3]

    def rays(self, key_from_pixel: Tensor) -> Tensor:
        """(V, h, w, 3) the step along each feature's ray for a metre of depth."""
        v, u = (
            np.linspace(0, pixels - 1, count) if self.as_bevdet else (np.arange(count) + 0.5) * pixels / count
            for pixels, count in zip(self.input_size, self.feature_size, strict=True)
        )
        pixels = key_from_pixel.new_tensor(np.stack([*np.meshgrid(u, v), np.ones(self.feature_size)], axis=-1))
        return pixels @ key_from_pixel[:, None, :, :3].mT

    def indices(self, key_from_pixel: np.ndarray, device: torch.device) -> "PoolIndices":
        """The pooling indices of a calibration. Those of the last few are kept."""
        return _indices(self, key_from_pixel.astype(np.float64).tobytes(), device)


@dataclass(frozen=True, eq=False)
class PoolIndices:
    """The points within the grid, sorted by cell: where their depths and features are, and where each cell starts."""

    depth: Tensor
    feature: Tensor
    starts: Tensor


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _indices(frustum: Frustum, calibration: bytes, device: torch.device) -> PoolIndices:
    matrices = torch.tensor(np.frombuffer(calibration).reshape(-1, 3, 4), device=device)
    (bottom, top), cells = frustum.heights, frustum.cells
    # In cells, so that the many points need no more arithmetic.
    matrices[:, :, 3] -= matrices.new_tensor([-frustum.reach, -frustum.reach, bottom])
    matrices /= matrices.new_tensor([frustum.cell, frustum.cell, top - bottom])[:, None]
    points = frustum.points(matrices).view(-1, 3)
    x, y, z = (points if frustum.as_bevdet else points.floor_()).int().unbind(dim=1)
    kept = ((z == 0) & (x >= 0) & (x < cells) & (y >= 0) & (y < cells)).nonzero()[:, 0]
    cell, order = (y[kept] * cells + x[kept]).sort(stable=True)
    depth, area = kept[order], frustum.feature_size[0] * frustum.feature_size[1]
    feature = depth // (frustum.bins * area) * area + depth % area
    return PoolIndices(
        depth, feature, torch.searchsorted(cell, torch.arange(cells**2, dtype=cell.dtype, device=device))
    )


def pool(depth: Tensor, context: Tensor, indices: PoolIndices) -> Tensor:
    """(C, cells in y, cells in x) in float32, from one scene's depths (V, D, h, w) and context (V, C, h, w)."""
    table = context.float().permute(0, 2, 3, 1).flatten(0, 2)
    weights = depth.float().flatten().index_select(0, indices.depth)
    pooled = functional.embedding_bag(indices.feature, table, indices.starts, mode="sum", per_sample_weights=weights)
    return pooled.unflatten(0, (round(len(pooled) ** 0.5), -1)).permute(2, 0, 1)
