"""Heads on rendered images: python benchmarks/detector.py [HEAD ...]

Five frames in a row of each held-out clip, after one more that serves only as history.
"""

import sys

from held_out import interval, runs, scored

clips = runs(6)
result = scored(clips, sys.argv[1:] or ["bevdet"], samples=[{"token": clip[0].token, "given": True} for clip in clips])
for name, figures in result["heads"].items():
    print(name, *(f"{key}: {interval(figures[key])}" for key in figures if "official" not in key), sep="\n  ")
