"""The generator's denoising loss."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor

from magicbev.cards import Provenance
from magicbev.data import simulator
from magicbev.errors import InputError
from magicbev.generator import latents
from magicbev.generator.compiling import compile_blocks
from magicbev.generator.conventions import is_like_nuscenes
from magicbev.generator.keyframes import keyframe_table
from magicbev.generator.layout import Layout
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.generator.video import MagicBEVVideoPipeline
from magicbev.training.frames import DatasetFrames, Frames, SimulatorFrames
from magicbev.training.generator import stored
from magicbev.training.generator.assembly import assemble
from magicbev.training.generator.samples import Batch, GeneratorSamples
from magicbev.training.recipe import GeneratorRecipe
from magicbev.training.task import Task
from magicbev.viz import overview


class GeneratorTask(Task):
    """The squared error of whichever target the scheduler names."""

    samples: GeneratorSamples
    signal: Tensor
    keyframes: Tensor | None

    def __init__(self, recipe: GeneratorRecipe) -> None:
        super().__init__()
        self.recipe, self.pipe = recipe, (pipe := assemble(recipe))
        self.samples = GeneratorSamples(recipe, _recorded_frames(recipe, pipe), pipe)
        self.text_encoder = pipe.text_encoder
        self.unet = pipe.unet.train().to(memory_format=torch.channels_last)
        self.controlnet = pipe.controlnet.train().to(memory_format=torch.channels_last)
        if recipe.gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()
            self.controlnet.enable_gradient_checkpointing()
        for model in (self.unet, self.controlnet) if recipe.compile else ():
            compile_blocks(model)
        video = pipe.info.video
        table = keyframe_table(video.keyframes, video.window, video.window) if video else None
        self.register_buffer("keyframes", table, persistent=False)
        self.register_buffer("signal", pipe.scheduler.alphas_cumprod, persistent=False)

    def set_up(self, accelerator: Accelerator) -> None:
        super().set_up(accelerator)
        self.pipe.vae.to(accelerator.device)
        self.samples.fill_cache(self.pipe, accelerator)
        accelerator.wait_for_everyone()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        clean = batch.images.flatten(0, 1)
        clean = (clean if clean.is_floating_point() else latents.encode_pixels(self.pipe.vae, clean)).float()
        noise, timesteps = _noise(clean, batch.seeds), batch.timesteps.flatten()
        signal = self.signal[timesteps, None, None, None]
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise

        text = batch.text if isinstance(batch.text, Tensor) else self.pipe.encode_prompt(batch.text)
        layout = stored.unpacked(Layout(**batch.layout), batch.keeps_boxes, batch.layers)
        conditioning = self.controlnet.encode(layout, text, 1 if self.keyframes is None else len(self.keyframes))
        context = conditioning.context if self.keyframes is None else conditioning.context.in_clips(self.keyframes)
        prediction = self.unet(noisy, timesteps, context, self.controlnet(noisy, timesteps, conditioning))

        kind = self.pipe.scheduler.config.prediction_type
        velocity = signal.sqrt() * noise - (1 - signal).sqrt() * clean
        error = (prediction.float() - {"epsilon": noise, "sample": clean, "v_prediction": velocity}[kind]).square()
        weights = torch.ones_like(signal) if self.recipe.min_snr is None else min_snr(signal, self.recipe.min_snr, kind)
        if batch.foreground is not None:
            weights = weights * (1 + self.recipe.foreground_weight * batch.foreground.flatten(0, 1)[:, None])
        return {"loss": (error * weights).mean(), "mse": error.mean()}

    def export(self, folder: Path, provenance: Provenance) -> None:
        parts = self.pipe.components
        if self.recipe.lora:
            self.unet.save_lora_adapter(folder / "lora")
            parts["unet"] = merged = copy.deepcopy(self.unet)
            merged.fuse_lora()
            merged.unload_lora()
        info = self.pipe.info.model_copy(update={"provenance": provenance})
        (MagicBEVVideoPipeline if info.video else MagicBEVPipeline)(**parts, info=info.model_dump()).save_pretrained(
            folder
        )

    def picture(self) -> Image.Image:
        scene = (self.samples.frames.clips if self.recipe.data else simulator.held_out(1))[0][0]
        self.pipe.set_progress_bar_config(disable=True)
        drawn: Any = self.pipe.to(self.signal.device)(scene=scene, generator=torch.Generator().manual_seed(0))
        self.pipe.vae.cpu()
        return overview(scene, drawn.images[0], keep_width=self.pipe.info.keep_width)


def _noise(like: Tensor, seeds: list[int]) -> Tensor:
    """Each scene's from its own seed, so that it does not depend on the batch."""
    shape = len(like) // len(seeds), *like.shape[1:]
    generators = (torch.Generator(like.device).manual_seed(seed) for seed in seeds)
    return torch.cat([torch.randn(shape, generator=each, device=like.device) for each in generators])


def min_snr(signal: Tensor, cap: float, kind: str) -> Tensor:
    """Weights under which a mistake in the clean latent costs no more than `cap` (Hang et al., 2023)."""
    snr = signal / (1 - signal)
    # A model that predicts the sample gets one more, or it would learn nothing of a schedule's last step, pure noise.
    weights = {"epsilon": (cap / snr).clamp(max=1), "v_prediction": snr.clamp(max=cap) / (snr + 1)}
    return weights.get(kind, (snr + 1).clamp(max=cap))


def _recorded_frames(recipe: GeneratorRecipe, pipe: MagicBEVPipeline) -> Frames:
    """The recipe's frames, which are noted in the pipeline's info."""
    info, has_geometry = pipe.info, "geometry" in pipe.layout_format.inputs
    length, video = info.video.window if info.video else 1, info.video
    frames: Frames
    if recipe.data:
        frames = DatasetFrames(recipe, length)
        rigs, interval = frames.survey()
        if not (has_geometry or all(map(is_like_nuscenes, rigs))):
            raise InputError(
                "This data's cameras are not nuScenes' six, and tokens alone do not teach a model a rig. "
                "Add the geometry input, as train/recipes/own-rig.yaml does."
            )
        if video and interval:
            video = video.model_copy(update={"frame_rate": round(1 / interval, 1)})
    else:
        frames = SimulatorFrames(recipe.scenes, info.image_size, length, recipe.scenes_per_step)
    if recipe.start_from and info.imagery == "real" and frames.imagery != "real":
        raise InputError(f"{recipe.start_from} draws real imagery, which training on the simulator's would spoil.")
    record = {
        "imagery": frames.imagery,
        "rigs": "any" if has_geometry else "nuscenes",
        "trained_on": frames.description,
        "scenes": sorted({*info.scenes, *frames.scenes}),
    }
    pipe.info = info.model_copy(update=record | {"video": video})
    return frames
