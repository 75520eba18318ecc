"""What the studio does, without a page: open a sample, draw it, show it to heads, and write what is downloaded."""

import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from magicbev.data.sources import Source, open_any, open_source
from magicbev.errors import InputError
from magicbev.scene import Clip, Prediction, Scene, sensing
from magicbev.scene.draft import Draft
from magicbev.scene.perception import STEP
from magicbev.storage import ASSETS, check_seed
from magicbev.viz.overview import marks, overview
from magicbev.viz.video import write_video
from magicbev.workflows.judging import Follower, Judge
from magicbev.workflows.painter import Painter
from magicbev.workflows.processes import team
from magicbev.workflows.timeline import Timeline

Progress = Callable[[int, int], object]
"""Is told how many of how many are done."""


@dataclass(frozen=True, eq=False)
class Drawing:
    """A scene with its images, and what the heads made of them."""

    scene: Scene
    imagery: str | None
    predictions: Sequence[Prediction] = ()

    def picture(self, labels: bool, answers: bool) -> Image.Image:
        """Its views."""
        shown = marks(self.scene, self.predictions if answers else ())
        return overview(self.scene, self.scene.images(), labels, layout=False, **shown)


class Workbench:
    """The sources on offer, a generator and some heads. Everything that it writes is under `out`.

    Args:
        heads: by default the built-in detector and planner, if the generator draws the simulator's look.
    """

    def __init__(
        self,
        sources: Sequence[str | Path] = (),
        out: str | Path = "out/studio",
        model: Any = None,
        heads: Sequence[Any] = (),
        split: str | None = None,
        **drawing: Any,
    ) -> None:
        self.out, self._device, self._drawing = Path(out).resolve(), team().device, drawing
        self.sources = {f"{number}: {Path(name).name}": open_any(name, split) for number, name in enumerate(sources, 1)}
        examples = sorted(ASSETS.glob("scenes/*.yaml"), key=lambda path: (path.stem != "crossroads", path.stem))
        self.sources |= {f"Example: {path.stem.replace('_', ' ')}": open_source(path) for path in examples}
        self._model, self._layouts = model, max(self.sources.values(), key=lambda source: source.imagery == "real")
        self.painter = Painter.of(model, self._layouts, self._device, **drawing)
        self.painter.pipe.set_progress_bar_config(disable=True)
        imagery = self.painter.pipe.info.imagery
        chosen = heads or ["bevdet", "thinktwice"] * (imagery == "simulator")
        self.judges = [Judge.of(choice, imagery, self._device) for choice in chosen]

    def open(self, source: Source, sample: int = 0) -> tuple[Draft, Drawing | None]:
        """A source's sample to edit, and its own images if it has any."""
        ends = np.cumsum([len(clip) for clip in source.clips])
        if not 0 <= sample < ends[-1]:
            raise InputError(f"The sample must be from 0 to {ends[-1] - 1}.")
        number = int(np.searchsorted(ends, sample, side="right"))
        clip = source.in_motion(1 / STEP if source.imagery is None else None).clips[number]
        draft = Draft(replace(clip, frames=clip.frames[sample - ends[number] + len(source.clips[number]) :]))
        try:
            return draft, Drawing(draft.scene.with_images(draft.scene.images()), source.imagery)
        except InputError:  # a layout is enough to draw from
            return draft, None

    def draw(self, draft: Draft, prompt: str, seed: int, over: Drawing | None, progress: Progress) -> Drawing:
        """The draft, as `generate` would draw its scene file. With `over`, only what differs from that is new."""
        check_seed(seed)
        painter, scene = self.painter, sensing.observed(draft.scene).with_prompt(prompt)
        info, steps = painter.pipe.info, painter.options["num_inference_steps"]
        painter.require_rig(scene, "this scene")

        def report(_: Any, index: int, *__: Any) -> None:
            progress(index + 1, steps)

        if over is None:
            (images,) = painter.draw([scene], [seed], callback_on_step_end=report)
        elif over.imagery != info.imagery:
            raise InputError(f"These images are {over.imagery}, and the model draws {info.imagery} ones. Draw all.")
        else:
            options = painter.options | {"generator": torch.Generator().manual_seed(seed)}
            edited = replace(scene, rig=over.scene.rig)
            (images,) = painter.pipe.edit(over.scene, edited, callback_on_step_end=report, **options).images
        shown, timeline = scene.with_images(images, info.keep_width), Timeline(draft.played())
        answers = (Follower(judge.head, temporal=False).follow(shown, timeline, 0) for judge in self.judges)
        return Drawing(shown, info.imagery, [each for each in answers if each])

    def play(self, draft: Draft, prompt: str, seed: int, frames: int, progress: Progress) -> Path:
        """An MP4 of the draft and what follows it."""
        check_seed(seed)
        painter, path = self._video_painter, self._new_folder() / "clip.mp4"
        rate = painter.pipe.video_settings().frame_rate or 1 / STEP
        clip: Clip = draft.played(frames).at_rate(rate)
        scenes = [sensing.observed(scene).with_prompt(prompt) for scene in clip.frames[:frames]]
        painter.require_rig(scenes[0], "this scene")
        stream = painter.pipe.stream(scenes, generator=torch.Generator().manual_seed(seed), **painter.options)

        def picture(number: int, images: list[Image.Image]) -> Image.Image:
            progress(number + 1, len(scenes))
            return overview(scenes[number], images, False, painter.pipe.info.keep_width, layout=False)

        write_video(path, (picture(*each) for each in enumerate(stream)), rate)
        return path

    def scene_file(self, draft: Draft, prompt: str) -> Path:
        """Of the draft's present moment."""
        draft.scene.with_prompt(prompt).to_file(path := self._new_folder() / "scene.yaml")
        return path

    def archive(self, drawing: Drawing) -> Path:
        """A zip of each camera's PNG."""
        with zipfile.ZipFile(path := self._new_folder() / "images.zip", "w") as archive:
            for name, image in zip(drawing.scene.rig.names, drawing.scene.images(), strict=True):
                with archive.open(f"{name}.png", "w") as file:
                    image.save(file, "PNG")
        return path

    @cached_property
    def _video_painter(self) -> Painter:
        from magicbev import MagicBEVVideoPipeline

        pipe = self.painter.pipe
        # The built-in model has weights of its own for video. Any other's frames are joined by keyframe attention.
        is_builtin = self._model in (None, "builtin")
        model = "builtin" if is_builtin else MagicBEVVideoPipeline(**pipe.components, info=pipe.config["info"])
        painter = Painter.of(model, self._layouts, self._device, video=True, **self._drawing)
        painter.pipe.set_progress_bar_config(disable=True)
        return painter

    def _new_folder(self) -> Path:
        self.out.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.out, prefix=""))
