"""The built-in generator on held-out layouts: python benchmarks/builtin.py [autoencoder] [generator]"""

import sys
from dataclasses import replace

import numpy as np
import torch
from held_out import SOURCE, interval, redrawn, scored

from magicbev import MagicBEVPipeline
from magicbev.data import simulator
from magicbev.metrics.consistency import consistency, overlap_errors
from magicbev.scene import sensing
from magicbev.scene.raycast import Rays, Solids, cast


def owners(scene):
    return cast(Rays.from_rig(scene.rig, simulator.IMAGE_SIZE), Solids.cuboids(scene.boxes)).solid.numpy()


def autoencoder(pipe):
    clips = [replace(clip, frames=list(map(sensing.observed, clip.frames[::4]))) for clip in SOURCE.clips]
    whole, distant = [], []

    def restore(_, scenes):
        for index, scene in enumerate(scenes):
            images = scene.images()
            yield (restored := pipe.decode(pipe.encode(images)[None])[0])
            if index != 1:
                continue
            errors = np.square((np.array(restored, np.float32) - np.array(images)) / 255).mean(axis=-1)
            whole.append(errors.mean())
            distant.append(
                errors[np.isin(owners(scene), np.flatnonzero(np.linalg.norm(scene.boxes.centers, axis=1) > 30))]
            )

    figures = scored(redrawn(clips, restore))["heads"]["bevdet"]
    psnr = [-10 * np.log10(np.mean(errors)) for errors in (whole, np.concatenate(distant))]
    print(f"autoencoder: {psnr[0]:.1f} dB, and {psnr[1]:.1f} dB within boxes beyond 30 m")
    print(f"its reconstructions: mAP {interval(figures['mAP'])}, road IoU {interval(figures['road IoU'])}")


def generator(pipe, scenes):
    def draw(scene, seed):
        return pipe(scene=scene, generator=torch.Generator().manual_seed(seed)).images[0]

    rows, overlaps = [], []
    for seed, scene in enumerate(scenes):
        day, owner = replace(scene, prompt="Day, suburb"), owners(scene)
        largest = np.bincount(owner[owner >= 0]).argmax()
        without = replace(day, boxes=day.boxes[np.arange(len(day.boxes)) != largest])
        drawn, removed, night = (draw(each, seed) for each in (day, without, replace(day, prompt="Night, suburb")))
        change = np.abs(np.array(drawn, float) - np.array(removed))
        rows.append([change[owner == largest].mean(), change[owner != largest].mean(), np.mean(drawn), np.mean(night)])
        swapped = [drawn[0], draw(day, seed + 100)[1], *drawn[2:]]
        overlaps.append([overlap_errors(images, scene.rig) for images in (drawn, swapped, scene.images())])
    means = np.mean(rows, axis=0) / 255
    print("removing the largest box changes its pixels by {:.3f}, and the others by {:.3f}".format(*means[:2]))
    print("brightness by day {:.2f}, and by night {:.2f}".format(*means[2:]))
    figures = [consistency(errors) for errors in np.swapaxes(overlaps, 0, 1)]
    print("consistency {:.2f}; with another seed's front view {:.2f}; rendered {:.2f}".format(*figures))


if __name__ == "__main__":
    pipeline = MagicBEVPipeline.from_pretrained("builtin")
    pipeline.set_progress_bar_config(disable=True)
    middles = [clip[4] for clip in SOURCE.clips[::8]]
    parts = {
        "autoencoder": lambda: autoencoder(pipeline),
        "generator": lambda: generator(pipeline, middles),
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
