"""What --fast costs in quality: python benchmarks/fast.py SOURCE OUT [--model M] [--head NAME=WEIGHTS] [...]

The same layouts and seeds are drawn both ways, and scored. Other options go to `magicbev generate`. It resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from magicbev.journal import UNFINISHED


def made(out, *arguments):
    if not out.exists() or (out / UNFINISHED).exists():
        subprocess.run([sys.executable, "-m", "magicbev", *arguments, "--out", out], check=True)
    return out


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source")
parser.add_argument("out", type=Path)
parser.add_argument("--head", default="bevdet")
settings, options = parser.parse_known_args()
figures = {}
for path, switch in (("fast", ["--fast"]), ("exact", [])):
    data = made(settings.out / path, "generate", settings.source, *options, *switch)
    report = made(settings.out / f"{path}-score", "score", data, "--head", settings.head)
    result = json.loads((report / "score.json").read_bytes())
    (head,) = result["heads"].values()
    figures[path] = {"mAP": head["mAP"], "consistency": result["images"]["consistency"]}
for name, exact in figures["exact"].items():
    fast = figures["fast"][name]
    print(
        f"{name}: {fast['value']:.3f} fast, {exact['value']:.3f} exact, which is {fast['value'] / exact['value']:.3f}"
    )
