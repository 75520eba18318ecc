"""The video pipeline: a clip of any length, drawn in windows that each go on from the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from magicbev.errors import InputError
from magicbev.generator import checkpoints
from magicbev.generator.info import VideoInfo
from magicbev.generator.keyframes import Keyframes, keyframe_table
from magicbev.generator.layout import Layout, Slot
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.scene import Clip, Scene
from magicbev.storage import validate


@dataclass
class MagicBEVVideoOutput(BaseOutput):
    """`frames[frame][view]`."""

    frames: list[list[Image.Image]] | np.ndarray | Tensor


class MagicBEVVideoPipeline(MagicBEVPipeline):
    """Draws every camera's view of every frame of a clip. With image weights, keyframe attention alone joins them.

    Example:
        >>> pipe = MagicBEVVideoPipeline.from_pretrained("builtin")
        >>> out = pipe(Clip.from_file("overtaking.yaml", frame_rate=6))
        >>> out.frames[3][1].save("front.png")
    """

    draws_video = True

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """As `MagicBEVPipeline`'s. MagicDrive's video models also need `controlnet`: its 224x400 image model."""
        name = pretrained_model_name_or_path
        pipe = super().from_pretrained(checkpoints.BUILTIN_VIDEO if name == "builtin" else name, **options)
        pipe.register_to_config(_name_or_path=str(name))
        return pipe

    def video_settings(self, **changes: Any) -> VideoInfo:
        """The checkpoint's `window`, `overlap` and `keyframes`, with those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        video = validate(VideoInfo, (self.info.video or VideoInfo()).model_dump() | given, "The video settings")
        if video.window > (most := self.unet.config.temporal_frames or video.window):
            raise InputError(f"These weights attend over at most {most} frames, so window cannot be {video.window}.")
        return video

    def __call__(  # type: ignore[override]
        self, clip: Clip | Sequence[Scene], *, output_type: str = "pil", **options: Any
    ) -> MagicBEVVideoOutput:
        """Draw a whole clip, with the options of `stream`. `np` is (frames, views, H, W, 3)."""
        frames = list(self.stream(clip, output_type=output_type, **options))
        join: Any = {"pil": list, "np": np.stack}.get(output_type, torch.stack)
        return MagicBEVVideoOutput(join(frames))

    def stream(
        self,
        clip: Clip | Sequence[Scene],
        *,
        prompt: str | None = None,
        first_frame: Sequence[Image.Image] | None = None,
        generator: torch.Generator | None = None,
        window: int | None = None,
        overlap: int | None = None,
        keyframes: Keyframes | None = None,
        output_type: str = "pil",
        **options: Any,
    ) -> Iterator[Any]:
        """Each frame's views as soon as they are drawn. Memory does not grow with the clip's length.

        Args:
            prompt: replaces every frame's own.
            first_frame: one image a camera, from which the clip goes on. They come back through the autoencoder.
            window, overlap: frames drawn together, and how many of them are the last ones of the window before.
            keyframes: a table's name, or for each frame of a window the frames that it looks at.
            options: as `MagicBEVPipeline`'s, such as `num_inference_steps` and `guidance_scale`.
        """
        scenes = clip.frames if isinstance(clip, Clip) else clip
        if not isinstance(scenes, Sequence) or not len(scenes) or not isinstance(scenes[0], Scene):
            raise InputError("Give a Clip, or a list of scenes. See Clip.from_file, and [scene] for a single frame.")
        reel, done = self.reel(prompt, window, overlap, keyframes, generator=generator, **options), 0
        if first_frame is not None:
            done = 1
            yield self.decode(reel.start(scenes[0], first_frame)[None], output_type)[0]
        while done < len(scenes):
            for latents in reel.extend(scenes[done : done + reel.room]):
                done += 1
                yield self.decode(latents[None], output_type)[0]

    def reel(
        self,
        prompt: str | None = None,
        window: int | None = None,
        overlap: int | None = None,
        keyframes: Keyframes | None = None,
        **options: Any,
    ) -> "Reel":
        """For a clip whose later frames are not known yet, as when a planner drives. The options are `stream`'s."""
        return Reel(self, self.video_settings(window=window, overlap=overlap, keyframes=keyframes), prompt, options)

    def draw_window(self, layouts: list[Layout], known: list[Tensor], video: VideoInfo, **options: Any) -> Tensor:
        """Latents (F, V, C, h, w) of consecutive layouts, of which the first few have `known` ones."""
        slots = max(layout.slots.shape[2] for layout in layouts)
        # MagicDrive's clips share one number of slots, and its weights attend to the empty ones.
        padding = Slot.NULL if self.controlnet.config.convention == "magicdrive" else Slot.FILLER
        if known:
            rest, views = len(layouts) - len(known), list(range(len(known[0])))
            options["given_latents"] = torch.stack([*known, *[known[-1]] * rest])
            options["given_views"] = [views] * len(known) + [[]] * rest
        layout = Layout.join([each.padded(slots, padding) for each in layouts])
        table = keyframe_table(video.keyframes, video.window, len(layouts))
        drawn: Any = super().__call__(layout=layout, keyframes=table, output_type="latent", **options)
        return drawn.images


class Reel:
    """One clip as it is drawn. It keeps the last frames, from which the next ones go on."""

    def __init__(
        self, pipe: MagicBEVVideoPipeline, video: VideoInfo, prompt: str | None, options: dict[str, Any]
    ) -> None:
        self._pipe, self._video, self._prompt, self._options = pipe, video, prompt, options
        self._layouts: list[Layout] = []
        self._known: list[Tensor] = []
        self._before: Scene | None = None

    @property
    def room(self) -> int:
        """How many frames are best drawn together next. Weights that only look back gain nothing from more at first."""
        return self._video.window - (self._video.overlap if self._pipe.unet.config.causal else len(self._known))

    def start(self, scene: Scene, images: Sequence[Image.Image]) -> Tensor:
        """Begin with these images, and return their latents."""
        if len(images) != len(scene.rig):
            raise InputError(f"first_frame needs {len(scene.rig)} images, one a camera. Got {len(images)}.")
        self._known = [self._pipe.encode(images)]
        self._add(scene)
        return self._known[0]

    def extend(self, scenes: Sequence[Scene]) -> Tensor:
        """The latents (F, V, C, h, w) of the next frames, of which there may be up to `room`."""
        for scene in scenes:
            self._add(scene)
        first, known, overlap = scenes[0], len(self._known), self._video.overlap
        text = self._pipe.info.final_prompt(first.prompt if self._prompt is None else self._prompt, first.location)
        options = self._options | ({} if "prompt_embeds" in self._options else {"prompt": text})
        latents = self._pipe.draw_window(self._layouts, self._known, self._video, **options)
        self._layouts, self._known = self._layouts[-overlap:], list(latents[-overlap:])
        return latents[known:]

    def _add(self, scene: Scene) -> None:
        if self._before is not None and len(scene.rig) != len(self._before.rig):
            raise InputError("Every frame of a clip must have the same cameras.")
        self._layouts.append(self._pipe.layout_format.layout(scene, self._pipe._execution_device, self._before))
        self._before = scene
