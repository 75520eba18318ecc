"""From the many ways to call the pipeline to a plain list of scenes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from magicbev.errors import InputError
from magicbev.scene import BevMap, Boxes, Clip, Rig, Scene


def gather_scenes(prompt: Any, bev_map: Any, boxes: Any, rig: Any, scene: Any) -> list[Scene]:
    """Each argument is one value for all scenes, or a list with one for each. What is given replaces `scene`'s own."""
    if isinstance(prompt, Scene | Clip):
        raise InputError("The first argument is the prompt. Pass a scene as pipe(scene=...).")
    columns = {
        "scene": _each(scene.frames if isinstance(scene, Clip) else scene, lambda one: not isinstance(one, Sequence)),
        "prompt": _each(prompt, lambda one: not isinstance(one, list | tuple)),
        "bev_map": _each(bev_map, _is_one_map),
        "boxes": _each(boxes, lambda one: _is_one_list(one, Boxes)),
        "rig": _each(rig, lambda one: _is_one_list(one, Rig)),
    }
    if scene is None and bev_map is None:
        _mention_default_map()
    count = batch_size({name: len(column) for name, column in columns.items()})
    scenes = []
    for index in range(count):
        given = {name: value for name, column in columns.items() if (value := column[index % len(column)]) is not None}
        base = given.pop("scene", None) or Scene()
        if not isinstance(base, Scene):
            raise InputError(
                f"scene must be a Scene or a list of them, got {type(base).__name__}. See Scene.from_file."
            )
        if "rig" in given:
            given["world_from_exposures"] = None
        scenes.append(replace(base, **given) if given else base)
    if len({len(scene.rig) for scene in scenes}) > 1:
        raise InputError("The scenes of one call must have the same number of cameras. Call once for each rig.")
    return scenes


def batch_size(lengths: Mapping[str, int]) -> int:
    """The length that all arguments have, other than those of length one."""
    others = {name: length for name, length in lengths.items() if length != 1}
    if len(set(others.values())) > 1 or 0 in others.values():
        got = ", ".join(f"{length} for {name}" for name, length in others.items())
        raise InputError(f"Give one value for all scenes, or one for each. Got {got}.")
    return max(lengths.values())


@cache
def _mention_default_map() -> None:
    logging.getLogger(__name__).info("No bev_map was given, so scenes get a plain straight road.")


def _each(value: Any, is_one: Callable[[Any], bool]) -> Sequence[Any]:
    return [value] if value is None or is_one(value) else value


def _is_one_map(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not all(one is None or isinstance(one, BevMap | str) or np.ndim(one) == 3 for one in value)
    return getattr(value, "ndim", 3) != 4


def _is_one_list(value: Any, kind: type) -> bool:
    """Whether this describes one `kind`, perhaps as a list of mappings, and is not a list of several."""

    def describes_one(item: Any) -> bool:
        return isinstance(item, kind) or (isinstance(item, list | tuple) and all(isinstance(i, Mapping) for i in item))

    return not (isinstance(value, list | tuple) and value and all(map(describes_one, value)))
