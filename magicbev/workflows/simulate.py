"""Write simulator clips as a dataset."""

from pathlib import Path

from tqdm import tqdm

from magicbev.data import simulator
from magicbev.data.nuscenes import DatasetWriter
from magicbev.viz import overview


def simulate(out: str | Path, clips: int, frames: int = 20, seed: int = 0, eventful: bool = False) -> Path:
    """Render `clips` new drives of `frames` frames at 2 Hz into a nuScenes-format dataset. Run again, it resumes."""
    out, drives = Path(out), simulator.simulate(clips, frames, seed, eventful)
    job = {"imagery": "simulator", "simulator": simulator.VERSION, "clips": clips, "frames": frames, "seed": seed}
    job |= {"eventful": True} if eventful else {}
    with DatasetWriter(out, drives, job) as writer:
        pending, total = writer.pending(), len(writer.keys)
        for clip, frame in tqdm(pending, "Simulating", total, initial=total - len(pending), unit="sample"):
            scene = drives[clip][frame]
            images = scene.images()
            if clip == frame == 0:
                overview(scene, images).save(out / "preview.png")
            writer.add((clip, frame), scene, images, {"model": "simulator", "seed": seed, "prompt": scene.prompt})
    return out
