"""The generator's batches: frames from the cache or from their source, with dropout and timesteps drawn."""

import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL
from torch import Tensor
from tqdm import tqdm

from magicbev.errors import InputError
from magicbev.generator import latents
from magicbev.generator.layout import Layout, Slot
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.hub import weights_digest
from magicbev.scene import MAP_LAYERS, sensing
from magicbev.training.cache import Cache
from magicbev.training.frames import DatasetFrames, Frames, Key
from magicbev.training.generator import captions, stored
from magicbev.training.loader import ahead
from magicbev.training.recipe import GeneratorRecipe
from magicbev.training.task import Samples

_SLOT_STEP = (
    16  # a GPU plans its attention anew for each length; and with no slot the box encoder would get no gradient
)
_GIVEN_SPREAD = 3  # given views are trained from clean up to this many times `given_timestep`


class Batch(NamedTuple):
    """B scenes, which in video are the frames of windows in a row."""

    layout: dict[str, Tensor]
    """Still packed."""
    keeps_boxes: Tensor
    layers: Tensor
    images: Tensor
    """(B, V, ...) latents, or without a cache the pixels' bytes."""
    foreground: Tensor | None
    timesteps: Tensor
    """(B, V)."""
    seeds: list[int]
    text: list[str] | Tensor
    """Captions, or their embeddings."""


class _Scene(NamedTuple):
    layout: Layout
    keeps_boxes: Tensor
    layers: Tensor
    images: Tensor
    foreground: Tensor | None
    timesteps: Tensor
    seed: int
    caption: str


class GeneratorSamples(Samples):
    """Of one pipeline, whose autoencoder and preprocessing key the cache."""

    def __init__(self, recipe: GeneratorRecipe, frames: Frames, pipe: MagicBEVPipeline) -> None:
        self.frames, self.licence, self._recipe = frames, frames.licence, recipe
        self._info, self._format = pipe.info, pipe.layout_format
        self._timesteps = pipe.scheduler.config.num_train_timesteps
        self._vae, self._cache, self._texts = copy.deepcopy(pipe.vae), None, None
        if recipe.cache:
            settings = stored.FORMAT, self._format, recipe.reduced_decoding, bool(recipe.foreground_weight)
            self._cache = Cache(
                *settings, self._info.prompt_template, weights_digest(pipe.vae), pipe.vae.config.scaling_factor
            )
            is_frozen = not any(weight.requires_grad for weight in pipe.text_encoder.parameters())
            if is_frozen and not recipe.reword_captions and isinstance(frames, DatasetFrames):
                self._texts = Cache(weights_digest(pipe.text_encoder), pipe.tokenizer.get_vocab())

    @torch.no_grad()
    def fill_cache(self, pipe: MagicBEVPipeline, accelerator: Accelerator) -> None:
        """Encode this process's share of the datasets on its device. Simulator scenes are made when first drawn."""
        if self._cache is None or not isinstance(self.frames, DatasetFrames):
            return
        own = slice(accelerator.process_index, None, accelerator.num_processes)
        keys = [(clip, frame) for clip, frame in self.frames.keys[own].tolist()]
        keys = [key for key in keys if self.frames.identity(key) not in self._cache]
        if keys:
            read = ahead(partial(self._read_nth, keys), range(len(keys)), self._recipe.workers, accelerator.device)
            for key, tensors in zip(tqdm(keys, "Caching", disable=not accelerator.is_main_process), read, strict=True):
                self._cache.put(self.frames.identity(key), _encoded(tensors, pipe.vae))
        if self._texts is not None:
            firsts = (clip[0] for clip in self.frames.clips[own])
            for caption in {"", *(self._info.final_prompt(scene.prompt, scene.location) for scene in firsts)}:
                if self._texts.get(caption) is None:
                    self._texts.put(caption, {"text": pipe.encode_prompt([caption])})

    def read(self, key: Key) -> dict[str, Tensor]:
        """A frame's packed layout, caption and pixels."""
        clip, recipe = self.frames.clips[key[0]], self._recipe
        scene = sensing.observed(clip[key[1]])
        before = sensing.observed(clip[key[1] - 1]) if key[1] and "motion" in self._format.inputs else None
        crops = scene.rig.crops(self._info.image_size, self._info.keep_width)
        images = scene.images([crop.scaled for crop in crops] if recipe.reduced_decoding else None)
        caption = self._info.final_prompt(scene.prompt, scene.location)
        return stored.packed(scene, before, self._format, bool(recipe.foreground_weight)) | {
            "images": torch.from_numpy(np.array([crop.apply(each) for crop, each in zip(crops, images, strict=True)])),
            "caption": torch.tensor(list(caption.encode()), dtype=torch.uint8),
        }

    def _read_nth(self, keys: list[Key], number: int) -> dict[str, Tensor]:
        return self.read(keys[number])

    def _load(self, key: Key) -> dict[str, Tensor]:
        if self._cache is None:
            return self.read(key)
        identity = self.frames.identity(key)
        return self._cache.get(identity) or self._cache.put(identity, _encoded(self.read(key), self._vae))

    def batch(self, step: int, rngs: list[np.random.Generator]) -> Batch:
        scenes = [scene for rng in rngs for scene in self._window(rng, step)]
        if len({len(scene.images) for scene in scenes}) > 1:
            raise InputError("The data's rigs differ in their number of cameras. Set views to the least of them.")
        layouts, *tensors, seeds, texts = zip(*scenes, strict=True)
        slots = _SLOT_STEP * (max(layout.slots.shape[2] for layout in layouts) // _SLOT_STEP + 1)
        layout = Layout.join(layouts).padded(slots, Slot.FILLER)
        stacked = (None if column[0] is None else torch.stack(column) for column in tensors)
        text = list(texts) if self._texts is None else torch.cat([self._embedding(each) for each in texts])
        return Batch(layout.tensors, *stacked, list(seeds), text)  # type: ignore[call-arg, arg-type]

    def _embedding(self, caption: str) -> Tensor:
        if self._texts is None or (found := self._texts.get(caption)) is None:
            raise InputError("The cache was cleared during training. Run the same command again.")
        return found["text"]

    def _window(self, rng: np.random.Generator, step: int) -> list[_Scene]:
        recipe, length = self._recipe, self._info.video.window if self._info.video else 1
        clip, last = self.frames.draw(rng, step)
        frames = [self._load((clip, frame)) for frame in range(last + 1 - length, last + 1)]
        caption, cameras = bytes(frames[0]["caption"].tolist()).decode(), len(frames[0]["images"])
        caption = captions.reworded(caption, rng) if recipe.reword_captions else caption
        views = (int(rng.integers(cameras)) + torch.arange(min(recipe.views or cameras, cameras))) % cameras
        chosen = views if len(views) < cameras else slice(None)
        layers = torch.from_numpy(np.r_[True, rng.random(len(MAP_LAYERS) - 1) >= recipe.layer_dropout])
        dropped = rng.random() < recipe.condition_dropout
        keeps_boxes = torch.tensor(not (dropped and recipe.drop_boxes))

        scenes = []
        for tensors, timesteps in zip(frames, self._draw_timesteps(rng, length, len(views)), strict=True):
            images, foreground, _ = tensors.pop("images"), tensors.pop("foreground", None), tensors.pop("caption")
            layout = Layout(**tensors).of_views(views) if len(views) < cameras else Layout(**tensors)
            layout = layout.without_cameras() if dropped else layout
            layout = layout if keeps_boxes else replace(layout, slots=layout.slots.clamp(max=Slot.NULL))
            foreground = None if foreground is None else foreground[0, chosen]
            rest = timesteps, int(rng.integers(2**62)), "" if dropped else caption
            scenes.append(_Scene(layout, keeps_boxes, layers, images[chosen], foreground, *rest))
        return scenes

    def _draw_timesteps(self, rng: np.random.Generator, frames: int, views: int) -> Tensor:
        recipe, video = self._recipe, self._info.video
        count = views if rng.random() < recipe.own_timestep_share else 1
        # Spread evenly over the schedule, which steadies the gradient of a small batch.
        shares = (rng.permutation(count) + rng.random(count)) / count
        timesteps = np.broadcast_to(shares ** (1 / recipe.noise_emphasis) * self._timesteps, (frames, views)).copy()
        if recipe.given_timestep and rng.random() < recipe.given_share:
            given = (
                np.s_[: video.overlap]
                if video
                else np.s_[:, rng.permutation(views)[: rng.integers(1, 1 + max(views // 2, 1))]]
            )
            timesteps[given] = rng.uniform(0, _GIVEN_SPREAD * recipe.given_timestep)
        return torch.from_numpy(timesteps).long()


@torch.no_grad()
def _encoded(tensors: dict[str, Tensor], vae: AutoencoderKL) -> dict[str, Tensor]:
    return tensors | {"images": latents.encode_pixels(vae, tensors["images"]).half()}
