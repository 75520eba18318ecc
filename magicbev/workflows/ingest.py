"""Write your own recordings as a dataset."""

from pathlib import Path

from tqdm import tqdm

from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.own import read_manifest
from magicbev.journal import Journal
from magicbev.viz import overview


def ingest(manifest: str | Path, out: str | Path) -> Path:
    """Undistort the manifest's images and write a nuScenes-format dataset of real imagery. Run again, it resumes."""
    out = Path(out)
    Journal.check(out)
    clips, fingerprint = read_manifest(Path(manifest))
    with DatasetWriter(out, clips, {"imagery": "real", "manifest": fingerprint}) as writer:
        for clip, frame in tqdm(writer.pending(), "Converting", unit="sample"):
            scene = clips[clip][frame]
            images = scene.images()
            if clip == frame == 0:
                overview(scene, images).save(out / "preview.png")
            writer.add((clip, frame), scene, images, {"prompt": scene.prompt})
    return out
