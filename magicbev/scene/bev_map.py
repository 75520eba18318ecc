"""Road maps seen from above."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike

from magicbev.errors import InputError, unknown
from magicbev.scene import frames, roads
from magicbev.scene.rig import Rig

MAP_LAYERS = (
    "drivable_area",
    "ped_crossing",
    "walkway",
    "stop_line",
    "carpark_area",
    "road_divider",
    "lane_divider",
    "road_block",
)
LINE_LAYERS = ("road_divider", "lane_divider")
MAX_CELLS = 4096
_IDENTITY = np.eye(4)


class MapShapes:
    """The polygons and lines of a whole town, shared by every scene in it."""

    def __init__(self, layers: Mapping[str, Iterable[Any]]) -> None:
        for name in layers.keys() - MAP_LAYERS:
            raise unknown("map layer", name, MAP_LAYERS)
        self.layers = {name: _parts(list(layers.get(name, ())), name) for name in MAP_LAYERS}

    @cached_property
    def _trees(self) -> dict[str, shapely.STRtree]:
        return {name: shapely.STRtree(shapes) for name, shapes in self.layers.items()}

    def within(self, layer: str, patch: shapely.Polygon) -> np.ndarray:
        """The layer's shapes cut to `patch`, in their own order."""
        near = self.layers[layer][np.sort(self._trees[layer].query(patch))]
        return _parts(shapely.intersection(near, patch), layer)


class BevMap(ABC):
    """The eight `MAP_LAYERS` around the ego car: vector shapes, or a raster with its own pose and cell size."""

    @abstractmethod
    def rasterize(self, reach: float = 50.0, cell: float = 0.5, ego_from_grid: np.ndarray = _IDENTITY) -> np.ndarray:
        """(8, n, n) zeros and ones. Cell [i, j] lies at x = i * cell - reach, y = j * cell - reach of the grid."""

    @abstractmethod
    def vectors(self) -> "VectorMap":
        """The map as shapes."""

    @abstractmethod
    def seen_from(self, ego_from_new: np.ndarray) -> "BevMap":
        """The same map around another pose."""

    @staticmethod
    def from_shapes(layers: Mapping[str, Iterable[Any]]) -> "BevMap":
        """A map from each layer's shapely shapes or lists of (x, y): lines for the dividers, else polygons."""
        shapes = {name: [_shape(outline, name) for outline in outlines] for name, outlines in layers.items()}
        return VectorMap(MapShapes(shapes), _IDENTITY)

    @staticmethod
    def from_raster(raster: ArrayLike, cell: float, ego_from_grid: ArrayLike = _IDENTITY) -> "BevMap":
        """A map from (8, n, n) zeros and ones, laid out as `rasterize` returns them."""
        values = np.asarray(frames.to_numpy(raster))
        if values.ndim != 3 or len(values) != len(MAP_LAYERS) or values.shape[1] != values.shape[2] or not values.size:
            raise InputError(
                f"A map raster must have shape (8, n, n), such as (8, 200, 200), got {values.shape}. "
                f"Its layers come first: {', '.join(MAP_LAYERS)}."
            )
        if values.shape[1] > MAX_CELLS:
            raise InputError(f"A map raster may have {MAX_CELLS} cells to a side, got {values.shape[1]}.")
        if not np.isin(values, (0, 1)).all():
            raise InputError("A map raster must hold only 0 and 1, with no NaN. Threshold it first.")
        if not 0 < cell < np.inf:
            raise InputError(f"A map's cell size must be a positive number of metres, got {cell}.")
        pose = frames.checked_poses(ego_from_grid, "ego_from_grid")
        return RasterMap(frames.checked(values, "The map", values.shape, np.uint8), cell, pose)

    @staticmethod
    def from_magicdrive(raster: ArrayLike, rig: Rig | None = None) -> "BevMap":
        """A map from MagicDrive's raster: 100 m a side, in the frame of the rig's LiDAR."""
        cells = max((*np.shape(raster), 1)[1:] or (1,))
        return BevMap.from_raster(raster, 100 / cells, (rig or Rig.nuscenes()).ego_from_lidar)

    @staticmethod
    @cache
    def template(name: str) -> "BevMap":
        """A `straight` road, a `crossroads` or a `curve`, with the ego car in the inner right-hand lane."""
        if name not in roads.TEMPLATES:
            raise unknown("road template", name, roads.TEMPLATES)
        return VectorMap(MapShapes(roads.TEMPLATES[name]().layers), frames.planar_pose(0, -roads.LANE_WIDTH / 2, 0))


@dataclass(frozen=True, eq=False)
class VectorMap(BevMap):
    """Shapes, and where the ego car is among them."""

    shapes: MapShapes
    map_from_ego: np.ndarray

    def rasterize(self, reach: float = 50.0, cell: float = 0.5, ego_from_grid: np.ndarray = _IDENTITY) -> np.ndarray:
        # The rounding and line thickness are the nuScenes devkit's, whose masks published weights were trained on.
        cells = round(2 * reach / cell)
        map_from_grid = frames.level(self.map_from_ego @ ego_from_grid)
        grid_from_map = np.linalg.inv(map_from_grid)
        square = shapely.box(-reach, -reach, reach, reach)
        patch = shapely.transform(square, lambda points: frames.transform(map_from_grid, points))

        def in_cells(line: shapely.LineString) -> np.ndarray:
            points = frames.transform(grid_from_map, shapely.get_coordinates(line))
            return np.round((points + reach) / cell, 6)  # so that a point on the edge is on it exactly

        masks = np.zeros((len(MAP_LAYERS), cells, cells), np.uint8)
        for mask, layer in zip(masks, MAP_LAYERS, strict=True):
            for shape in self.shapes.within(layer, patch):
                if layer in LINE_LAYERS:
                    cv2.polylines(mask, [in_cells(shape).astype(np.int32)], False, 1, 2)
                    continue
                for order, ring in enumerate(shapely.get_rings(shape)):
                    cv2.fillPoly(mask, [in_cells(ring).round().astype(np.int32)], int(order == 0))
        return masks.swapaxes(1, 2)

    def vectors(self) -> "VectorMap":
        return self

    def seen_from(self, ego_from_new: np.ndarray) -> "VectorMap":
        return VectorMap(self.shapes, self.map_from_ego @ ego_from_new)


@dataclass(frozen=True, eq=False)
class RasterMap(BevMap):
    """A grid of cells. Beyond it nothing is known, and every layer is empty."""

    raster: np.ndarray
    cell: float
    ego_from_grid: np.ndarray

    @property
    def reach(self) -> float:
        """Metres from the grid's centre to its edge."""
        return self.raster.shape[-1] * self.cell / 2

    def rasterize(self, reach: float = 50.0, cell: float = 0.5, ego_from_grid: np.ndarray = _IDENTITY) -> np.ndarray:
        cells = round(2 * reach / cell)
        own_from_grid = np.linalg.inv(frames.level(self.ego_from_grid)) @ frames.level(ego_from_grid)
        corner = (frames.transform(own_from_grid, np.full(2, -reach)) + self.reach) / self.cell
        own_from_cells = np.column_stack([own_from_grid[:2, :2] * cell / self.cell, corner])
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        masks = [cv2.warpAffine(mask.T.copy(), own_from_cells, (cells, cells), flags=flags) for mask in self.raster]
        return np.stack(masks).swapaxes(1, 2)

    def seen_from(self, ego_from_new: np.ndarray) -> "RasterMap":
        return RasterMap(self.raster, self.cell, np.linalg.inv(ego_from_new) @ self.ego_from_grid)

    def vectors(self) -> VectorMap:
        layers: dict[str, list[Any]] = {}
        for name, mask in zip(MAP_LAYERS, self.raster, strict=True):
            contours = cv2.findContours(mask.T.copy(), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            rings = [shapely.LineString(np.r_[ring, ring[:1]][:, 0] * self.cell - self.reach) for ring in contours]
            layers[name] = rings if name in LINE_LAYERS else [shapely.build_area(shapely.union_all(rings))]
        return VectorMap(MapShapes(layers), np.linalg.inv(frames.level(self.ego_from_grid)))


def _parts(shapes: Any, layer: str) -> np.ndarray:
    """The single lines or polygons, whichever the layer holds, that make up `shapes`."""
    parts = shapely.get_parts(shapely.get_parts(np.array(shapes, dtype=object)))
    return parts[(shapely.get_dimensions(parts) == (1 if layer in LINE_LAYERS else 2)) & ~shapely.is_empty(parts)]


def _shape(outline: Any, layer: str) -> Any:
    if layer not in MAP_LAYERS:
        raise unknown("map layer", layer, MAP_LAYERS)
    kind, least = (shapely.LineString, 2) if layer in LINE_LAYERS else (shapely.Polygon, 3)
    if not isinstance(outline, shapely.Geometry):
        points = frames.checked(outline, f"A shape of {layer}", (-1, 2))
        if len(points) < least:
            raise InputError(f"A shape of {layer} needs at least {least} points, got {len(points)}.")
        outline = kind(points)
    if not outline.is_valid:
        raise InputError(
            f"A shape of {layer} is not valid: {shapely.is_valid_reason(outline)}. List its points in order."
        )
    if shapely.get_dimensions(outline) != least - 1:
        raise InputError(f"The layer {layer} holds {kind.__name__}s, got a {outline.geom_type}.")
    return outline
