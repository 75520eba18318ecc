"""Where on a map an object might plausibly stand."""

import numpy as np
import shapely

from magicbev.scene import frames
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import DEFAULT_SIZES, class_id
from magicbev.scene.scene import Scene

NEAREST, FURTHEST = 6.0, 35.0
_WALKERS, _TRIES, _CLEARANCE = ("pedestrian", "bicycle"), 30, 0.4


def placed(scene: Scene, label: str, taken: shapely.Geometry, rng: np.random.Generator) -> Boxes:
    """One box that stands still, clear of the area `taken`; or none, if there is no room near the car.

    Pedestrians and bicycles go on a walkway or a crossing. All else goes on the road, along its edge.
    """
    vectors = scene.bev_map.vectors()
    map_from_ego = frames.level(vectors.map_from_ego)
    patch = shapely.Point(map_from_ego[:2, 3]).buffer(FURTHEST + 15)

    def area(*layers: str) -> shapely.Geometry:
        shapes = shapely.union_all([shape for layer in layers for shape in vectors.shapes.within(layer, patch)])
        return shapely.transform(shapes, lambda points: frames.transform(np.linalg.inv(map_from_ego), points))

    ground = area("walkway", "ped_crossing") if label in _WALKERS else area("drivable_area")
    ground = area("drivable_area") if ground.is_empty else ground
    ring = shapely.Point(0, 0).buffer(FURTHEST) - shapely.Point(0, 0).buffer(NEAREST)
    edges = shapely.Polygon() if ground.is_empty else ground.boundary & ring
    size, room = np.multiply(DEFAULT_SIZES[class_id(label)], rng.uniform(0.92, 1.06)), ground.buffer(0.1)
    for _ in range(_TRIES if edges.length else 0):
        along = rng.uniform(0, edges.length)
        start, stop = shapely.get_coordinates(shapely.line_interpolate_point(edges, [along, along + 0.5]))
        heading, is_across = np.arctan2(*(stop - start)[::-1]), size[1] > size[0]  # a barrier's length is its depth
        inwards = rng.choice([-1, 1]) * (size[:2].min() / 2 + rng.uniform(0.2, 1.2))
        center = start + inwards * np.array([-np.sin(heading), np.cos(heading)])
        turn = rng.uniform(-np.pi, np.pi) if label == "pedestrian" else rng.choice([0, np.pi]) + rng.normal(0, 0.03)
        box = Boxes([[*center, size[2] / 2]], [size], [heading + turn + is_across * np.pi / 2], [label], None, [[0, 0]])
        outline = shapely.Polygon(box.footprints[0])
        if room.contains(outline) and not shapely.dwithin(outline, taken, _CLEARANCE):
            return box
    return Boxes()
