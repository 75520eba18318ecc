"""Drawing what a dataset writer still lacks: sample by sample, or clip by clip as video."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from tqdm import tqdm

from magicbev.data.nuscenes.writer import DatasetWriter, Key
from magicbev.scene import Scene, sensing
from magicbev.scene.scene import Lazy
from magicbev.storage import digest
from magicbev.viz import overview
from magicbev.viz.video import write_video

_KEPT_SCENES = 64


class Export:
    """Carries out the writer's job with a pipeline."""

    def __init__(self, pipe: Any, writer: DatasetWriter) -> None:
        self._pipe, self._writer, self._job, self._info = pipe, writer, writer.job, pipe.info
        self._options = {"num_inference_steps": writer.job["steps"], "guidance_scale": writer.job["guidance"]}
        pipe.set_progress_bar_config(leave=False, desc="Denoising")

    def samples(self, batch_size: int) -> None:
        """Each frame apart from the others. Its seed depends on neither its batch nor its place in the job."""
        pending = self._writer.pending()
        with self._bar(len(pending)) as bar:
            for start in range(0, len(pending), batch_size):
                keys = pending[start : start + batch_size]
                scenes = [self._scene(key) for key in keys]
                seeds = [self._seed(scene) for scene in scenes]
                generators = [torch.Generator().manual_seed(seed) for seed in seeds]
                drawn = self._pipe(scene=scenes, generator=generators, **self._options)
                for sample in zip(keys, scenes, drawn.images, seeds, strict=True):
                    self._add(*sample)
                    bar.update()

    def clips(self) -> None:
        """Each clip as video, streamed to disk. One that was stopped midway is drawn again from its start."""
        clips, unfinished = self._writer.clips, {clip for clip, _ in self._writer.pending()}
        names = (re.sub(r"[^\w-]+", "-", clip.name)[:100] for clip in clips)
        paths = [self._writer.out / "videos" / f"{number:04}-{name}.mp4" for number, name in enumerate(names)]
        pending = [number for number, path in enumerate(paths) if number in unfinished or not path.exists()]
        with self._bar(sum(len(clips[number]) for number in pending)) as bar:
            for number in pending:
                interval = clips[number].interval
                write_video(paths[number], self._frames(number, bar), 1 / interval if interval > 0 else 1)

    def _frames(self, number: int, bar: tqdm) -> Iterator[Image.Image]:
        # The pipeline reads a window ahead of the frame that is being written.
        scene_at = lru_cache(_KEPT_SCENES)(lambda frame: self._scene((number, frame)))
        scenes = Lazy(scene_at, range(len(self._writer.clips[number])))
        seed, first = self._seed(scenes[0]), scenes[0].images() if self._job["video"]["keep_first"] else None
        stream = self._pipe.stream(
            scenes, first_frame=first, generator=torch.Generator().manual_seed(seed), **self._options
        )
        for frame, (scene, images) in enumerate(zip(scenes, stream, strict=True)):
            notes = {"given": bool(first and not frame), "interpolated": bool(scene.token and not scene.recording)}
            self._add((number, frame), scene, images, seed, **{name: True for name, holds in notes.items() if holds})
            bar.update()
            yield overview(scene, images, boxes=False, keep_width=self._info.keep_width)

    def _add(self, key: Key, scene: Scene, images: Sequence[Image.Image], seed: int, **details: Any) -> None:
        size, keep = self._info.image_size, self._info.keep_width
        prompt = self._info.final_prompt(scene.prompt, scene.location)
        details = {"model": self._job["model"], "seed": seed, "prompt": prompt, **details}
        if key == (0, 0):
            overview(scene, images, keep_width=keep).save(self._writer.out / "preview.png")
        if self._job["source_size"]:
            crops = scene.rig.crops(size, keep)
            images = [crop.undo(image) for crop, image in zip(crops, images, strict=True)]
            details["valid_regions"] = dict(zip(scene.rig.names, (crop.valid_region for crop in crops), strict=True))
        else:
            scene = replace(scene, rig=scene.rig.cropped(size, keep))
        self._writer.add(key, scene, images, details)

    def _scene(self, key: Key) -> Scene:
        scene = sensing.observed(self._writer.clips[key[0]][key[1]])
        return scene if self._job["prompt"] is None else scene.with_prompt(self._job["prompt"])

    def _seed(self, scene: Scene) -> int:
        return int(digest(self._job["seed"], scene.token)[:12], 16) if scene.token else self._job["seed"]

    def _bar(self, pending: int) -> tqdm:
        total = sum(map(len, self._writer.clips))
        return tqdm(desc="Generating", total=total, initial=total - pending, unit="sample")
