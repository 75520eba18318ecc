"""The training loader's speed and memory: python benchmarks/loader.py DATAROOT

DATAROOT needs nuScenes' 1600x900 JPEGs and maps; a few keyframes will do. For memory, its index is repeated until it
has as many samples as trainval, and each worker's private memory is read after it has made 100 samples.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from accelerate import Accelerator

from magicbev.data.nuscenes import Dataset
from magicbev.training.generator.task import GeneratorTask
from magicbev.training.loader import batches
from magicbev.training.recipe import load_recipe

RECIPE = Path(__file__).parent.parent / "train/recipes/smoke.yaml"
# The published layout and image size. The networks play no part.
SETTINGS = [f"data={sys.argv[1]}", "image_size=[224, 400]", "steps=1000000", "reword_captions=false"]
SETTINGS += ["controlnet={convention: magicdrive, map_channels: [4, 4, 4, 4]}"]
TRAINVAL = 34149


def loader(*overrides):
    multiprocessing.set_start_method("fork", force=True)
    recipe, accelerator = load_recipe(RECIPE, [*SETTINGS, *overrides]), Accelerator(cpu=True)
    task = GeneratorTask(recipe)
    task.set_up(accelerator)
    return batches(task.samples, recipe, 0, accelerator)


def rate(*overrides):
    samples = loader("workers=1", "batch_size=3", *overrides)
    next(samples), next(samples)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < 8:
        count += len(next(samples).images)
    return count / (time.perf_counter() - start)


def own_memory(process):
    """Megabytes that it shares with no other process and no file."""
    return sum(area.private_dirty for area in process.memory_maps() if not area.path.startswith("/")) / 1e6


def anonymous_memory():
    return sum(area.anonymous for area in psutil.Process().memory_maps()) / 1e6


def memory(workers):
    samples = loader(f"workers={workers}", "cache=false", "reduced_decoding=true")
    for _ in islice(samples, 100 * workers):
        pass
    each = np.mean([own_memory(child) for child in psutil.Process().children() if child.name() == "pt_data_worker"])
    return f"{workers} workers: {each:.0f} MB in each, {anonymous_memory():.0f} MB in the main process"


def enlarge(index):
    copies = -(-TRAINVAL // len(index.samples))
    samples, captures, boxes = (np.tile(array, copies) for array in (index.samples, index.captures, index.boxes))
    shifts = np.repeat(np.arange(copies), len(index.samples))[:, None]
    samples["captures"] += shifts * len(index.captures)
    samples["boxes"] += shifts * len(index.boxes)
    clips = [index.clips[0] | {"start": start, "stop": start + 40} for start in range(0, len(samples) - 40, 40)]
    (index.folder / "clips.json").write_text(json.dumps(clips))
    for name, array in {"samples": samples, "captures": captures, "boxes": boxes}.items():
        (index.folder / f"{name}.npy").unlink()
        np.save(index.folder / f"{name}.npy", array)
    return f"{len(samples)} samples and {len(boxes)} boxes"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        print(f"Published preprocessing: {rate('cache=false'):.1f} samples a second")
        print(f"Reduced decoding: {rate('cache=false', 'reduced_decoding=true'):.1f}")
        print(f"From the cache: {rate():.0f}")
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            print(fresh.submit(memory, 1).result())
            print(f"With {enlarge(Dataset(sys.argv[1]).index)}:", *fresh.map(memory, (1, 4)), sep="\n")
