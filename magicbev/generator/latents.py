"""Images to latents and back.

An autoencoder with more than three channels takes square patches of pixels as its channels. The built-in one does, so
that none of its layers runs at full resolution.
"""

import math

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.nn import functional


def patch_size(vae: AutoencoderKL) -> int:
    """The side of the patches that the autoencoder takes."""
    return math.isqrt(vae.config.in_channels // 3)


def scale_factor(vae: AutoencoderKL) -> int:
    """Pixels to a latent cell's side."""
    return patch_size(vae) * 2 ** (len(vae.config.block_out_channels) - 1)


def encode(vae: AutoencoderKL, images: Tensor) -> Tensor:
    """(N, 3, H, W) in -1..1 to the scaled mean of their latents."""
    return vae.encode(functional.pixel_unshuffle(images, patch_size(vae))).latent_dist.mean * vae.config.scaling_factor


def encode_pixels(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    """As `encode`, from bytes (N, H, W, 3)."""
    return encode(vae, (pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(vae.dtype))


def decode(vae: AutoencoderKL, latents: Tensor) -> Tensor:
    """The inverse of `encode`. On a CPU, one image at a time is quicker and takes less memory."""
    parts = (latents / vae.config.scaling_factor).split(
        1 if latents.is_cpu and not torch.is_grad_enabled() else len(latents)
    )
    return functional.pixel_shuffle(torch.cat([vae.decode(part).sample for part in parts]), patch_size(vae))
