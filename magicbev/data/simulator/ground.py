"""The ground around the ego car, painted as one texture: paving, markings, shadows and lamplight.

The texture keeps the world's axes, and holds a point p (from the ego car) at p / (|p| + `SQUEEZE`) of -1..1. That
reaches the horizon, and spends its texels much as a camera spends its pixels.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import shapely

from magicbev.data.simulator.models import BUILDING, STREET_LAMP, TREE
from magicbev.data.simulator.town import footprints
from magicbev.data.simulator.weather import Weather
from magicbev.scene.bev_map import MapShapes

SQUEEZE = 12.0
TEXELS = 1024
_LIGHT_TEXELS = 512
_FRACTION_BITS = 4
_RANGE = 150.0
_GRASS = {"downtown": (128, 140, 104), "suburb": (104, 148, 76), "park": (92, 146, 70)}
_PAINT, _YELLOW = (238, 238, 232), (240, 196, 60)


class _Outlines:
    """Polygons as rings with points close enough together to bend with the texture."""

    def __init__(self, shapes: Any) -> None:
        self.polygons = shapely.segmentize(shapely.get_parts(np.array(shapes, dtype=object)), 0.6)
        self.rings = [[shapely.get_coordinates(ring) for ring in shapely.get_rings(p)] for p in self.polygons]

    def near(self, origin: np.ndarray) -> Iterator[list[np.ndarray]]:
        bounds = shapely.bounds(self.polygons).reshape(-1, 2, 2) - origin
        for index in np.flatnonzero((bounds[:, 0] < _RANGE).all(axis=1) & (bounds[:, 1] > -_RANGE).all(axis=1)):
            yield [ring - origin for ring in self.rings[index]]


class Ground:
    """Paints one town's ground from anywhere in it."""

    def __init__(self, shapes: MapShapes, district: str, weather: Weather, rng: np.random.Generator) -> None:
        layers, self._weather = shapes.layers, weather
        wet = 0.72 if weather.sky == "rain" else 1.0
        asphalt = np.multiply((88, 90, 96), rng.uniform(0.85, 1.15) * wet)
        self._grass = np.multiply(_GRASS[district], rng.uniform(0.9, 1.1, 3))
        dashes = [dash for line in layers["lane_divider"] for dash in _dashes(line)]
        stripes = [stripe for crossing in layers["ped_crossing"] for stripe in _stripes(crossing)]
        kerbs = shapely.buffer(layers["drivable_area"], 0.25, quad_segs=2)
        coats = [
            (layers["walkway"], np.multiply((186, 180, 170), rng.uniform(0.9, 1.08) * wet)),
            (kerbs, np.multiply((216, 214, 208), wet)),
            (layers["drivable_area"], asphalt),
            (layers["carpark_area"], asphalt * 1.2),
            (shapely.buffer(layers["road_divider"], 0.12, cap_style="flat"), _YELLOW),
            ([*shapely.buffer(dashes, 0.09, cap_style="flat"), *stripes, *layers["stop_line"]], _PAINT),
        ]
        self._coats = [(_Outlines(own), tuple(map(float, colour))) for own, colour in coats]

    def paint(self, origin: np.ndarray, things: np.ndarray) -> np.ndarray:
        """(TEXELS, TEXELS, 3) uint8, lit, around the world position `origin`."""
        texture = cv2.rectangle(np.empty((TEXELS, TEXELS, 3), np.uint8), (0, 0), (TEXELS, TEXELS), self._grass, -1)
        for outlines, colour in self._coats:
            for rings in outlines.near(origin):
                cv2.fillPoly(texture, [_texels(ring, TEXELS) for ring in rings], colour, cv2.LINE_AA, _FRACTION_BITS)
        light = cv2.resize(self._light(origin, things), (TEXELS, TEXELS))
        return cv2.multiply(texture, light, scale=1 / 200)

    def _light(self, origin: np.ndarray, things: np.ndarray) -> np.ndarray:
        """The light that falls on the ground, with 200 for full."""
        weather, size = self._weather, (_LIGHT_TEXELS, _LIGHT_TEXELS)
        light = np.empty((*size, 3), np.uint8)
        cv2.rectangle(light, (0, 0), size, 200 * (weather.ambient + weather.sunlight * weather.sun[2]), -1)
        reach = -weather.sun[:2] / weather.sun[2]
        circle = np.column_stack([f(np.linspace(0, 2 * np.pi, 20, endpoint=False)) for f in (np.cos, np.sin)])

        trees, solid = things[things["kind"] == TREE], things[things["kind"] <= BUILDING]
        crowns = trees["position"] + reach * trees["size"][:, 2:] * 0.65
        bases = footprints(solid)
        tops = bases + reach * solid["size"][:, 2:, None] * 0.9
        shadows = [
            *shapely.polygons(crowns[:, None] + circle * trees["size"][:, :1, None] * 0.45),
            *shapely.convex_hull(shapely.multipoints(np.concatenate([bases, tops], axis=1))),
        ]
        _fill(light, shadows, origin, 200 * weather.ambient)
        if weather.lamps:
            pools, lamps = np.zeros_like(light), things["position"][things["kind"] == STREET_LAMP]
            _fill(
                pools, shapely.polygons(lamps[:, None] + 5.5 * circle), origin, weather.lamps * np.array([92, 72, 36])
            )
            light = cv2.add(light, cv2.blur(cv2.blur(pools, (15, 15)), (15, 15)))
        _fill(light, shapely.polygons(bases[solid["kind"] < BUILDING]), origin, 110 * weather.ambient)
        return cv2.blur(light, (3, 3))


def _fill(canvas: np.ndarray, polygons: Any, origin: np.ndarray, colour: np.ndarray) -> None:
    points, owner = shapely.get_coordinates(shapely.segmentize(polygons, 1.5), return_index=True)
    if len(points):
        for ring in np.split(_texels(points - origin, len(canvas)), np.flatnonzero(np.diff(owner)) + 1):
            cv2.fillPoly(canvas, [ring], colour, cv2.LINE_8, _FRACTION_BITS)


def _texels(points: np.ndarray, side: int) -> np.ndarray:
    squeezed = points / (np.hypot(points[:, :1], points[:, 1:]) + SQUEEZE)
    return ((squeezed + 1) * ((side - 1) / 2 * 2**_FRACTION_BITS)).astype(np.int32)


def _dashes(line: shapely.LineString) -> np.ndarray:
    along = np.arange(0, line.length - 3, 6)[:, None] + [0, 3]
    return shapely.linestrings(shapely.get_coordinates(shapely.line_interpolate_point(line, along)).reshape(-1, 2, 2))


def _stripes(crossing: shapely.Polygon) -> Iterator[shapely.Polygon]:
    a, b, c, d = shapely.get_coordinates(shapely.oriented_envelope(crossing))[:4]
    if np.linalg.norm(b - a) < np.linalg.norm(d - a):
        b, d = d, b
    shares = np.linspace(0, 1, 2 * int(np.linalg.norm(b - a) / 1.3) + 2)
    for start, stop in list(pairwise(shares))[1::2]:
        yield shapely.Polygon([a + (b - a) * start, a + (b - a) * stop, d + (c - d) * stop, d + (c - d) * start])
