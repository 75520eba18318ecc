"""A map as UniAD sees it: the drivable area, and lines of three kinds."""

import cv2
import numpy as np
import shapely

from magicbev.scene import frames
from magicbev.scene.bev_map import LINE_LAYERS
from magicbev.scene.perception import CELLS, LINES, MAP_REACH
from magicbev.scene.scene import Scene

_CELL = 2 * MAP_REACH / CELLS
_THICKNESS, _CLEARING = 2, 6


def drivable(scene: Scene) -> np.ndarray:
    """(200, 200) on the map's grid."""
    at_centres = scene.rig.ego_from_bev @ frames.planar_pose(_CELL / 2, _CELL / 2, 0)
    return scene.bev_map.rasterize(MAP_REACH, _CELL, at_centres)[0].T > 0


def line_masks(scene: Scene, ego_from_grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's mask (N, 200, 200) and index in `LINES` (N,). A later kind clears the earlier ones from around it."""
    masks, kinds, cleared = [], [], np.zeros((CELLS, CELLS), np.uint8)
    for kind, lines in reversed(list(enumerate(_lines(scene, ego_from_grid)))):
        cells = [(shapely.get_coordinates(line) / _CELL + CELLS / 2).astype(np.int32) for line in lines]
        for points in cells:
            mask = cv2.polylines(np.zeros_like(cleared), [points], False, 1, _THICKNESS) > cleared
            if mask.any():
                masks.append(mask)
                kinds.append(kind)
        cv2.polylines(cleared, cells, False, 1, _CLEARING)
    return np.array(masks, bool).reshape(-1, CELLS, CELLS), np.array(kinds, int)


def true_map(scene: Scene) -> dict[str, np.ndarray]:
    """The `Prediction.map` of a perfect model."""
    masks, kinds = line_masks(scene, scene.rig.ego_from_bev)
    return {"drivable": drivable(scene)} | {name: masks[kinds == kind].any(axis=0) for kind, name in enumerate(LINES)}


def _lines(scene: Scene, ego_from_grid: np.ndarray) -> list[np.ndarray]:
    vectors, square = scene.bev_map.vectors(), shapely.box(-MAP_REACH, -MAP_REACH, MAP_REACH, MAP_REACH)
    map_from_grid = frames.level(vectors.map_from_ego @ ego_from_grid)
    # Wider than the grid, so that where it cuts an area is not taken for that area's edge.
    patch = shapely.transform(square, lambda points: frames.transform(map_from_grid, 1.02 * points))
    dividers = shapely.multilinestrings(np.concatenate([vectors.shapes.within(name, patch) for name in LINE_LAYERS]))
    # Grown a little, to close the cracks between a map's neighbouring polygons.
    crossings, roads = (
        shapely.union_all(shapely.buffer(vectors.shapes.within(name, patch), 0.01, quad_segs=1)).boundary
        for name in ("ped_crossing", "drivable_area")
    )
    grid_from_map = np.linalg.inv(map_from_grid)
    shapes = shapely.transform([dividers, crossings, roads], lambda points: frames.transform(grid_from_map, points))
    parts = (shapely.get_parts(shapely.line_merge(shapely.clip_by_rect(each, *square.bounds))) for each in shapes)
    return [each[~shapely.is_empty(each)] for each in parts]
