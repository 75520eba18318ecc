"""Our own maps in nuScenes' map expansion format.

The devkit opens a map only under the name of one of nuScenes' four places. So the towns of all clips lie side by side
in one file under such a name, each on a plot of its own.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely

from magicbev.scene import MAP_LAYERS, Scene, frames
from magicbev.scene.bev_map import LINE_LAYERS
from magicbev.spool import Spools

LOCATION = "boston-seaport"
_PLOT = 2000.0
_MARGIN = 100.0  # of map around the ego car's path
_EMPTY_LAYERS = ("road_segment", "lane", "traffic_light", "lane_connector")
_UNKNOWN_FIELDS: dict[str, dict[str, Any]] = {
    "ped_crossing": {"road_segment_token": None},
    "stop_line": {
        "stop_line_type": "STOP_SIGN",
        "ped_crossing_tokens": [],
        "traffic_light_tokens": [],
        "road_block_token": None,
    },
    "carpark_area": {"orientation": 0.0, "road_block_token": None},
    "road_divider": {"road_segment_token": None},
    "lane_divider": {"lane_divider_segments": []},
    "road_block": {"from_edge_line_token": "", "to_edge_line_token": "", "road_segment_token": None},
}


def plot(clip: int, clips: int) -> np.ndarray:
    """The transform from a clip's own world to the dataset's."""
    row, column = divmod(clip, math.isqrt(clips - 1) + 1)
    return frames.planar_pose(_PLOT * (column + 0.5), _PLOT * (row + 0.5), 0)


def expansion(drives: Iterable[tuple[Scene, np.ndarray]], tables: Spools) -> dict[str, Any]:
    """The map file's content, from one scene of each clip and the ego positions (F, 2) of all its frames."""
    edge = np.zeros(2)

    def add(table: str, **row: Any) -> str:
        tables[table].append({"token": (token := f"{table}-{len(tables[table])}"), **row})
        return token

    for scene, path in drives:
        vectors = scene.bev_map.vectors()
        world_from_map = scene.world_from_ego @ np.linalg.inv(vectors.map_from_ego)
        patch = shapely.multipoints(frames.transform(np.linalg.inv(world_from_map), path)).convex_hull.buffer(_MARGIN)

        def nodes(line: shapely.LineString, pose: np.ndarray = world_from_map) -> list[str]:
            points = frames.transform(pose, shapely.get_coordinates(line)).round(4)
            np.maximum(edge, points.max(axis=0), out=edge)
            return [add("node", x=x, y=y) for x, y in points.tolist()]

        for layer in MAP_LAYERS:
            for shape in vectors.shapes.within(layer, patch):
                if layer in LINE_LAYERS:
                    link: dict[str, Any] = {"line_token": add("line", node_tokens=nodes(shape))}
                else:
                    holes = [{"node_tokens": nodes(ring)[:-1]} for ring in shape.interiors]
                    token = add("polygon", exterior_node_tokens=nodes(shape.exterior)[:-1], holes=holes)
                    link = {"polygon_tokens": [token]} if layer == "drivable_area" else {"polygon_token": token}
                add(layer, **link, **_UNKNOWN_FIELDS.get(layer, {}))

    layers = {name: tables[name] for name in ("node", "line", "polygon", *MAP_LAYERS, *_EMPTY_LAYERS)}
    return {
        "version": "1.3",
        "canvas_edge": np.where(edge, edge, _PLOT).tolist(),
        "arcline_path_3": {},
        "connectivity": {},
        **layers,
    }
