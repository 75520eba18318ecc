"""A first look: one example scene, drawn by the built-in model."""

from pathlib import Path
from typing import Any

import torch

from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.scene import Scene
from magicbev.storage import ASSETS, atomic
from magicbev.viz import overview


def demo(out: str | Path) -> list[Path]:
    """Write the six views beside the layout, without and with boxes drawn, and return the two paths."""
    paths = [Path(out) / "demo.png", Path(out) / "demo-boxes.png"]
    Path(out).mkdir(parents=True, exist_ok=True)
    scene = Scene.from_file(ASSETS / "scenes" / "crossroads.yaml")
    pipe = MagicBEVPipeline.from_pretrained("builtin")
    pipe.set_progress_bar_config(desc="Denoising")
    drawn: Any = pipe(scene=scene, generator=torch.Generator().manual_seed(0))
    for path, boxes in zip(paths, (False, True), strict=True):
        with atomic(path) as aside:
            overview(scene, drawn.images[0], boxes).save(aside)
    return paths
