"""Rays through a volume of logits (z, y, x): where they end, and the two losses that teach it."""

import math
from dataclasses import dataclass

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from magicbev.heads.bevformer.config import LOW, SPAN

_READINGS, _BLOCK = 2**20, 4


@dataclass(frozen=True, eq=False)
class Volume:
    """Points go in and come out in metres, in the BEV's frame. In between they are in voxels."""

    logits: Tensor
    step: float
    fades: bool
    """In the published weights, logits fade to zero over the outer half voxel, where they can beat negative ones."""

    def ranges(self, origin: Tensor, directions: Tensor) -> Tensor:
        """(N,) metres to the largest logit along each ray."""
        start, scaled = self._voxels(origin), directions * self._per_metre
        stretch = scaled.norm(dim=1, keepdim=True)
        unit = scaled / stretch
        # Most rays leave through the floor long before the side, so those of like length go together.
        exits = (torch.where(unit > 0, self._sides + 0.5 - start, start + 0.5) / unit.abs()).amin(dim=1)
        ranges, order = torch.empty_like(exits), exits.argsort()
        for rows in order.split(_READINGS // len(self._distances())) if len(order) else ():
            distances = self._distances(float(exits[rows[-1]]))
            logits = self._read(start + unit[rows, None] * distances[:, None], self.fades)
            ranges[rows] = distances[logits.argmax(dim=1)]
        return ranges / stretch[:, 0]

    def ray_losses(self, origin: Tensor, points: Tensor) -> Tensor:
        """For each return inside the volume, the cross-entropy of its place against the steps along its ray."""
        start, ends = self._voxels(origin), self._voxels(points)
        ends = ends[((ends > 0) & (ends < self._sides)).all(dim=1)]
        places = start + functional.normalize(ends - start, dim=1)[:, None] * self._distances()[:, None]
        return -self._read(torch.cat([ends[:, None], places], dim=1)).log_softmax(dim=1)[:, 0]

    def dense_loss(self, origin: Tensor, points: Tensor, along_returns: bool, noise: bool = True) -> Tensor:
        """The Chamfer distance from the returns to a draw along rays in all directions, or along their own."""
        start, ends = self._voxels(origin), self._voxels(points)
        ends = ends[((ends > 0) & (ends < self._sides - 1)).all(dim=1)] - start
        if not len(ends):
            return 0 * self.logits.sum()
        counts = [max(side // _BLOCK, 1) for side in self.logits.shape[::-1]]
        blocks = torch.cartesian_prod(*((torch.arange(n, device=start.device) + 0.5) / n for n in counts)) * self._sides
        unit, distances = functional.normalize(ends if along_returns else blocks - start, dim=1), self._distances()
        logits = self._read(start + unit[:, None] * distances[:, None])
        gumbel = -torch.empty_like(logits).exponential_().log() if noise else 0
        drawn = distances[(logits + gumbel).argmax(dim=1), None]
        # The draw has no gradient, so the chance of ending further away carries one for it.
        beyond = (logits.softmax(dim=1) * (distances > drawn)).sum(dim=1, keepdim=True)
        cloud = unit * drawn * (1 + beyond - beyond.detach())
        return 0.01 * (_nearest_squares(cloud, ends) + _nearest_squares(ends, cloud)) / 2

    @property
    def _sides(self) -> Tensor:
        return self.logits.new_tensor(self.logits.shape[::-1])

    @property
    def _per_metre(self) -> Tensor:
        return self._sides / self.logits.new_tensor(SPAN)

    def _voxels(self, points: Tensor) -> Tensor:
        return (points - points.new_tensor(LOW)) * self._per_metre

    def _distances(self, most: float | None = None) -> Tensor:
        """By default as far as the corners, from an origin up to a tenth of the side off the centre."""
        most = 0.82 * self.logits.shape[-1] if most is None else most
        return (torch.arange(max(math.ceil(most / self.step), 1), device=self.logits.device) + 0.5) * self.step

    def _read(self, places: Tensor, margin: bool = False) -> Tensor:
        """(N, K) trilinear readings; very low outside the volume and its `margin` of half a voxel."""
        grid = places * (2 / self._sides) - 1
        inside = (grid.abs() < 1 + margin / self._sides).all(dim=-1)
        padding = "zeros" if self.fades else "border"
        logits = functional.grid_sample(
            self.logits[None, None], grid[inside][None, None, None], "bilinear", padding, False
        )
        return grid.new_full(inside.shape, -1e9).masked_scatter(inside, logits)


def _nearest_squares(points: Tensor, others: Tensor) -> Tensor:
    nearest = KDTree(others.detach().cpu().numpy()).query(points.detach().nan_to_num().cpu().numpy())[1]
    return (points - others[torch.from_numpy(nearest)]).square().sum(dim=1).mean()
