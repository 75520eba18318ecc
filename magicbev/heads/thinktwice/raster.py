"""The true layout as pictures: from above for the teacher, and by LiDAR point for the cameras."""

import cv2
import numpy as np
import torch
from torch import Tensor

from magicbev.heads.bevdet.losses import patch_depths
from magicbev.heads.bevdet.views import Geometry
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.scene import MAP_LAYERS, Scene, frames, sensing
from magicbev.scene.classes import VEHICLES

CHANNELS = ("road", "crossing", "divider", "vehicle", "other", "velocity x", "velocity y")
IMAGE_CLASSES = ("background", "road", "vehicle", "other")
_LAYERS = (("drivable_area",), ("ped_crossing", "stop_line"), ("road_divider", "lane_divider"))
_FINE, _SPEED, _BITS = 3, 5.0, 4


def raster(scene: Scene, config: ThinkTwiceConfig) -> np.ndarray:
    """(7, y, x) how much of each cell is what, and the velocity there. A small object is drawn as a cell and a half."""
    reach, cell, side = config.reach, config.cell / _FINE, _FINE * config.cells
    centred = config.ego_from_grid @ frames.planar_pose(cell / 2, cell / 2, 0)
    masks, canvas = scene.bev_map.rasterize(reach, cell, centred), np.zeros((len(CHANNELS), side, side), np.float32)
    for own, names in zip(canvas, _LAYERS, strict=False):
        own[:] = masks[[MAP_LAYERS.index(name) for name in names]].max(axis=0).T
    boxes = scene.boxes
    centres, spread = boxes.centers[:, None, :2], np.maximum(1.5 * config.cell / boxes.sizes[:, :2].max(axis=1), 1)
    outlines = centres + (boxes.footprints - centres) * spread[:, None, None] - centred[:2, 3]
    for outline, label, velocity in zip(outlines, boxes.labels, np.nan_to_num(boxes.velocities), strict=True):
        corners = ((outline + reach) / cell * 2**_BITS).astype(np.int32, order="C")
        for channel, value in zip((3 if label in VEHICLES else 4, 5, 6), (1, *velocity / _SPEED), strict=True):
            cv2.fillConvexPoly(canvas[channel], corners, float(value), cv2.LINE_8, _BITS)
    return np.array([cv2.resize(own, (config.cells,) * 2, interpolation=cv2.INTER_AREA) for own in canvas], np.float16)


def mirrored(rasters: np.ndarray) -> np.ndarray:
    """(..., 7, y, x) with left and right swapped."""
    return rasters[..., ::-1, :] * np.array([1, 1, 1, 1, 1, 1, -1], rasters.dtype)[:, None, None]


def image_targets(scene: Scene, geometry: Geometry, config: ThinkTwiceConfig) -> tuple[Tensor, Tensor]:
    """(V, h, w) the depth and the class of the nearest return in each feature's patch. Without one the class is -1."""
    points, boxes = sensing.returns(scene)[0], scene.boxes
    cells = ((points[:, :2] + 50) / 0.5).round().astype(int).clip(0, 199)
    classes = ((scene.bev_map.rasterize()[0, cells[:, 0], cells[:, 1]] > 0) & (points[:, 2] < 0.3)).astype(int)
    for number, own in ((3, boxes), (2, boxes[np.isin(boxes.labels, VEHICLES)])):
        classes[sensing.within(own, points)] = number
    world, size = frames.transform(scene.world_from_ego, points), config.bevdet.input_size
    maps = [geometry.depth_map(world[classes == number], size) for number in range(len(IMAGE_CLASSES))]
    depths, nearest = torch.stack([patch_depths(each, config.bevdet) for each in maps]).min(dim=0)
    return depths, nearest.where(depths < 1e4, -1)
