"""The generator that a command draws with, checked against the layouts that it is to draw."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch.utils._triton import has_triton

from magicbev.data.sources import Source
from magicbev.errors import InputError, unknown
from magicbev.scene import Scene
from magicbev.storage import digest

logger = logging.getLogger(__name__)

_COMPILED_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Painter:
    """A pipeline, and the options of each call."""

    pipe: Any
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: Any,
        layouts: Source,
        device: torch.device,
        *,
        video: bool = False,
        steps: int | None = None,
        guidance: float | None = None,
        fast: bool = False,
        device_map: str | None = None,
        **loading: Any,
    ) -> "Painter":
        """From `builtin`, a folder, a hub id or a pipeline. A real dataset requires one; the default is `builtin`.

        Args:
            steps, guidance: by default the model's.
            fast: approximate, as the pipeline's `fast` does.
            loading: arguments of the pipeline's `from_pretrained`.
        """
        # Here, so that a command which only renders does not wait for diffusers.
        from magicbev.generator.pipeline import MagicBEVPipeline
        from magicbev.generator.video import MagicBEVVideoPipeline

        if model is None and layouts.imagery == "real":
            raise InputError(
                f"{layouts.name} is a real dataset, so say which model draws it: --model "
                "flymin/MagicDrive-424x800-450ep for photoreal images, or --model builtin for the simulator's look."
            )
        kind, pipe = MagicBEVVideoPipeline if video else MagicBEVPipeline, model
        if not isinstance(model, MagicBEVPipeline):
            pipe = kind.from_pretrained(model or "builtin", device_map=device_map or str(device), **loading)
        elif model.draws_video != video:
            raise InputError(f"With video={video}, the pipeline must be a {kind.__name__}.")
        pipe.set_progress_bar_config(leave=False, desc="Denoising")
        steps = pipe.info.steps(fast) if steps is None else steps
        guidance = pipe.info.guidance_scale if guidance is None else guidance
        painter = cls(pipe, {"num_inference_steps": steps, "guidance_scale": guidance, "fast": fast})
        for clip in layouts.clips if pipe.info.rigs == "nuscenes" else ():
            painter.require_rig(clip[0], clip.name)
        return painter

    @classmethod
    def unless_rendered(
        cls, images: str, model: Any, layouts: Source, device: torch.device, **options: Any
    ) -> "Painter | None":
        """For `generated` images. `rendered` ones come from the simulator."""
        if images not in (kinds := ("generated", "rendered")):
            raise unknown("kind of images", images, kinds)
        if images == "generated":
            return cls.of(model, layouts, device, **options)
        if model is not None or any(value for name, value in options.items() if name != "video"):
            raise InputError("Rendered images come from the simulator, so they take no model and none of its options.")
        return None

    def draw(self, scenes: Sequence[Scene], seeds: Sequence[int], **options: Any) -> list[list[Image.Image]]:
        """Each scene's views, which depend on its own seed alone."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return self.pipe(scene=scenes, generator=generators, **self.options, **options).images

    def prepare(self, scenes: int, compile: bool | None) -> None:
        """Compile the networks if asked to, or by default if a GPU has enough steps ahead to earn back the wait."""
        is_worth_it = (
            self.pipe.device.type == "cuda" and scenes * self.options["num_inference_steps"] >= _COMPILED_STEPS
        )
        if is_worth_it and has_triton() if compile is None else compile:
            logger.info("Compiling the networks, which takes some minutes. --no-compile starts at once.")
            self.pipe.compile()

    def can_draw(self, scene: Scene) -> bool:
        """Whether the model follows this scene's rig."""
        from magicbev.generator.conventions import is_like_nuscenes

        return self.pipe.info.rigs == "any" or is_like_nuscenes(scene.rig)

    def require_rig(self, scene: Scene, name: str) -> None:
        """Refuse a rig that it does not follow."""
        if not self.can_draw(scene):
            raise InputError(
                f"The cameras of {name} are not nuScenes' six. This model draws that rig's views whatever rig it is "
                "given, so the exported labels would not match the images. Fine-tune it on your rig with the geometry "
                "input, or use --model builtin, which follows any rig."
            )

    @property
    def record(self) -> dict[str, Any]:
        """All that decides its images, but for the layouts and the seeds."""
        pipe, info = self.pipe, self.pipe.info
        # A few numbers of each weight tell retrained weights from those a job began with, without reading gigabytes.
        weights = (each for model in (pipe.unet, pipe.controlnet) for each in model.parameters() if not each.is_meta)
        firsts = torch.cat([weight.detach().flatten()[:4].half().cpu() for weight in weights] or [torch.zeros(0)])
        return {
            "model": pipe.config.get("_name_or_path", "unnamed"),
            "weights": digest(firsts.tolist()),
            "imagery": info.imagery,
            "image_size": list(info.image_size),
            "keep_width": info.keep_width,
            "steps": self.options["num_inference_steps"],
            "guidance": self.options["guidance_scale"],
            "scheduler": type(pipe.scheduler).__name__,
        } | ({"fast": True} if self.options["fast"] else {})
