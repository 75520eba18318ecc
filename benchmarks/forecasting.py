"""UniAD and ViDAR on rendered held-out clips, and with the images blanked.

python benchmarks/forecasting.py HEAD[=WEIGHTS]... [--every N] [--frames F] [--no-blank]
"""

import argparse

from held_out import interval, redrawn, runs, scored
from PIL import Image

BASELINES = ("constant_velocity", "held_still", "truth_held_still", "shuffled")

parser = argparse.ArgumentParser()
parser.add_argument("heads", nargs="+")
parser.add_argument("--every", type=int, default=2, help="take every so many of the 48 clips")
parser.add_argument("--frames", type=int, default=12, help="in a row of each")
parser.add_argument("--no-blank", action="store_true")
options = parser.parse_args()

clips, grey = runs(options.frames, options.every), [Image.new("RGB", (400, 224), "grey")] * 6
seeing = scored(clips, options.heads)["heads"]
blind = (
    {} if options.no_blank else scored(redrawn(clips, lambda _, scenes: [grey] * len(scenes)), options.heads)["heads"]
)
for head, figures in seeing.items():
    for name, figure in figures.items():
        shown = {"": figure, "blanked ": blind.get(head, {}).get(name, {})}
        columns = [label + interval(own) for label, own in shown.items() if own.get("low") is not None]
        columns += [f"{key} {figure[key]:.3f}" for key in BASELINES if figure.get(key) is not None]
        print(f"{head} {name}: {'; '.join(columns)}")
