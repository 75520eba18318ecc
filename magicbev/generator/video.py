"""The video pipeline: a clip of any length, drawn in windows that each go on from the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
        video = self.video_settings(window=window, overlap=overlap, keyframes=keyframes)
        layouts: list[Layout] = []  # of the window's frames, the given ones first
        known, done, before = [], 0, None
        if first_frame is not None:
            if len(first_frame) != len(scenes[0].rig):
                raise InputError(
                    f"first_frame needs {len(scenes[0].rig)} images, one a camera. Got {len(first_frame)}."
                )
            known, done, before = [self.encode(first_frame)], 1, scenes[0]
            layouts = [self.layout_format.layout(before, self._execution_device)]
            yield self.decode(known[0][None], output_type)[0]

        while done < len(scenes):
            # Weights that only look back gain nothing from drawing a clip's first frames together.
            count = video.window - (video.overlap if self.unet.config.causal else len(known))
            for scene in scenes[done : done + count]:
                if before is not None and len(scene.rig) != len(before.rig):
                    raise InputError("Every frame of a clip must have the same cameras.")
                layouts.append(self.layout_format.layout(scene, self._execution_device, before))
                before = scene
            text = scenes[done] if prompt is None else replace(scenes[done], prompt=prompt)
            if "prompt_embeds" not in options:
                options["prompt"] = self.info.final_prompt(text.prompt, text.location)
            latents = self.draw_window(layouts, known, video, generator=generator, **options)
            for new in latents[len(known) :]:
                done += 1
                yield self.decode(new[None], output_type)[0]
            layouts, known = layouts[-video.overlap :], list(latents[-video.overlap :])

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
