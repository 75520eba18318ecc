"""What a command's SOURCE may be: a scene file, a nuScenes-format dataroot, or `sim:N`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene
from magicbev.storage import digest


@dataclass(frozen=True, eq=False)
class Source:
    """Clips, and where they came from."""

    clips: list[Clip]
    fingerprint: str
    """Changes when the layouts do."""
    imagery: str | None
    """`real` or `simulator`; None for a scene file, which has no images."""
    split: str | None = None
    dataset: Dataset | None = None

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


def open_source(source: str | Path, split: str | None = None) -> Source:
    """Open a source. Nothing is rendered, and no image is read."""
    path = Path(source)
    if path.is_dir():
        dataset = Dataset(path, split)
        imagery = (dataset.record or {}).get("imagery", "real")
        return Source(dataset.clips, dataset.index.folder.name, imagery, dataset.split, dataset)
    simulated = re.fullmatch(r"sim:([0-9]{1,9})", str(source))
    if not simulated and not path.is_file():
        raise InputError(
            f"There is no {source}. Give a scene file, a nuScenes dataroot, or sim:N for N simulator clips."
        )
    if split is not None:
        raise InputError(f"--split picks among a dataset's scenes, and {source} is not a dataset. Leave it out.")
    if simulated:
        return Source(simulator.held_out(int(simulated[1])), f"simulator-{simulator.VERSION}", "simulator")
    return Source([Clip(path.stem, [Scene.from_file(path)])], digest(path.read_bytes().hex()), None)
