"""A first look: one example scene, drawn by the built-in model and checked by the built-in detector."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from magicbev.data.sources import Source
from magicbev.errors import has_extra
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.scene import Clip, Scene, sensing
from magicbev.storage import ASSETS, atomic
from magicbev.viz import overview


def demo(out: str | Path) -> list[Path]:
    """Write the six views beside the layout, without and with boxes drawn, and their report. Returns the paths."""
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    paths = [out / "demo.png", out / "demo-boxes.png"]
    scene = Scene.from_file(ASSETS / "scenes" / "crossroads.yaml")
    pipe = MagicBEVPipeline.from_pretrained("builtin")
    pipe.set_progress_bar_config(desc="Denoising")
    drawn: Any = pipe(scene=scene, generator=torch.Generator().manual_seed(0))
    for path, boxes in zip(paths, (False, True), strict=True):
        with atomic(path) as aside:
            overview(scene, drawn.images[0], boxes).save(aside)
    if not has_extra("nuscenes"):
        logging.getLogger(__name__).info("To have these views scored too, install the extra: pip install '.[nuscenes]'")
        return paths

    from magicbev.workflows.score import score

    scene = replace(scene, token="demo", boxes=sensing.measured(scene, None)).with_images(drawn.images[0])
    record = {"model": "builtin", "image_size": pipe.info.image_size, "keep_width": 1.0, "source_size": False}
    with tempfile.TemporaryDirectory(dir=out) as folder:
        score(
            Source("the demo's scene", [Clip("crossroads", [scene])], "", "simulator", record=record), Path(folder, "s")
        )
        return [*paths, Path(folder, "s", "report.html").replace(out / "report.html")]
