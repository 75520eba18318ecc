"""A score's page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from magicbev.scene import Boxes, Scene
from magicbev.viz import pages
from magicbev.viz.drawing import draw_layout
from magicbev.viz.overview import overview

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


def with_detections(scene: Scene, found: Boxes, has_images: bool) -> Image.Image:
    """A scene's labels, and what was detected."""
    return overview(scene, scene.images(), found=found) if has_images else draw_layout(scene, 454, found)


def write(path: Path, score: dict[str, Any], examples: dict[str, dict[str, list[Shown]]]) -> None:
    """From the content of `score.json` and each head's example scenes."""
    pages.write(path, "score", **score, examples=examples, columns=_COLUMNS)
