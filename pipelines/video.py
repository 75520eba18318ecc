"""A clip from a scene file, streamed into an MP4: python pipelines/video.py [FRAMES]"""

import sys
from pathlib import Path

import torch

from magicbev import Clip, MagicBEVVideoPipeline
from magicbev.viz import overview
from magicbev.viz.video import write_video

FRAME_RATE = 6
clip = Clip.from_file(Path(__file__).with_name("overtaking.yaml"), FRAME_RATE)
scenes = clip.frames[: int(sys.argv[1])] if sys.argv[1:] else clip.frames

pipe = MagicBEVVideoPipeline.from_pretrained("builtin")
frames = pipe.stream(scenes, generator=torch.Generator().manual_seed(0))
pictures = (overview(scene, views, boxes=False) for scene, views in zip(scenes, frames, strict=True))
write_video("out/overtaking.mp4", pictures, FRAME_RATE)
print("Wrote out/overtaking.mp4")
