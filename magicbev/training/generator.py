"""Training the text encoder, ControlNet and UNet together, on simulator scenes."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, UniPCMultistepScheduler
from torch import Tensor
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel

from magicbev.data import simulator
from magicbev.errors import InputError
from magicbev.generator import latents
from magicbev.generator.attention import zeroed
from magicbev.generator.checkpoints import build, load_autoencoder
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.conventions import PROJECTION_DETAIL
from magicbev.generator.info import ModelInfo
from magicbev.generator.layout import Layout
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.generator.trunk import TRUNK_KEYS
from magicbev.generator.unet import MultiViewUNet
from magicbev.scene import CLASSES, MAP_LAYERS
from magicbev.scene.projection import BOX_CHANNELS, project_boxes
from magicbev.scene.raycast import Rays
from magicbev.training import captions
from magicbev.training.recipe import GeneratorRecipe
from magicbev.training.task import Prepared, Task, normal

_BYTE = 127  # projections lie in -1..1, and are stored as signed bytes


@dataclass(frozen=True)
class _Sample:
    caption: str
    layout: Layout
    latents: Tensor
    noise: Tensor
    timesteps: Tensor
    foreground: Tensor


class GeneratorTask(Task):
    """The denoising loss, on whichever target the scheduler names."""

    def __init__(self, recipe: GeneratorRecipe, device: torch.device) -> None:
        super().__init__()
        self.recipe, self.device = recipe, device
        pipe = _new_pipeline(recipe) if recipe.start_from is None else _trained_pipeline(recipe.start_from)
        pipe.info = ModelInfo(
            imagery="simulator",
            rigs="any",
            trained_on=f"magicbev's simulator, version {simulator.VERSION}, training seeds, on varied rigs",
            image_size=recipe.image_size,
            num_inference_steps=recipe.num_inference_steps,
            guidance_scale=recipe.guidance_scale,
        )
        pipe.vae.requires_grad_(False).to(device)
        self.pipe = pipe
        self.text_encoder = pipe.text_encoder.train()
        self.unet = pipe.unet.train().to(memory_format=torch.channels_last)
        self.controlnet = pipe.controlnet.train().to(memory_format=torch.channels_last)
        self.signal = pipe.scheduler.alphas_cumprod.to(device)

        weights = hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in pipe.vae.state_dict().values()))
        self._scenes = Prepared(self._prepare, simulator.VERSION, pipe.layout_format, weights.hexdigest())

    def _prepare(self, index: int) -> dict[str, Tensor]:
        scene = simulator.training_scene(index, self.recipe.image_size)
        pixels = torch.from_numpy(np.array(scene.images())).to(self.device)
        tensors = self.pipe.layout_format.layout(scene).tensors
        if "projections" in tensors:
            boxes = tensors["projections"][0]
            tensors["projections"] = (tensors["projections"] * _BYTE).round().to(torch.int8)
        else:
            height, width = (side * PROJECTION_DETAIL for side in self.pipe.latent_size)
            boxes = project_boxes(scene.boxes, Rays.from_rig(scene.rig, (height, width)))
        return tensors | {
            "latents": latents.encode(self.pipe.vae, pixels.permute(0, 3, 1, 2) / 127.5 - 1).half().cpu(),
            "foreground": functional.max_pool2d(boxes[:, : len(CLASSES)].amax(1, keepdim=True), PROJECTION_DETAIL) > 0,
            "caption": torch.tensor(list(scene.prompt.encode()), dtype=torch.uint8),
        }

    def batch(self, rngs: list[np.random.Generator]) -> list[_Sample]:
        return [self._sample(rng) for rng in rngs]

    def _sample(self, rng: np.random.Generator) -> _Sample:
        recipe, stored = self.recipe, self._scenes[int(rng.integers(self.recipe.scenes))]
        caption = captions.reworded(bytes(stored.pop("caption").tolist()).decode(), rng)
        cameras = len(stored["latents"])
        views = (int(rng.integers(cameras)) + torch.arange(min(recipe.views, cameras))) % cameras
        clean, foreground = stored.pop("latents")[views].float(), stored.pop("foreground")[views]

        layout = Layout(**stored).of_views(views)
        layers = torch.from_numpy(np.r_[True, rng.random(len(MAP_LAYERS) - 1) >= recipe.layer_dropout])[:, None, None]
        layout = replace(layout, maps=layout.maps * layers)
        if layout.projections is not None:
            scales = torch.cat([torch.ones(BOX_CHANNELS, 1, 1), layers]) / _BYTE
            layout = replace(layout, projections=layout.projections * scales)
        if rng.random() < recipe.condition_dropout:
            caption, layout = "", layout.unconditional()

        count = len(views) if rng.random() < recipe.own_timestep_share else 1
        # Spread evenly over the schedule, which steadies the gradient of a small batch.
        shares = (rng.permutation(count) + rng.random(count)) / count
        timesteps = torch.from_numpy(shares ** (1 / recipe.noise_emphasis) * len(self.signal)).long().expand(len(views))
        return _Sample(caption, layout, clean, normal(rng, clean.shape), timesteps, foreground)

    def forward(self, batch: list[_Sample]) -> dict[str, Tensor]:
        clean, noise, timesteps, foreground = (
            torch.cat([getattr(sample, name) for sample in batch]).to(self.device)
            for name in ("latents", "noise", "timesteps", "foreground")
        )
        signal = self.signal[timesteps, None, None, None]
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        targets = {
            "epsilon": noise,
            "sample": clean,
            "v_prediction": signal.sqrt() * noise - (1 - signal).sqrt() * clean,
        }

        text = self.pipe.encode_prompt([sample.caption for sample in batch])
        conditioning = self.controlnet.encode(Layout.join([sample.layout for sample in batch]), text)
        prediction = self.unet(noisy, timesteps, conditioning.context, self.controlnet(noisy, timesteps, conditioning))
        kind = self.pipe.scheduler.config.prediction_type
        error = (prediction.float() - targets[kind]).square()
        if kind == "sample":
            # As much as the same mistake would cost in a velocity, but bounded where there is little noise.
            error = error / (1 - signal).clamp(min=0.4)
        return {"loss": (error * (1 + self.recipe.foreground_weight * foreground)).mean(), "mse": error.mean()}

    def export(self, folder: Path) -> None:
        self.pipe.save_pretrained(folder)


def _trained_pipeline(name: str) -> MagicBEVPipeline:
    pipe = MagicBEVPipeline.from_pretrained(name, device_map="cpu")
    if pipe.info.imagery != "simulator":
        raise InputError(f"{name} draws real imagery, which training on the simulator would spoil. Start from builtin.")
    return pipe


def _new_pipeline(recipe: GeneratorRecipe) -> MagicBEVPipeline:
    vae = load_autoencoder(recipe.vae) if isinstance(recipe.vae, str) else build(AutoencoderKL, recipe.vae, "vae")
    tokenizer = captions.new_tokenizer()
    vocabulary = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    vocabulary |= {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    text_encoder = CLIPTextModel(build(CLIPTextConfig, recipe.text_encoder | vocabulary, "text_encoder"))
    widths = {"latent_channels": vae.config.latent_channels, "cross_attention_dim": text_encoder.config.hidden_size}
    unet = build(MultiViewUNet, recipe.unet | widths, "unet")
    controlnet = build(BevControlNet, recipe.controlnet | {key: unet.config[key] for key in TRUNK_KEYS}, "controlnet")
    _initialise(unet, controlnet)
    scheduler = build(UniPCMultistepScheduler, recipe.scheduler, "scheduler")
    return MagicBEVPipeline(vae.eval(), text_encoder, tokenizer, unet, controlnet, scheduler)


def _initialise(unet: MultiViewUNet, controlnet: BevControlNet) -> None:
    """For training from scratch, where there is nothing for zeros to protect: let the layout through from the start."""
    for name, layer in (*unet.named_modules(), *controlnet.named_modules()):
        if name.endswith(("conv2", "proj_out", "conv_out", "time_emb_proj")):
            zeroed(layer)
        elif name.startswith("output_convs."):
            torch.nn.init.dirac_(layer.weight)
        elif name.startswith("geometry_encoder.") and isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.normal_(layer.weight, std=2 * layer.weight[0].numel() ** -0.5)
