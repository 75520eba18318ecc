"""The one ray caster: images, LiDAR, projected layouts and visibility all come from it, on the CPU or a GPU.

Rays are grouped into square tiles. A tile is tested only against the solids that its cone can touch, so the cost
follows the area that solids cover, not rays times solids.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.scene.boxes import Boxes
from magicbev.scene.rig import Rig

_TILE = 8
_CPU_CHUNK = 2048  # tile-solid pairs whose temporaries stay in the cache
_MISS = 0x7F800000 << 32  # the bits of an infinite distance, in the upper half of a hit's key


class Shape(IntEnum):
    """A solid within the cube from -1 to 1."""

    BOX = 0
    BALL = 1
    CYLINDER = 2  # along z


ROUND_AXES = torch.tensor([[0.0, 0, 0], [1, 1, 1], [1, 1, 0]])
"""Per shape, the axes whose squares sum to 1 on its curved surface."""


@dataclass(frozen=True, eq=False)
class Solids:
    """N shapes, each placed by `center + axes @ point`."""

    centers: Tensor
    axes: Tensor
    shapes: Tensor

    @classmethod
    def of(cls, centers: np.ndarray, axes: np.ndarray, shapes: np.ndarray, device: torch.device | str) -> "Solids":
        """Solids from (N, 3), (N, 3, 3) and (N,) arrays."""
        floats = (torch.tensor(values, dtype=torch.float32, device=device) for values in (centers, axes))
        return cls(next(floats), next(floats), torch.tensor(shapes, dtype=torch.int64, device=device))

    @classmethod
    def cuboids(cls, boxes: Boxes, device: torch.device | str = "cpu") -> "Solids":
        """The boxes themselves."""
        return cls.of(boxes.centers, boxes.half_axes, np.full(len(boxes), Shape.BOX), device)

    def __len__(self) -> int:
        return len(self.centers)

    def __add__(self, other: "Solids") -> "Solids":
        pairs = ((self.centers, other.centers), (self.axes, other.axes), (self.shapes, other.shapes))
        return Solids(*(torch.cat(pair) for pair in pairs))

    @cached_property
    def inverse_axes(self) -> Tensor:
        """(N, 3, 3), which take a direction to each solid's own cube."""
        return torch.linalg.inv(self.axes)


@dataclass(frozen=True, eq=False)
class Rays:
    """A grid of rays from each of S sensors: `origins` (S, 3) and unit `directions` (3, S, H, W)."""

    origins: Tensor
    directions: Tensor

    @classmethod
    def from_rig(cls, rig: Rig, size: tuple[int, int], device: torch.device | str = "cpu") -> "Rays":
        """Rays through the centres of a grid of `size` that spans each camera's image."""
        rows, columns = ((torch.arange(count, device=device) + 0.5) / count for count in size)
        grid = torch.stack([*torch.meshgrid(columns, rows, indexing="xy"), torch.ones(size, device=device)])
        extent = np.column_stack([rig.image_sizes[:, ::-1], np.ones(len(rig))])
        ego_from_grid = rig.ego_from_camera[:, :3, :3] @ np.linalg.inv(rig.intrinsics) * extent[:, None]
        directions = torch.einsum("sij,jhw->ishw", grid.new_tensor(ego_from_grid), grid).contiguous()
        return cls(grid.new_tensor(rig.ego_from_camera[:, :3, 3]), directions / _length(directions))

    @cached_property
    def ground_distance(self) -> Tensor:
        """(S, H, W) along each ray to the plane z = 0; infinite for rays that never reach it."""
        distance = -self.origins[:, 2, None, None] / self.directions[2]
        return distance.where(distance > 0, torch.inf)

    def points(self, distance: Tensor) -> Tensor:
        """(3, S, H, W) positions at `distance` along each ray."""
        return torch.addcmul(self.origins.T[:, :, None, None], self.directions, distance)

    @cached_property
    def _tiles(self) -> tuple[Tensor, Tensor, Tensor]:
        """Directions (3, S * T, 64), and each tile's cone: its axis (S, T, 3) and half angle (S, T)."""
        _, sensors, height, width = self.directions.shape
        padded = functional.pad(self.directions, (0, -width % _TILE, 0, -height % _TILE), mode="replicate")
        tiles = padded.unfold(2, _TILE, _TILE).unfold(3, _TILE, _TILE).reshape(3, -1, _TILE**2)
        axis = tiles.sum(dim=-1)
        axis = axis / _length(axis)
        angle = 2 * (_length(tiles - axis[..., None]).amax(dim=-1) / 2).clamp(max=1).asin() + 1e-3
        return tiles, axis.T.reshape(sensors, -1, 3), angle.view(sensors, -1)


@dataclass(frozen=True, eq=False)
class Hits:
    """The nearest solid along each ray. The ground plays no part, and a sensor inside a solid sees through it."""

    distance: Tensor
    """(S, H, W), infinite for a miss."""
    solid: Tensor
    """(S, H, W), -1 for a miss."""
    coverage: Tensor
    """(N,) how many rays each solid would stop if it stood alone."""


def cast(rays: Rays, solids: Solids) -> Hits:
    """Find the nearest solid along every ray."""
    tiles = rays._tiles[0]
    tile, solid, origins = _candidates(rays, solids)
    # A positive float's bits sort as it does, so one integer minimum finds the nearest hit and whose it is.
    keys = torch.full(tiles.shape[1:], _MISS, device=tiles.device)
    coverage = torch.zeros(len(solids), device=tiles.device)
    round_axes = ROUND_AXES.to(tiles.device)[solids.shapes]
    curved = solids.shapes[solid] != Shape.BOX
    for is_curved in (False, True):
        for pairs in (curved == is_curved).nonzero()[:, 0].split(_CPU_CHUNK if tiles.is_cpu else 2**18):
            at, which = tile[pairs], solid[pairs]
            origin = origins[pairs].T[..., None]
            direction = _turn(solids.inverse_axes[which].permute(1, 2, 0)[..., None], tiles.index_select(1, at))
            near, far = _cube_interval(origin, direction)
            if is_curved:
                enter, leave = _quadric_interval(origin, direction, round_axes[which].T[..., None])
                near, far = torch.maximum(near, enter), torch.minimum(far, leave)
            hit = (near < far) & (near > 0)
            coverage.index_add_(0, which, hit.sum(dim=1, dtype=coverage.dtype))
            key = near.where(hit, torch.inf).view(torch.int32).long().mul_(2**32).add_(which[:, None])
            keys.scatter_reduce_(0, at[:, None].expand_as(key), key, "amin")

    _, sensors, height, width = rays.directions.shape
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    keys = keys.view(sensors, rows, columns, _TILE, _TILE).transpose(2, 3).reshape(sensors, rows * _TILE, -1)
    keys = keys[:, :height, :width]
    return Hits((keys >> 32).int().view(torch.float32), (keys & 0xFFFFFFFF).where(keys < _MISS, -1), coverage)


def local_points(solids: Solids, solid: Tensor, points: Tensor) -> Tensor:
    """Points (3, M), each in the cube of its own solid (M,)."""
    inverse = solids.inverse_axes.flatten(1).T.contiguous().index_select(1, solid).view(3, 3, -1)
    return _turn(inverse, points - solids.centers.T.contiguous().index_select(1, solid))


def normals(solids: Solids, solid: Tensor, local: Tensor) -> Tensor:
    """Unit normals (3, M) at surface points given by `local_points`."""
    round_axes = ROUND_AXES.to(local.device)[solids.shapes].T.contiguous().index_select(1, solid)
    flat, curved = (local * (1 - round_axes)).abs(), local * round_axes
    radius = _length(curved)
    nearest = torch.maximum(flat.amax(dim=0), radius)
    normal = local * (flat == nearest) + curved * (radius == nearest)
    transposed = solids.inverse_axes.mT.flatten(1).T.contiguous().index_select(1, solid).view(3, 3, -1)
    normal = _turn(transposed, normal)
    return normal / _length(normal)


def _candidates(rays: Rays, solids: Solids) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles and solids that may meet, and each pair's ray origin in the solid's cube."""
    _, axis, angle = rays._tiles
    offset = solids.centers - rays.origins[:, None]
    distance = offset.norm(dim=-1).clamp(min=1e-6)
    # Reaches every corner of a sheared solid too.
    radius = (solids.axes.mT @ solids.axes).abs().sum(dim=(1, 2)).sqrt()
    spread = (radius / distance).clamp(max=1).asin()

    # The cones of a tile and of a bounding sphere overlap when cos(between) > cos(angle + spread): one product.
    left = torch.cat([axis, -angle.cos()[..., None], angle.sin()[..., None]], dim=-1)
    right = torch.cat([offset / distance[..., None], spread.cos()[..., None], spread.sin()[..., None]], dim=-1)
    right = right.where((radius < distance)[..., None], right.new_tensor([0, 0, 0, 0, 1]))
    sensor, tile, solid = (left @ right.mT > 0).nonzero().unbind(dim=1)

    # Spheres fit walls badly, so also pass the tile's axis through the cube, grown by the cone's width.
    inverse = solids.inverse_axes[solid]
    origins = (inverse * -offset[sensor, solid, None]).sum(dim=-1)
    directions = (inverse * axis[sensor, tile, None]).sum(dim=-1)
    margin = angle[sensor, tile] * (distance + radius)[sensor, solid]
    grown = 1 + margin[:, None] * solids.inverse_axes.norm(dim=-1)[solid]
    near, far = _cube_interval((origins / grown).T, (directions / grown).T)
    keep = ((near <= far) & (far > 0)).nonzero()[:, 0]
    return (sensor * axis.shape[1] + tile)[keep], solid[keep], origins[keep]


def _cube_interval(origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Where rays (3, ...) enter and leave the cube."""
    step = (direction + 1e-20).reciprocal_()
    middle = step * -origin
    step.abs_()
    return (middle - step).amax(dim=0), middle.add_(step).amin(dim=0)


def _quadric_interval(origin: Tensor, direction: Tensor, round_axes: Tensor) -> tuple[Tensor, Tensor]:
    """Where rays (3, ...) enter and leave a ball or an endless cylinder; NaN for a miss."""
    origin, direction = origin * round_axes, direction * round_axes
    speed = direction.square().sum(dim=0) + 1e-12
    closest = -(origin * direction).sum(dim=0) / speed
    half = ((1 - torch.addcmul(origin, direction, closest).square().sum(dim=0)) / speed).sqrt()
    return closest - half, closest + half


def _turn(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Matrices (3, 3, ...) times vectors (3, ...). Far faster than a batched product of such small ones."""
    return (matrices[:, 0] * vectors[0]).addcmul_(matrices[:, 1], vectors[1]).addcmul_(matrices[:, 2], vectors[2])


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(dim=0).sqrt()
