"""The frames that a run trains on, and how they are drawn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from magicbev.data import simulator
from magicbev.scene import Clip, Rig
from magicbev.scene.scene import Lazy
from magicbev.training import mixing
from magicbev.training.recipe import DataRecipe
from magicbev.training.task import Samples

Key = tuple[int, int]
"""A clip's index and a frame's."""

_FIRST_SCENES, _SURVEYED_CLIPS = 64, 50


class Frames(ABC):
    """Clips, with what a checkpoint records of them."""

    clips: Sequence[Clip]
    imagery = "simulator"
    licence = Samples.licence
    description: str
    scenes: Sequence[str] = ()

    @abstractmethod
    def draw(self, rng: np.random.Generator, step: int) -> Key:
        """The last frame of a window."""

    @abstractmethod
    def identity(self, key: Key) -> object:
        """What tells this frame from every other, in any run."""


class SimulatorFrames(Frames):
    """`scenes` short clips, each in a town of its own. Each has at least two frames, as a town is slow to make."""

    def __init__(self, scenes: int, size: tuple[int, int], length: int = 1, per_step: float | None = None) -> None:
        self.clips = Lazy(partial(simulator.training_clip, size=size, frame_count=max(length, 2)), range(scenes))
        self.description = f"magicbev's simulator, version {simulator.VERSION}, training seeds, on varied rigs"
        self._length, self._per_step = length, per_step

    def draw(self, rng: np.random.Generator, step: int) -> Key:
        known = len(self.clips) if self._per_step is None else _FIRST_SCENES + int(step * self._per_step)
        return int(rng.integers(min(known, len(self.clips)))), int(rng.integers(self._length - 1, max(self._length, 2)))

    def identity(self, key: Key) -> object:
        return "simulator", simulator.VERSION, key


class DatasetFrames(Frames):
    """Every window of `length` frames in a recipe's datasets."""

    def __init__(self, recipe: DataRecipe, length: int = 1) -> None:
        sources = mixing.open_mix(recipe)
        self.imagery = "real" if any(source.imagery == "real" for source in sources) else "simulator"
        self.clips = [clip for source in sources for clip in source.clips]
        self.sources = [source for source in sources for _ in source.clips]
        """Of each clip."""
        self.scenes = sorted({clip.origin for clip in self.clips})
        self.keys = np.array([(c, frame) for c, clip in enumerate(self.clips) for frame in range(len(clip))], np.int32)
        self._cumulative = np.cumsum(mixing.chances(recipe, sources, length))

        names = ", ".join(Path(source.name).name for source in sources[:3]) + " and others" * (len(sources) > 3)
        split = f", split {sources[0].split}" if sources[0].split else ""
        drawn = sum(len(clip) for clip, source in zip(self.clips, self.sources, strict=True) if source.drawn)
        self.description = f"{len(self.keys)} {self.imagery} frames in {len(self.clips)} clips, from {names}{split}"
        self.description += f", of which {drawn} are generated" * bool(drawn)
        if self.imagery == "real":
            is_nuscenes = all(source.dataset.is_nuscenes for source in sources if source.dataset)
            self.licence = "nuScenes' terms of use, CC BY-NC-SA 4.0" if is_nuscenes else "not recorded"

    def draw(self, rng: np.random.Generator, step: int) -> Key:
        clip, frame = self.keys[np.searchsorted(self._cumulative, rng.random() * self._cumulative[-1], side="right")]
        return int(clip), int(frame)

    def identity(self, key: Key) -> object:
        return (self.sources[key[0]].name, self.sources[key[0]].fingerprint), self.clips[key[0]].token, key[1]

    def survey(self) -> tuple[list[Rig], float | None]:
        """The rigs of some clips, and the usual seconds between their frames."""
        firsts = [list(clip.frames[:2]) for clip in self.clips[:: -(-len(self.clips) // _SURVEYED_CLIPS)]]
        gaps = [(pair[1].timestamp - pair[0].timestamp) / 1e6 for pair in firsts if len(pair) == 2]
        return [pair[0].rig for pair in firsts], float(np.median(gaps)) if gaps else None
