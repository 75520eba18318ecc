"""Training any head on nuScenes-format datasets."""

import copy
from collections.abc import Iterable
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from magicbev.cards import Provenance
from magicbev.errors import InputError
from magicbev.heads import Example, Head, HeadInfo, load_head
from magicbev.heads.registry import head_class
from magicbev.scene import Observation, Scene
from magicbev.scene.perception import STEP, STEP_SLACK
from magicbev.scene.scene import Lazy
from magicbev.training.frames import DatasetFrames, Key
from magicbev.training.recipe import HeadRecipe, matching
from magicbev.training.task import Samples, Task
from magicbev.viz.overview import marks, overview

_SURVEYED = 1000


class HeadSamples(Samples):
    """Examples, collated by a copy of the head that stays on the CPU."""

    def __init__(self, frames: DatasetFrames, head: Head, kept: int = 0) -> None:
        self.frames, self.licence, self._head = frames, frames.licence, copy.deepcopy(head)
        self._most_kept = kept
        self._kept: dict[Key, Scene] = {}

    def batch(self, step: int, rngs: list[np.random.Generator]) -> Any:
        return self._head.collate([self.example(rng) for rng in rngs])

    def example(self, rng: np.random.Generator) -> Example:
        """One frame, between as many others as the head asks for."""
        number, frame = self.frames.draw(rng, 0)
        scenes = Lazy(lambda each: self._scene((number, each)), range(len(self.frames.clips[number])))
        history, future = scenes[:frame][::-1][: self._head.history], scenes[frame + 1 :][: self._head.future]
        # Frames that were drawn apart show other worlds, and one that was rejected leaves a gap.
        now, is_video = scenes[frame], self.frames.sources[number].is_video
        return Example(now, self._unbroken(now, history if is_video else ()), rng, self._unbroken(now, future))

    def _unbroken(self, first: Scene, others: Iterable[Scene]) -> list[Scene]:
        most = 1.5e6 * (self._head.info.frame_interval or np.inf)
        pairs = takewhile(
            lambda pair: abs(pair[1].timestamp - pair[0].timestamp) < most, pairwise(chain([first], others))
        )
        return [scene for _, scene in pairs]

    def _scene(self, key: Key) -> Scene:
        """Frames are drawn at random, so the first that come are as good to keep as any."""
        scene = self._kept.get(key) or self.frames.clips[key[0]][key[1]]
        return self._kept.setdefault(key, scene) if len(self._kept) < self._most_kept else scene


class HeadTask(Task):
    """The head's own losses, summed."""

    samples: HeadSamples

    def __init__(self, recipe: HeadRecipe) -> None:
        super().__init__()
        frames, self.head = DatasetFrames(recipe), _first_head(recipe)
        rigs, interval = frames.survey()
        if self.head.future and not (interval and abs(interval - STEP) <= STEP_SLACK):
            found = f"are {interval:.2f} s apart" if interval else "stand alone"
            raise InputError(f"{recipe.head} learns from clips at 2 frames a second, and these frames {found}.")
        if self.head.future and not all(source.is_video for source in frames.sources):
            raise InputError(f"{recipe.head} follows objects from frame to frame. Generate its data with --video.")
        views = np.degrees(np.concatenate([rig.fields_of_view for rig in rigs])).round(1)
        self.head.train().info = HeadInfo(
            imagery=frames.imagery,  # type: ignore[arg-type]
            frame_interval=round(interval, 2) if (self.head.history or self.head.future) and interval else None,
            fields_of_view=(views.min(), views.max()),
            trained_on=frames.description,
            scenes=sorted({*self.head.info.scenes, *frames.scenes}),
        )
        _freeze(self.head, recipe.frozen)
        self.samples, rng = HeadSamples(frames, self.head, recipe.kept_frames), np.random.default_rng(recipe.seed)
        self.head.survey(self.samples.example(rng) for _ in range(min(len(frames.keys), _SURVEYED)))

    def forward(self, batch: Any) -> dict[str, Tensor]:
        losses = self.head.loss(batch)
        return {"loss": sum(losses.values(), torch.zeros(())), **losses}

    def export(self, folder: Path, provenance: Provenance) -> None:
        self.head.info = self.head.info.model_copy(update={"provenance": provenance})
        self.head.save_pretrained(folder)

    def picture(self) -> Image.Image:
        scene = self.samples.frames.clips[0][0]
        (prediction,), _ = self.head.predict([Observation.of(scene, self.head.needs_lidar)])
        return overview(scene, scene.images(), **marks(scene, [prediction]))


def _first_head(recipe: HeadRecipe) -> Head:
    kind = head_class(recipe.head)
    if recipe.start_from:
        return load_head(recipe.head, recipe.start_from).continued(recipe.start_from, **recipe.config)
    for key, method in (("encoder_from", "over_encoder"), ("imagenet", "load_imagenet")):
        if getattr(recipe, key) and not hasattr(kind, method):
            raise InputError(f"{recipe.head} cannot start from {key}. Leave that out.")
    head = kind.over_encoder(recipe.encoder_from, **recipe.config) if recipe.encoder_from else kind(**recipe.config)
    if recipe.imagenet:
        head.load_imagenet()
    return head


def _freeze(head: Head, patterns: list[str]) -> None:
    """A part that is wholly frozen also keeps its norms' statistics."""
    for name in matching([name for name, _ in head.named_parameters()], patterns):
        head.get_parameter(name).requires_grad_(False)
    for part in head.modules():
        if (weights := list(part.parameters())) and not any(weight.requires_grad for weight in weights):
            part.eval()
