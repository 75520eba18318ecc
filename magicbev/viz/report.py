"""A score as one self-contained HTML page."""

import base64
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from magicbev.scene import Boxes, Scene
from magicbev.viz.drawing import draw_layout
from magicbev.viz.overview import overview

_LOWER_IS_BETTER = re.compile(r"(official )?mA.E|min|miss|identity|L1|L2|collision|Chamfer|AbsRel")
_COLUMNS = {
    "reference": "Reference",
    "reference_reduced": "Reference, reduced",
    "shuffled": "Shuffled layouts",
    "constant_velocity": "Constant velocity",
    "held_still": "Own cloud, held still",
    "truth_held_still": "True cloud, held still",
}


@dataclass(frozen=True, eq=False)
class Shown:
    """A picture to show."""

    caption: str
    picture: Image.Image

    def data_url(self) -> str:
        """The picture, to embed."""
        self.picture.save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def with_detections(scene: Scene, found: Boxes, has_images: bool) -> Image.Image:
    """A scene's labels, and what was detected."""
    return overview(scene, scene.images(), found=found) if has_images else draw_layout(scene, 454, found)


def render(score: dict[str, Any], examples: dict[str, dict[str, list[Shown]]]) -> str:
    """The page, from the content of `score.json` and each head's example scenes. Users' text is escaped."""
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["figure"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.3f}"
    templates.filters["arrow"] = lambda name: (
        "" if name.startswith("steps") else "↓" if _LOWER_IS_BETTER.match(name) else "↑"
    )
    template = templates.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(**score, examples=examples, columns=_COLUMNS)
