"""Boxes drawn over a camera's image, and a layout drawn from above."""

from collections.abc import Sequence
from itertools import combinations, pairwise

import cv2
import numpy as np
from PIL import Image

from magicbev.scene import MAP_LAYERS, Boxes, Rig, Scene
from magicbev.scene.boxes import UNIT_CORNERS

Colour = tuple[int, int, int]

Paths = Sequence[tuple[np.ndarray, Colour]]
"""Lines (N, 2) on the ground."""

BACKGROUND, DETECTED, TRUE, PLANNED = (24, 26, 32), (255, 32, 32), (90, 220, 130), (80, 200, 255)
CLASS_COLOURS = (
    (255, 176, 46),
    (255, 112, 82),
    (222, 226, 70),
    (240, 92, 160),
    (190, 140, 255),
    (235, 235, 235),
    (70, 225, 200),
    (120, 225, 96),
    (84, 176, 255),
    (255, 214, 190),
)
_LAYER_COLOURS = {  # in the order of painting
    "walkway": (52, 62, 62),
    "drivable_area": (70, 75, 88),
    "road_block": (78, 84, 98),
    "carpark_area": (66, 80, 108),
    "ped_crossing": (128, 134, 148),
    "stop_line": (214, 214, 220),
    "lane_divider": (158, 162, 172),
    "road_divider": (206, 178, 86),
}
_EDGES = [pair for pair in combinations(range(8), 2) if np.abs(np.diff(UNIT_CORNERS[list(pair)], axis=0)).sum() == 2]
_NEAR = 0.2
_BITS = 4  # of a pixel's fraction


def draw_boxes(image: Image.Image, boxes: Boxes, cameras: Rig, view: int, colour: Colour | None = None) -> Image.Image:
    """The image with each box's edges, the nearest on top. `cameras` must describe the image."""
    canvas, corners = np.array(image), cameras.project(boxes.corners)[view]
    for index in np.argsort(-corners[..., 2].mean(axis=1)):
        for ends in corners[index, _EDGES]:
            _draw_line(canvas, ends, colour or CLASS_COLOURS[boxes.labels[index]], 1)
    return Image.fromarray(canvas)


def draw_paths(image: Image.Image, paths: Paths, cameras: Rig, view: int) -> Image.Image:
    """The image with those lines on its ground."""
    canvas = np.array(image)
    for points, colour in paths:
        for ends in pairwise(cameras.project(np.c_[points, np.zeros(len(points))])[view]):
            _draw_line(canvas, np.array(ends), colour, 2)
    return Image.fromarray(canvas)


def _draw_line(canvas: np.ndarray, ends: np.ndarray, colour: Colour, thickness: int) -> None:
    """Between two projected points, as far as it is in front of the camera."""
    near, far = ends[np.argsort(ends[:, 2])]
    if far[2] > _NEAR:
        if near[2] < _NEAR:
            near = near + (far - near) * (_NEAR - near[2]) / (far[2] - near[2])
        pixels = np.array([near[:2] / near[2], far[:2] / far[2]]) - 0.5
        cv2.polylines(canvas, [_fixed(pixels)], False, colour, thickness, cv2.LINE_AA, _BITS)


def draw_layout(
    scene: Scene, side: int, found: Boxes | None = None, paths: Paths = (), reach: float | None = None
) -> Image.Image:
    """The map and boxes, and outlines of those `found`, with the ego car in the middle and facing up."""
    fine, reach = 2 * side, reach or (40.0 if found is None else 50.0)
    cell = 2 * reach / fine
    canvas = np.full((fine, fine, 3), (34, 38, 44), np.uint8)
    masks = scene.bev_map.rasterize(reach, cell)[:, ::-1, ::-1]
    for layer, colour in _LAYER_COLOURS.items():
        canvas[masks[MAP_LAYERS.index(layer)] > 0] = colour

    def fill(points: np.ndarray, colour: Colour) -> None:
        cv2.fillPoly(canvas, [_fixed((reach - points[:, 1::-1]) / cell)], colour, cv2.LINE_AA, _BITS)

    # A box's outline, with its front drawn to a point.
    outline = np.array([[0.55, 1, 0], [1, 0, 0], [0.55, -1, 0], [-1, -1, 0], [-1, 1, 0]])
    boxes = scene.boxes
    for center, axes, label in zip(boxes.centers, boxes.half_axes, boxes.labels, strict=True):
        least = np.maximum(1, 0.45 / np.linalg.norm(axes, axis=0))  # so that a cone still shows
        fill(center + outline @ (axes * least).T, CLASS_COLOURS[label])
    fill(outline * [2.05, 0.9, 0] + [1.35, 0, 0], (255, 255, 255))
    for corners in () if found is None else found.footprints:
        cv2.polylines(canvas, [_fixed((reach - corners[:, ::-1]) / cell)], True, DETECTED, 2, cv2.LINE_AA, _BITS)
    for points, colour in paths:
        cv2.polylines(canvas, [_fixed((reach - points[:, ::-1]) / cell)], False, colour, 4, cv2.LINE_AA, _BITS)
    return Image.fromarray(canvas).reduce(2)


def _fixed(pixels: np.ndarray) -> np.ndarray:
    return (pixels.clip(-1e6, 1e6) * 2**_BITS).astype(np.int32, order="C")
