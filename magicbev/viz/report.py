"""A score as one self-contained HTML page."""

import base64
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from magicbev.scene import Boxes, Scene
from magicbev.viz.drawing import draw_layout
from magicbev.viz.overview import overview


@dataclass(frozen=True, eq=False)
class Shown:
    """A scene to show, with the labels that counted and what was detected."""

    caption: str
    scene: Scene
    labels: Boxes
    found: Boxes
    has_images: bool

    def data_url(self) -> str:
        """The picture, to embed."""
        scene, buffer = replace(self.scene, boxes=self.labels), io.BytesIO()
        picture = (
            overview(scene, scene.images(), found=self.found)
            if self.has_images
            else draw_layout(scene, 454, self.found)
        )
        picture.save(buffer, "JPEG", quality=88, subsampling=0)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def render(score: dict[str, Any], examples: dict[str, dict[str, list[Shown]]]) -> str:
    """The page, from the content of `score.json` and each head's example scenes. Users' text is escaped."""
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["figure"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.3f}"
    template = templates.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(**score, examples=examples)
