"""The published 224x400 size, on which all generators are timed: Stable Diffusion 1.5's parts, on random weights."""

import torch
from diffusers import AutoencoderKL, UniPCMultistepScheduler
from transformers import CLIPTextConfig, CLIPTextModel

from speed.measuring import DEVICE, DTYPE

VIEWS, SLOTS, SIZE, LATENT, GUIDANCE = 6, 30, (224, 400), (4, 28, 50), 2.0


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)


def parts():
    """All but the two networks. The text encoder is held in memory, and never run."""
    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    return {
        "vae": ready(autoencoder()),
        "text_encoder": ready(CLIPTextModel(text)),
        "tokenizer": None,
        "scheduler": UniPCMultistepScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
    }


def ready(model):
    return torch.nn.Module.to(model, DEVICE, DTYPE).eval().requires_grad_(False)


def noise(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def texts(count):
    return {"prompt_embeds": noise(count, 77, 768), "negative_prompt_embeds": noise(count, 77, 768)}
