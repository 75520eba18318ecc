"""Four ways to draw held-out clips: python benchmarks/video.py [VIDEO_MODEL]

Six frames in a row at 2 Hz, of every fourth clip. The detector sees one frame at a time.
"""

import sys

import torch
from held_out import interval, redrawn, runs, scored

from magicbev import MagicBEVPipeline, MagicBEVVideoPipeline, load_head

images = MagicBEVPipeline.from_pretrained("builtin")
untrained = MagicBEVVideoPipeline(**images.components, info=images.config["info"])
trained = MagicBEVVideoPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "builtin")
for pipe in (images, untrained, trained):
    pipe.set_progress_bar_config(disable=True)
head = load_head("bevdet")
head.info = head.info.model_copy(update={"frame_interval": None})


def seeded(seed):
    return torch.Generator().manual_seed(seed)


WAYS = {
    "Rendered": lambda seed, scenes: [scene.images() for scene in scenes],
    "Trained": lambda seed, scenes: trained(scenes, generator=seeded(seed)).frames,
    "Independent": lambda seed, scenes: images(scene=scenes, generator=seeded(seed)).images,
    "Keyframe attention alone": lambda seed, scenes: untrained(scenes, generator=seeded(seed)).frames,
    "Frozen: the first rendered frame throughout": lambda seed, scenes: [scenes[0].images()] * len(scenes),
}
clips = runs(6, every=4)
for name, draw in WAYS.items():
    result = scored(redrawn(clips, draw), [head])
    figures = [
        f"{result['images'][key]['value']:.3f}"
        for key in ("temporal consistency", "temporal consistency of boxes", "consistency")
    ]
    print(f"| {name} | {' | '.join(figures)} | {interval(result['heads']['BEVDet']['mAP'])} |", flush=True)
