"""Whether training works on real images: python benchmarks/overfit.py DATAROOT OUT

Learns a dataroot of a few keyframes by heart. Prints the PSNR of what each layout then draws (rows) against each
frame's reconstruction by the autoencoder (columns), and writes both to OUT/compared.jpg.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from magicbev import MagicBEVPipeline
from magicbev.data.nuscenes import Dataset
from magicbev.workflows.train import train

if __name__ == "__main__":
    root, out = sys.argv[1], Path(sys.argv[2])
    model = train(Path(__file__).parent.parent / "train/recipes/overfit.yaml", out / "run", [f"data={root}"])
    pipe, scenes = MagicBEVPipeline.from_pretrained(model), [scene for clip in Dataset(root).clips for scene in clip]
    drawn = pipe(scene=scenes, generator=torch.Generator().manual_seed(0), output_type="np").images
    restored = pipe.decode(torch.stack([pipe.encode(scene.images()) for scene in scenes]), "np")
    print((-10 * np.log10([[np.square(first - second).mean() for second in restored] for first in drawn])).round(1))
    rows = [np.hstack(views) for pair in zip(restored, drawn, strict=True) for views in pair]
    Image.fromarray((255 * np.vstack(rows)).round().astype(np.uint8)).save(out / "compared.jpg")
