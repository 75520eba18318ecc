"""Drawing what a dataset writer still lacks: sample by sample, or clip by clip as video."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from tqdm import tqdm

from magicbev.data.nuscenes.writer import DatasetWriter, Key
from magicbev.data.sources import Source
from magicbev.metrics import diversity
from magicbev.scene import Scene, sensing
from magicbev.scene.scene import Lazy
from magicbev.storage import derived_seed, file_name
from magicbev.viz import overview
from magicbev.viz.video import write_video
from magicbev.workflows.inspection import Inspector
from magicbev.workflows.painter import Painter

_KEPT_SCENES = 64


class Export:
    """Carries out this process's share of the writer's job. Its clips are those of `source`, or their variants."""

    def __init__(self, painter: Painter, writer: DatasetWriter, source: Source, inspector: Inspector | None) -> None:
        self._painter, self._writer, self._source, self._inspector = painter, writer, source, inspector
        self._job, self._info, self._journal = writer.job, painter.pipe.info, writer.journal
        if self._job["variants"]:
            writer.summary = self._diversity

    def samples(self, batch_size: int) -> None:
        """Each frame apart from the others. Its seed depends on neither its batch nor its place in the job.

        A batch is written while the next is drawn.
        """
        pending = self._writer.pending()
        with self._bar(len(self._journal.own(self._writer.keys)), len(pending)) as bar, ThreadPoolExecutor(1) as scribe:
            written = scribe.submit(self._add_all, [], bar)
            for start in range(0, len(pending), batch_size):
                keys = pending[start : start + batch_size]
                scenes = [self._scene(key) for key in keys]
                seeds = [self._seed(scene) for scene in scenes]
                drawn = zip(keys, scenes, self._painter.draw(scenes, seeds), seeds, strict=True)
                samples = [(key, scene, *self._retried(scene, images, seed)) for key, scene, images, seed in drawn]
                written.result()
                written = scribe.submit(self._add_all, samples, bar)
            written.result()

    def clips(self) -> None:
        """Each clip as video, streamed to disk. One that was stopped midway is drawn again from its start."""
        clips, own = self._writer.clips, self._journal.own(range(len(self._writer.clips)))
        paths = {number: self._writer.out / f"videos/{file_name(number, clips[number].name)}.mp4" for number in own}
        pending = [number for number in own if not paths[number].exists()]
        with self._bar(*(sum(len(clips[number]) for number in each) for each in (own, pending))) as bar:
            for number in pending:
                interval = clips[number].interval
                write_video(paths[number], self._frames(number, bar), 1 / interval if interval > 0 else 1)

    def _frames(self, number: int, bar: tqdm) -> Iterator[Image.Image]:
        # The pipeline reads a window ahead of the frame that is being written.
        scene_at = lru_cache(_KEPT_SCENES)(lambda frame: self._scene((number, frame)))
        scenes = Lazy(scene_at, range(len(self._writer.clips[number])))
        seed, first = self._seed(scenes[0]), scenes[0].images() if self._job["video"]["keep_first"] else None
        generator = torch.Generator().manual_seed(seed)
        stream = self._painter.pipe.stream(scenes, first_frame=first, generator=generator, **self._painter.options)
        for frame, (scene, images) in enumerate(zip(scenes, stream, strict=True)):
            original = self._original((number, frame)) if self._job["variants"] else scene
            notes = {
                "given": bool(first and not frame),
                "interpolated": bool(original.token and not original.recording),
            }
            self._add((number, frame), scene, images, {"seed": seed} | {name: True for name in notes if notes[name]})
            bar.update()
            yield overview(scene, images, boxes=False, keep_width=self._info.keep_width)

    def _retried(self, scene: Scene, images: Any, seed: int) -> tuple[Sequence[Image.Image], dict[str, Any]]:
        """The first attempt that the judge accepts, or else the one with the fewest faults."""
        if self._inspector is None:
            return images, {"seed": seed}
        attempts, true = [], scene if scene.recording and self._source.imagery == self._info.imagery else None
        for attempt in range(1 + self._job["retries"]):
            if attempt:
                (images,) = self._painter.draw([scene], [seed := derived_seed(seed)])
            measured = replace(scene, boxes=sensing.measured(scene, None))
            faults = self._inspector.verdict(measured.with_images(images, self._info.keep_width), true)["reasons"]
            attempts.append((len(faults), attempt, images, seed))
            if not faults:
                break
        count, _, images, seed = min(attempts)
        return images, {"seed": seed, "attempts": len(attempts), "accepted": not count}

    def _add_all(self, samples: list[Any], bar: tqdm) -> None:
        for sample in samples:
            self._add(*sample)
            bar.update()

    def _add(self, key: Key, scene: Scene, images: Sequence[Image.Image], details: dict[str, Any]) -> None:
        size, keep = self._info.image_size, self._info.keep_width
        details = {
            "model": self._job["model"],
            "prompt": self._info.final_prompt(scene.prompt, scene.location),
        } | details
        if key == (0, 0):
            overview(scene, images, keep_width=keep).save(self._writer.out / "preview.png")
        if self._job["variants"]:
            details["variant_of"] = (original := self._original(key)).token
            self._journal.write("gist-{}-{}".format(*key), diversity.gist(original, scene, images))
        if self._job["source_size"]:
            crops = scene.rig.crops(size, keep)
            images = [crop.undo(image) for crop, image in zip(crops, images, strict=True)]
            details["valid_regions"] = dict(zip(scene.rig.names, (crop.valid_region for crop in crops), strict=True))
        else:
            scene = replace(scene, rig=scene.rig.cropped(size, keep))
        self._writer.add(key, scene, images, details)

    def _diversity(self) -> dict[str, Any]:
        count = self._job["variants"]
        frames = (
            [self._journal.read(f"gist-{number * count + variant}-{frame}") for variant in range(count)]
            for number, clip in enumerate(self._source.clips)
            for frame in range(len(clip))
        )
        return {"diversity": diversity.diversity(frames)}

    def _original(self, key: Key) -> Scene:
        return self._source.clips[key[0] // self._job["variants"]][key[1]]

    def _scene(self, key: Key) -> Scene:
        scene = sensing.observed(self._writer.clips[key[0]][key[1]])
        return scene if self._job["prompt"] is None else scene.with_prompt(self._job["prompt"])

    def _seed(self, scene: Scene) -> int:
        return derived_seed(self._job["seed"], scene.token) if scene.token else self._job["seed"]

    def _bar(self, total: int, pending: int) -> tqdm:
        is_quiet = not self._journal.team.is_main_process
        return tqdm(desc="Generating", total=total, initial=total - pending, unit="sample", disable=is_quiet)
