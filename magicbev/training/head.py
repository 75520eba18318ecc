"""Training any head on nuScenes-format datasets."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from magicbev.cards import Provenance
from magicbev.heads import Example, Head, HeadInfo, load_head
from magicbev.heads.registry import head_class
from magicbev.scene import Observation
from magicbev.training.frames import DatasetFrames
from magicbev.training.recipe import HeadRecipe
from magicbev.training.task import Samples, Task
from magicbev.viz import overview

_SHOWN_SCORE = 0.25


class HeadSamples(Samples):
    """Examples, collated by a copy of the head that stays on the CPU."""

    def __init__(self, frames: DatasetFrames, head: Head) -> None:
        self.frames, self.licence, self._head = frames, frames.licence, copy.deepcopy(head)

    def batch(self, step: int, rngs: list[np.random.Generator]) -> Any:
        examples = []
        for rng in rngs:
            number, frame = self.frames.draw(rng, step)
            clip = self.frames.clips[number]
            history = [clip[frame - back] for back in range(1, min(frame, self._head.history) + 1)]
            examples.append(Example(clip[frame], history, rng))
        return self._head.collate(examples)


class HeadTask(Task):
    """The head's own losses, summed."""

    samples: HeadSamples

    def __init__(self, recipe: HeadRecipe) -> None:
        super().__init__()
        frames, kind = DatasetFrames(recipe), head_class(recipe.head)
        if recipe.start_from is None:
            self.head = kind(**recipe.config)
            if recipe.imagenet:
                self.head.load_imagenet()
        else:
            trained = load_head(recipe.head, recipe.start_from)
            self.head = kind(**trained.saved_config | recipe.config).filled(trained.state_dict(), recipe.start_from)
        rigs, interval = frames.survey()
        views = np.degrees(np.concatenate([rig.fields_of_view for rig in rigs])).round(1)
        self.head.train().info = HeadInfo(
            imagery=frames.imagery,  # type: ignore[arg-type]
            frame_interval=round(interval, 2) if self.head.history and interval else None,
            fields_of_view=(views.min(), views.max()),
            trained_on=frames.description,
        )
        self.samples = HeadSamples(frames, self.head)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        losses = self.head.loss(batch)
        return {"loss": sum(losses.values()), **losses}

    def export(self, folder: Path, provenance: Provenance) -> None:
        self.head.info = self.head.info.model_copy(update={"provenance": provenance})
        self.head.save_pretrained(folder)

    def picture(self) -> Image.Image:
        scene = self.samples.frames.clips[0][0]
        (prediction,), _ = self.head.predict([Observation.of(scene, self.head.needs_lidar)])
        found = None if prediction.boxes is None else prediction.boxes[prediction.scores >= _SHOWN_SCORE]
        return overview(scene, scene.images(), found=found)
