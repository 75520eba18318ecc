"""A layout as each camera sees it: cuboids and map layers, never an object's shape or colour."""

import torch
from torch import Tensor

from magicbev.scene.bev_map import MAP_LAYERS, BevMap
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import CLASSES
from magicbev.scene.raycast import Rays, Solids, cast, local_points

BOX_CHANNELS = len(CLASSES) + 6
MAP_CHANNELS = len(MAP_LAYERS)
RAY_CHANNELS = 5
_MAP_REACH, _MAP_CELL = 64.0, 0.125


def project_boxes(boxes: Boxes, rays: Rays) -> Tensor:
    """(V, 16, H, W) in -1..1, and zero where no box is.

    Of the nearest cuboid along each ray: its class (one of ten), the point within it (3), its nearness, and the cosine
    and sine of its heading against the ray's.
    """
    solids = Solids.cuboids(boxes, rays.origins.device)
    hits = cast(rays, solids)
    view, row, column = (hits.solid >= 0).nonzero().unbind(dim=1)
    box, distance, direction = (grid[..., view, row, column] for grid in (hits.solid, hits.distance, rays.directions))
    local = local_points(solids, box, rays.origins[view].T + direction * distance)
    turn = distance.new_tensor(boxes.yaws)[box] - torch.atan2(direction[1], direction[0])
    classes = torch.eye(len(CLASSES), device=box.device)[box.new_tensor(boxes.labels)[box]]
    picture = distance.new_zeros(len(rays.origins), BOX_CHANNELS, *hits.solid.shape[1:])
    values = [*local.clamp(-1, 1), _nearness(distance), turn.cos(), turn.sin()]
    picture[view, :, row, column] = torch.cat([classes, torch.stack(values, dim=1)], dim=1)
    return picture


def project_map(bev_map: BevMap, rays: Rays) -> Tensor:
    """(V, 8, H, W) zeros and ones: the layers where each ray meets the ground, whatever stands in the way."""
    raster = torch.from_numpy(bev_map.rasterize(_MAP_REACH, _MAP_CELL)).to(rays.origins.device)
    cells = ((rays.points(rays.ground_distance.clamp(max=1e4))[:2] + _MAP_REACH) / _MAP_CELL).round().long()
    inside = ((cells >= 0) & (cells < raster.shape[-1])).all(dim=0) & rays.ground_distance.isfinite()
    i, j = cells * inside
    return (raster[:, i, j] * inside).transpose(0, 1).float()


def describe_rays(rays: Rays) -> Tensor:
    """(V, 5, H, W) in -1..1: each ray's direction, the nearness of the ground along it, and the camera's height."""
    height = (rays.origins[:, 2, None, None] / 2).tanh().expand_as(rays.ground_distance)
    return torch.stack([*rays.directions, _nearness(rays.ground_distance), height], dim=1)


def _nearness(distance: Tensor) -> Tensor:
    return 10 / (10 + distance)
