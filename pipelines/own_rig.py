"""One layout through cameras of your own: python pipelines/own_rig.py"""

from pathlib import Path

import torch

from magicbev import MagicBEVPipeline, Scene
from magicbev.viz import overview

lens = {"pitch_deg": 4, "fov_deg": 80, "width": 1280, "height": 720}
cameras = [
    {"name": "LEFT", "position": [1.4, 0.6, 2.2], "yaw_deg": 65, **lens},
    {"name": "AHEAD", "position": [1.7, 0.0, 2.2], "yaw_deg": 0, **lens},
    {"name": "RIGHT", "position": [1.4, -0.6, 2.2], "yaw_deg": -65, **lens},
    {"name": "BEHIND", "position": [-0.5, 0.0, 2.2], "yaw_deg": 180, **lens},
]
scene = Scene.from_file(Path(__file__).with_name("own_rig.yaml")).with_rig(cameras).add_box("bus", [-14, 0])
for doubt in scene.doubts():
    print(doubt)

pipe = MagicBEVPipeline.from_pretrained("builtin")
views = pipe(scene=scene, generator=torch.Generator().manual_seed(0)).images[0]

Path("out").mkdir(exist_ok=True)
overview(scene, views).save("out/own-rig.png")
print("Wrote out/own-rig.png")
