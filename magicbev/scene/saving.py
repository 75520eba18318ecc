"""A scene as a scene file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import yaml

from magicbev.scene import frames
from magicbev.scene.bev_map import MAP_LAYERS, BevMap
from magicbev.scene.boxes import Boxes
from magicbev.scene.rig import Rig
from magicbev.scene.roads import TEMPLATES
from magicbev.scene.scene import Scene
from magicbev.storage import atomic

_REACH, _DETAIL = 100.0, 0.01


def write_scene(scene: Scene, path: Path) -> None:
    """See `Scene.to_file`."""
    content = {"version": 1, "prompt": scene.prompt, "boxes": box_entries(scene.boxes[~scene.boxes.hidden])}
    content |= {"map": _map(scene.bev_map)} | ({} if scene.rig is Rig.nuscenes() else {"rig": scene.rig.cameras()})
    with atomic(path) as aside:
        text = yaml.safe_dump(content, default_flow_style=None, sort_keys=False, allow_unicode=True, width=120)
        aside.write_text(text, encoding="utf-8")


def box_entries(boxes: Boxes) -> list[dict[str, Any]]:
    """As a scene file has them."""
    degrees = (np.degrees(boxes.yaws) + 180) % 360 - 180
    columns = {"center": boxes.centers, "size": boxes.sizes, "yaw_deg": degrees, "velocity": boxes.velocities}
    return [
        {"label": name}
        | {key: own[row].round(3).tolist() for key, own in columns.items() if np.isfinite(own[row]).all()}
        for row, name in enumerate(boxes.names)
    ]


def _map(bev_map: BevMap) -> Any:
    vectors = bev_map.vectors()
    for name, own in ((name, BevMap.template(name).vectors()) for name in TEMPLATES):
        if vectors.shapes is own.shapes and np.allclose(vectors.map_from_ego, own.map_from_ego):
            return name
    map_from_ego = frames.level(vectors.map_from_ego)
    patch, shapes = shapely.Point(map_from_ego[:2, 3]).buffer(_REACH), {}
    for layer in MAP_LAYERS:
        parts = (part for shape in vectors.shapes.within(layer, patch) for part in _without_holes(shape))
        local = [
            shapely.transform(part, lambda xy: frames.transform(np.linalg.inv(map_from_ego), xy)) for part in parts
        ]
        rounded = shapely.get_parts(shapely.set_precision(shapely.simplify(local, _DETAIL), 0.001)) if local else []
        shapes[layer] = [
            shapely.get_coordinates(getattr(each, "exterior", each)).round(3).tolist()
            for each in rounded
            if not each.is_empty
        ]
    return {"shapes": {layer: outlines for layer, outlines in shapes.items() if outlines}}


def _without_holes(shape: Any) -> Iterator[Any]:
    """A scene file's polygons have none, so one that has is cut through each."""
    if not getattr(shape, "interiors", ()):
        yield shape
        return
    (left, bottom, right, top), cut = shape.bounds, shapely.Polygon(shape.interiors[0]).representative_point().x
    for half in (shapely.box(left, bottom, cut, top), shapely.box(cut, bottom, right, top)):
        for part in shapely.get_parts(shape & half):
            yield from _without_holes(part) if part.area else ()
