"""One picture of a scene: the layout from above, beside every view."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from magicbev.scene import CLASSES, Boxes, Prediction, Rig, Scene
from magicbev.scene.perception import CONFIDENT
from magicbev.viz.drawing import (
    BACKGROUND,
    CLASS_COLOURS,
    DETECTED,
    PLANNED,
    TRUE,
    Paths,
    draw_boxes,
    draw_layout,
    draw_paths,
)

_VIEW_WIDTH, _GAP, _BAR = 400, 6, 30
_TEXT = (226, 228, 234)


def overview(
    scene: Scene,
    images: Sequence[Image.Image],
    boxes: bool = True,
    keep_width: float = 1.0,
    found: Boxes | None = None,
    paths: Paths = (),
    layout: bool = True,
) -> Image.Image:
    """The picture, from one image a camera: the whole image, or a pipeline's crop with that pipeline's `keep_width`."""
    size = round(images[0].height * _VIEW_WIDTH / images[0].width), _VIEW_WIDTH
    cameras, rows = scene.cameras.cropped(size, keep_width), _rows(scene.rig)
    side = 2 * size[0] + _GAP
    start = _GAP + layout * (side + _GAP)
    picture = Image.new("RGB", (start + max(map(len, rows)) * (_VIEW_WIDTH + _GAP), side + 2 * _BAR), BACKGROUND)
    if layout:
        picture.paste(draw_layout(scene, side, found, paths), (_GAP, _BAR))
    pen, font, small = ImageDraw.Draw(picture), ImageFont.load_default(15), ImageFont.load_default(11)

    for row, views in enumerate(rows):
        for column, view in enumerate(views):
            image = images[view].resize(size[::-1], Image.Resampling.BICUBIC)
            x, y = start + column * (_VIEW_WIDTH + _GAP), _BAR + row * (size[0] + _GAP)
            image = draw_paths(image, paths, cameras, view)
            image = draw_boxes(image, scene.boxes, cameras, view) if boxes else image
            picture.paste(draw_boxes(image, found, cameras, view, DETECTED) if found else image, (x, y))
            pen.text((x + 6, y + 4), scene.rig.names[view], _TEXT, small, stroke_width=1, stroke_fill=BACKGROUND)

    pen.text((_GAP + 2, _BAR / 2), " ".join(scene.prompt.split())[:220], _TEXT, font, anchor="lm")
    left, middle = _GAP + 2.0, picture.height - _BAR / 2
    for label in np.unique(scene.boxes.labels):
        name = CLASSES[label].replace("_", " ")
        pen.rectangle((left, middle - 5, left + 10, middle + 5), CLASS_COLOURS[label])
        pen.text((left + 16, middle), name, _TEXT, font, anchor="lm")
        left += 36 + font.getlength(name)
    return picture


def with_plan(scene: Scene, plan: np.ndarray, route: np.ndarray, caption: str) -> Image.Image:
    """A scene's own images, with a `Prediction.plan` drawn over the route."""
    paths = (route, TRUE), *marks(scene, [Prediction(plan=plan)])["paths"]
    return overview(replace(scene, prompt=caption), scene.images(), boxes=False, paths=paths)


def marks(scene: Scene, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The `found` and `paths` that show these predictions' confident boxes, and their plans."""
    found = [each.boxes[each.scores >= CONFIDENT] for each in predictions if each.boxes is not None]
    plans = (np.r_[[[0, 0]], each.plan] for each in predictions if each.plan is not None)
    paths = [(scene.rig.ego_from_bev[:2, 3] + plan, PLANNED) for plan in plans]
    return {"found": sum(found, Boxes()) if found else None, "paths": paths}


def _rows(rig: Rig) -> list[list[int]]:
    """The cameras that face most forward over the rest, each row from the car's left to its right."""
    forward_first = np.argsort(np.abs(rig.headings), kind="stable")
    top, bottom = np.split(forward_first, [len(rig) if len(rig) <= 3 else (len(rig) + 1) // 2])
    around_the_back = rig.headings % (2 * np.pi)
    return [top[np.argsort(-rig.headings[top])].tolist(), bottom[np.argsort(around_the_back[bottom])].tolist()]
