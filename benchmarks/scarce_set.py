"""The study's stand-in for real data, short of night, rain, buses and barriers: python benchmarks/scarce_set.py OUT

A clip is two frames, 4 s apart. Nine in ten of the clips at night or in rain are left out, and nine in ten of the rest
are rendered without those two classes.
"""

import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from magicbev.data import simulator
from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.simulator.stage import Stage
from magicbev.scene.captions import conditions

CLIPS, KEPT = 200, 0.1


def without(scene, classes):
    return Stage.of(scene).shot(scene.with_boxes(scene.boxes[~np.isin(scene.boxes.names, classes)]))


def scarce_clips(rng):
    for clip in simulator.simulate(10 * CLIPS, 9, seed=50):
        if not {"night", "rain"} & set(conditions(clip[0].prompt)) or rng.random() < KEPT:
            classes = [] if rng.random() < KEPT else ["bus", "barrier"]
            yield replace(clip, frames=[without(scene, classes) for scene in clip.frames[::8]])


if __name__ == "__main__":
    clips = list(tqdm(islice(scarce_clips(np.random.default_rng(0)), CLIPS), "Choosing", CLIPS))
    with DatasetWriter(Path(sys.argv[1]), clips, {"imagery": "simulator"}) as writer:
        for clip, frame in tqdm(writer.pending(), "Rendering"):
            writer.add((clip, frame), clips[clip][frame], None, {})
