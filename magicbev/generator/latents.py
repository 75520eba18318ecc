"""Images to latents and back.

An autoencoder with more than three channels takes square patches of pixels as its channels. The built-in one does, so
that none of its layers runs at full resolution.
"""

import math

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
    """The inverse of `encode`."""
    return functional.pixel_shuffle(vae.decode(latents / vae.config.scaling_factor).sample, patch_size(vae))
