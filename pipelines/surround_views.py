"""One layout in three weathers: python pipelines/surround_views.py [MODEL]"""

import sys
from pathlib import Path

import torch

from magicbev import MagicBEVPipeline, Scene
from magicbev.viz import overview

boxes = [
    {"label": "car", "center": [12.0, 0.0, 0.8], "size": [4.5, 1.9, 1.6], "yaw": 0.0},
    {"label": "bus", "center": [4.0, 7.0], "yaw_deg": 180},
    {"label": "truck", "center": [-14.0, -3.5]},
    {"label": "pedestrian", "center": [8.0, -7.5]},
]
scenes = {prompt: Scene(prompt, "crossroads", boxes) for prompt in ("day", "dusk", "night, rain")}

pipe = MagicBEVPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "builtin")
out = pipe(scene=list(scenes.values()), generator=[torch.Generator().manual_seed(0) for _ in scenes])

Path("out").mkdir(exist_ok=True)
for (prompt, scene), views in zip(scenes.items(), out.images, strict=True):
    path = f"out/{prompt.replace(', ', '-')}.png"
    overview(scene, views, keep_width=pipe.info.keep_width).save(path)
    print(f"Wrote {path}")
