"""Training an autoencoder through which small, distant objects survive."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch import Tensor

from magicbev.cards import Provenance
from magicbev.data import simulator
from magicbev.generator import latents
from magicbev.generator.checkpoints import build, load_autoencoder
from magicbev.scene.raycast import Rays, Solids, cast
from magicbev.training.cache import Cache
from magicbev.training.recipe import AutoencoderRecipe
from magicbev.training.task import Samples, Task
from magicbev.viz import overview

_OBJECT_WEIGHT = 1.5


class Crops(Samples):
    """Parts of simulator images, with where their objects are, and noise for their latents."""

    def __init__(self, recipe: AutoencoderRecipe, vae: AutoencoderKL) -> None:
        self.recipe, self._scenes = recipe, Cache("autoencoder", simulator.VERSION, recipe.image_size)
        self._latent_shape = (
            vae.config.latent_channels,
            *(side // latents.scale_factor(vae) for side in recipe.crop_size),
        )

    def _prepare(self, index: int) -> dict[str, Tensor]:
        scene = simulator.training_clip(index, self.recipe.image_size)[0]
        owner = cast(Rays.from_rig(scene.rig, self.recipe.image_size), Solids.cuboids(scene.boxes)).solid
        # One pixel of each object in view, so that a distant cone is picked as often as a near bus.
        pixels = (owner >= 0).nonzero()
        anchors = [(own := pixels[owner[owner >= 0] == box])[len(own) // 2] for box in owner.unique()[1:]]
        return {
            "images": torch.from_numpy(np.array(scene.images())),
            "objects": owner >= 0,
            "anchors": torch.stack(anchors) if anchors else pixels[:0],
        }

    def batch(self, step: int, rngs: list[np.random.Generator]) -> list[Tensor]:
        return [torch.stack(column) for column in zip(*map(self._crop, rngs), strict=True)]

    def _crop(self, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        index, size = int(rng.integers(self.recipe.scenes)), np.array(self.recipe.crop_size)
        scene = self._scenes.get(index) or self._scenes.put(index, self._prepare(index))
        view, *pixel = rng.integers(scene["objects"].shape)
        if len(scene["anchors"]) and rng.random() < self.recipe.object_share:
            view, *pixel = scene["anchors"][rng.integers(len(scene["anchors"]))].tolist()
        top, left = np.clip(pixel - rng.integers(size // 5, size - size // 5), 0, self.recipe.image_size - size)
        window = view, slice(top, top + size[0]), slice(left, left + size[1])
        noise = torch.from_numpy(rng.standard_normal(self._latent_shape, dtype=np.float32))
        return scene["images"][window], scene["objects"][window], noise


class AutoencoderTask(Task):
    """Pixel and edge losses, heavier on objects. Latents are held at unit variance, so they need no scaling."""

    def __init__(self, recipe: AutoencoderRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        new = {**recipe.vae, "scaling_factor": 1.0}
        vae = load_autoencoder(recipe.start_from) if recipe.start_from else build(AutoencoderKL, new, "vae")
        self.vae = vae.train().to(memory_format=torch.channels_last)
        self.samples = Crops(recipe, vae)

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        pixels, objects, noise = batch
        images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        code = latents.encode(self.vae, images)
        error = latents.decode(self.vae, code + self.recipe.latent_noise * noise).float() - images
        squared = error.square()
        pixel = ((1 + _OBJECT_WEIGHT * objects[:, None]) * (error.abs() + 4 * squared)).mean()
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        spread = (code.float().square().mean() - 1).square() + code.float().mean(dim=(0, 2, 3)).square().mean() / 10
        return {"loss": pixel + edges / 2 + spread / 20, "psnr": -10 * (squared.mean() / 4).log10()}

    def export(self, folder: Path, provenance: Provenance) -> None:
        self.vae.save_pretrained(folder / "vae")

    def picture(self) -> Image.Image:
        scene = simulator.held_out(1)[0][0]
        code = latents.encode_pixels(self.vae, torch.from_numpy(np.array(scene.images())).to(self.vae.device))
        return overview(scene, VaeImageProcessor().postprocess(latents.decode(self.vae, code)), boxes=False)
