"""What each part of the generator's recipe is worth: python benchmarks/ablation.py OUT [VARIANT ...] [key=value ...]

Each variant is trained by train/recipes/ablation.yaml, draws 96 held-out frames, and is scored by the built-in BEVDet.
What is already in OUT is not done again.
"""

import json
import sys
from pathlib import Path

from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from magicbev.workflows.train import train

RECIPE = Path(__file__).parent.parent / "train/recipes/ablation.yaml"
NO_LINKS, NO_FOREGROUND = "controlnet.overlap_channels=null", "foreground_weight=0"
VARIANTS = {
    "tokens": ["controlnet.geometry_channels=null", NO_LINKS, NO_FOREGROUND],
    "geometry": [NO_LINKS, NO_FOREGROUND],
    "foreground": [NO_LINKS],
    "no-neighbours": [NO_LINKS, "unet.neighbour_attention=null"],
    "links": [],
}

if __name__ == "__main__":
    out, overrides = Path(sys.argv[1]), [word for word in sys.argv[2:] if "=" in word]
    for name in [word for word in sys.argv[2:] if "=" not in word] or VARIANTS:
        run, data, scores = (out / name / part for part in ("run", "data", "score"))
        if not (data / "magicbev.json").exists():
            generate("sim:48", data, train(RECIPE, run, VARIANTS[name] + overrides), every=10, batch_size=8)
        if not scores.exists():
            score(data, scores)
        result = json.loads((scores / "score.json").read_text())
        head, consistency = result["heads"]["bevdet"], result["images"]["consistency"]["value"]
        figures = ["{value:.3f} ({low:.3f} to {high:.3f})".format(**head[figure]) for figure in ("mAP", "road IoU")]
        print(f"| {name} | {' | '.join(figures)} | {consistency:.3f} |")
