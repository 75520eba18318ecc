"""`verify` on rendered held-out frames with planted faults: python benchmarks/verifying.py [JUDGE]

A fault takes one car, within 20 m and mostly in sight, out of the picture or out of the labels. Two frames of each clip
are judged clean and, if they have such a car, with each fault.
"""

import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from held_out import SOURCE

from magicbev import Clip
from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.simulator.stage import Stage
from magicbev.scene import sensing
from magicbev.workflows.verify import verify

NEAR = 20


def cases(scene, rng):
    yield "clean", scene
    boxes = sensing.observed(scene).boxes
    is_near = (np.linalg.norm(boxes.centers[:, :2], axis=1) < NEAR) & (boxes.notes["visibility"] >= 3)
    if len(cars := np.flatnonzero(is_near & (boxes.labels == 0))):
        without = Stage.of(scene).shot(scene.remove_box(rng.choice(cars)))
        yield "missing from the picture", replace(scene, boxes=boxes, recording=without.recording)
        yield "missing from the labels", replace(without, recording=scene.recording)


rng = np.random.default_rng(0)
kinds, scenes = zip(*(case for scene in SOURCE.spread(96) for case in cases(scene, rng)), strict=True)
clips = [Clip(str(number), [replace(scene, token="")]) for number, scene in enumerate(scenes)]
for clip in clips:  # or the copies of a frame would share their annotations' tokens
    notes = clip[0].boxes.notes.copy()
    notes["track"] = [clip.name + track for track in notes["track"]]
    clip.frames[0] = replace(clip[0], boxes=replace(clip[0].boxes, notes=notes))
with tempfile.TemporaryDirectory() as folder:
    with DatasetWriter(Path(folder, "data"), clips, {"imagery": "simulator"}) as writer:
        for key in writer.pending():
            writer.add(key, clips[key[0]][0], None, {})
    result = verify(Path(folder, "data"), Path(folder, "out"), *sys.argv[1:])
rejected = Counter(kinds[int(sample["clip"])] for sample in result["samples"] if not sample["accepted"])
for kind, count in Counter(kinds).items():
    print(f"{kind}: {rejected[kind]} of {count} rejected, {rejected[kind] / count:.1%}")
