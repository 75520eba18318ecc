"""Training any head on nuScenes-format datasets."""

from pathlib import Path

import numpy as np
from torch import Tensor

from magicbev.data.sources import open_source
from magicbev.errors import InputError
from magicbev.heads import Example, HeadInfo, load_head
from magicbev.heads.registry import head_class
from magicbev.training.recipe import HeadRecipe
from magicbev.training.task import Task


class HeadTask(Task):
    """The head's own losses, summed."""

    def __init__(self, recipe: HeadRecipe) -> None:
        super().__init__()
        if any(name.startswith("sim:") for name in recipe.data):
            raise InputError("sim:N is the held-out set. Train on the output of `magicbev simulate`.")
        sources = [open_source(name, recipe.split) for name in recipe.data]
        if len(kinds := {source.imagery for source in sources}) > 1 or None in kinds:
            raise InputError("A head trains on datasets of one kind of imagery, either simulator or real.")
        self._clips = [clip for source in sources for clip in source.clips]
        self._starts = np.cumsum([0, *map(len, self._clips)])

        if recipe.start_from is None:
            self.head = head_class(recipe.head)(**recipe.config)
            if recipe.imagenet:
                self.head.load_imagenet()
        else:
            self.head = load_head(recipe.head, recipe.start_from)
        self.head.train()
        firsts = [clip.frames[:2] for clip in self._clips[:: -(-len(self._clips) // 50)]]
        gaps = [(pair[1].timestamp - pair[0].timestamp) / 1e6 for pair in firsts if len(pair) == 2]
        views = np.degrees(np.concatenate([pair[0].rig.fields_of_view for pair in firsts])).round(1)
        self.head.info = HeadInfo(
            imagery=kinds.pop(),  # type: ignore[arg-type]
            frame_interval=round(float(np.median(gaps)), 2) if self.head.history and gaps else None,
            fields_of_view=(views.min(), views.max()),
            trained_on=f"{self._starts[-1]} frames of {len(self._clips)} clips, split {sources[0].split or 'none'}",
        )

    def batch(self, rngs: list[np.random.Generator]) -> list[Example]:
        examples = []
        for rng in rngs:
            number = rng.integers(self._starts[-1])
            index = int(np.searchsorted(self._starts, number, side="right")) - 1
            clip, frame = self._clips[index], int(number - self._starts[index])
            history = [clip[frame - back] for back in range(1, min(frame, self.head.history) + 1)]
            examples.append(Example(clip[frame], history, rng))
        return examples

    def forward(self, batch: list[Example]) -> dict[str, Tensor]:
        losses = self.head.loss(batch)
        return {"loss": sum(losses.values()), **losses}

    def export(self, folder: Path) -> None:
        self.head.save_pretrained(folder)
