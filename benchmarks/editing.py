"""Whether the built-in detector sees what `pipe.edit` did: python benchmarks/editing.py

In one rendered frame of each held-out clip, one edit both inserts a car on the road and removes another, each within
25 m and at least 95% in sight. A car is found if a detected car with a score of 0.25 or more lies within 2 m.
"""

import numpy as np
import torch
from held_out import runs

from magicbev import MagicBEVPipeline, load_head
from magicbev.scene import Observation, sensing

pipe, head = MagicBEVPipeline.from_pretrained("builtin"), load_head("bevdet")
pipe.set_progress_bar_config(disable=True)


def in_sight(scene, occluders):
    near = np.linalg.norm(scene.boxes.centers[:, :2], axis=1) < 25
    return near & (scene.boxes.labels == 0) & (sensing.visible_shares(scene.boxes, scene.cameras, occluders) >= 0.95)


def inserted(scene, rng):
    """With a car on the road that is clear of the ego car and of other boxes, or None if there is no room."""
    road = np.argwhere(scene.bev_map.rasterize(25)[0]) / 2 - 25
    for center in rng.permutation(road)[:200]:
        if np.linalg.norm(np.r_[scene.boxes.centers[:, :2], [[1.4, 0]]] - center, axis=1).min() > 6:
            edited = scene.add_box("car", center, yaw=np.pi * rng.integers(2) + rng.normal(0, 0.2))
            if in_sight(edited, scene.recording.occluders())[-1]:
                return edited
    return None


def found(scene, centers):
    (prediction,), _ = head.predict([Observation.of(scene)])
    cars = prediction.boxes[(prediction.boxes.labels == 0) & (prediction.scores >= 0.25)].centers
    return (np.linalg.norm(centers[:, None, :2] - cars[:, :2], axis=-1) < 2).any(axis=1).tolist()


results = {"inserted": [], "removed": [], "those same cars before the edit": []}
for seed, (scene,) in enumerate(runs(1)):
    rng = np.random.default_rng(seed)
    edited = inserted(scene, rng) or scene
    new = edited.boxes.centers[len(scene.boxes) :]
    gone = rng.permutation(np.flatnonzero(in_sight(scene, scene.recording.occluders())))[:1]
    edited = edited.remove_box(gone[0]) if len(gone) else edited
    after = edited.with_images(pipe.edit(scene, edited, generator=torch.Generator().manual_seed(seed)).images[0])
    results["inserted"] += found(after, new)
    results["removed"] += found(after, scene.boxes.centers[gone])
    results["those same cars before the edit"] += found(scene, scene.boxes.centers[gone])
for name, own in results.items():
    print(f"{name}: {sum(own)} of {len(own)} found")
