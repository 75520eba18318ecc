"""What a command's SOURCE may be: a scene file, a nuScenes-format dataroot, MagicDrive's demo samples, or `sim:N`."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from magicbev.data import simulator
from magicbev.data.demo_samples import read_sample
from magicbev.data.nuscenes import Dataset
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene, sensing
from magicbev.scene.scene import Lazy
from magicbev.storage import digest

_FILE_RATE = 6.0


@dataclass(frozen=True, eq=False)
class Source:
    """Clips, and where they came from."""

    name: str
    """As `open_source` takes it, from any folder."""
    clips: list[Clip]
    fingerprint: str
    """Changes when the layouts do."""
    imagery: str | None
    """`real` or `simulator`; None for a scene file, which has no images."""
    split: str | None = None
    dataset: Dataset | None = None
    record: dict[str, Any] = field(default_factory=dict)
    """How magicbev made it, if it did."""

    @property
    def identity(self) -> dict[str, Any]:
        """What a job records of it."""
        return {"source": self.name, "layouts": self.fingerprint, "split": self.split}

    @property
    def drawn(self) -> tuple[tuple[int, int], float] | None:
        """The arguments of `Rig.crops` that give the part of its images that a generator drew; None if none did."""
        if "image_size" not in self.record:
            return None
        height, width = self.record["image_size"]
        return (height, width), self.record["keep_width"] if self.record["source_size"] else 1.0

    @property
    def is_video(self) -> bool:
        """Whether a clip's frames show one world. Recorded and rendered ones do, and those drawn apart do not."""
        return self.drawn is None or "video" in self.record

    @property
    def is_held_out(self) -> bool:
        """Whether it has validation scenes, or was generated from some."""
        if self.dataset is None:  # a demo sample does not say which split it is from
            return self.imagery is not None
        return self.dataset.is_held_out or bool(self.record.get("held_out"))

    def in_motion(self, frame_rate: float | None) -> "Source":
        """At another frame rate, if one is given. A scene file becomes a clip."""
        if self.imagery is None:
            return replace(self, clips=[Clip.from_file(self.name, _FILE_RATE if frame_rate is None else frame_rate)])
        if frame_rate is None:
            return self
        # Measured first, so that a box which buildings hide in two frames is hidden between them too.
        clips = (replace(c, frames=Lazy(partial(_observed, c), range(len(c)))) for c in self.clips)
        return replace(self, clips=[clip.at_rate(frame_rate) for clip in clips])

    def thinned(self, every: int) -> "Source":
        """Only every so many frames of each clip."""
        if every < 1:
            raise InputError(f"--every must be at least 1, got {every}.")
        return replace(self, clips=[replace(clip, frames=clip.frames[::every]) for clip in self.clips])

    def spread(self, count: int) -> list[Scene]:
        """So many scenes, or all if it has fewer: from as many clips as can be, and evenly through each."""
        clips = [self.clips[int(i)] for i in np.linspace(0, len(self.clips), min(count, len(self.clips)), False)]
        shares = [
            min(len(own), len(clip)) for own, clip in zip(np.array_split(range(count), len(clips)), clips, strict=True)
        ]
        return [clip[int((i + 0.5) * len(clip) / n)] for clip, n in zip(clips, shares, strict=True) for i in range(n)]

    def limited(self, samples: int | None) -> "Source":
        """Only the first `samples` frames."""
        if samples is None:
            return self
        if samples < 1:
            raise InputError(f"The limit must be at least 1 sample, got {samples}.")
        clips = []
        for clip in self.clips:
            if samples > 0:
                clips.append(replace(clip, frames=clip.frames[:samples]))
            samples -= len(clip)
        return replace(self, clips=clips)


def _observed(clip: Clip, frame: int) -> Scene:
    return sensing.observed(clip[frame])


def open_source(source: str | Path, split: str | None = None) -> Source:
    """Open a source. Nothing is rendered, and no image is read."""
    path = Path(source)
    if _is_dataset(path):
        dataset = Dataset(path, split)
        record = dataset.record or {}
        imagery = record.get("imagery", "real")
        return Source(
            str(path.resolve()), dataset.clips, dataset.index.folder.name, imagery, dataset.split, dataset, record
        )
    simulated = re.fullmatch(r"sim:([0-9]{1,9})", str(source))
    if not simulated and not path.exists():
        raise InputError(
            f"There is no {source}. Give a scene file, a nuScenes dataroot, or sim:N for N simulator clips."
        )
    if split is not None:
        raise InputError(f"--split picks among a dataset's scenes, and {source} is not a dataset. Leave it out.")
    if simulated:
        return Source(str(source), simulator.held_out(int(simulated[1])), f"simulator-{simulator.VERSION}", "simulator")
    if samples := sorted(path.glob("*.pth")) if path.is_dir() else [path] * (path.suffix == ".pth"):
        clips = [Clip(each.stem, Lazy(partial(_sample, each), range(1))) for each in samples]
        stats = [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in samples]
        return Source(str(path.resolve()), clips, digest(stats), "real")
    clips = [Clip(path.stem, [Scene.from_file(path)])]
    return Source(str(path.resolve()), clips, digest(path.read_bytes().hex()), None)


def open_any(source: str | Path, split: str | None) -> Source:
    """For a `split` that is meant for datasets, among sources of all kinds."""
    return open_source(source, split if _is_dataset(Path(source)) else None)


def _is_dataset(path: Path) -> bool:
    return path.is_dir() and (not any(path.glob("*.pth")) or any(path.glob("*/sample.json")))


def _sample(path: Path, _: int) -> Scene:
    return read_sample(path)
