"""Put a rare object into a recorded drive, and leave the rest as it was: python pipelines/editing.py

For real images, take the scene from Dataset("data/nuscenes", "val"), and load MagicDrive's weights.
"""

from pathlib import Path

import torch

from magicbev import MagicBEVPipeline
from magicbev.data import simulator
from magicbev.viz import overview

scene = simulator.held_out()[2][0]
edited = scene.add_box("construction_vehicle", center=[16, 0], yaw_deg=25).add_box("traffic_cone", center=[10, -1])

pipe = MagicBEVPipeline.from_pretrained("builtin")
images = pipe.edit(scene, edited, generator=torch.Generator().manual_seed(0)).images[0]

Path("out").mkdir(exist_ok=True)
overview(scene, scene.images(), boxes=False).save("out/before.png")
overview(edited, images, boxes=False).save("out/after.png")
print("Wrote out/before.png and out/after.png")
