"""Our generator at the published size, and stock diffusers' ControlNet pipeline on as many images."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline, UNet2DConditionModel

from magicbev import MagicBEVPipeline, Scene
from magicbev.generator import magicdrive
from magicbev.generator.compiling import compile_blocks
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.conventions import LayoutFormat
from magicbev.generator.info import ModelInfo
from magicbev.generator.layout import Slot
from magicbev.generator.loading import lay_out
from magicbev.generator.unet import MultiViewUNet
from magicbev.training.recipe import load_recipe
from speed import sizes
from speed.measuring import DEVICE, ON_GPU, drift, gflop, seconds, serve, timed_drawing, timed_training
from speed.operations import counted
from speed.sizes import GUIDANCE, LATENT, SIZE, SLOTS, VIEWS, noise, ready

RECIPE = Path(__file__).parents[2] / "train/recipes/magicdrive-224x400.yaml"


def layouts(count):
    layout = LayoutFormat("magicdrive", 200, SIZE, 1.0, LATENT[1:]).layout(Scene()).padded(SLOTS, Slot.BOX)
    return replace(layout, corners=torch.randn_like(layout.corners)).repeated(count)


def published(**parts):
    networks = {"unet": ready(MultiViewUNet()), "controlnet": ready(BevControlNet(convention="magicdrive"))}
    pipe = MagicBEVPipeline.from_pretrained("builtin", **networks, **parts)
    pipe.info = ModelInfo(shared_noise=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def drawing(steps, scenes, *modes):
    """`modes` are any of `fast` and `compiled`."""
    pipe, steps, scenes = published(**sizes.parts()), int(steps), int(scenes)
    if "compiled" in modes:
        pipe.compile()
    options = {"num_inference_steps": steps, "fast": "fast" in modes, "output_type": "np", **sizes.texts(scenes)}
    return timed_drawing(lambda back: pipe(layout=layouts(scenes), callback_on_step_end=back, **options), steps)


def networks():
    """One step, for its memory without Stable Diffusion's autoencoder and text encoder."""
    pipe = published()
    return {
        "seconds": seconds(
            lambda: pipe(layout=layouts(1), num_inference_steps=1, output_type="latent", **sizes.texts(1))
        )
    }


def work():
    """Of a step in the midst of a call, and of decoding. Convolutions count as plain ones."""
    with torch.device("meta"):
        unet, controlnet, vae = MultiViewUNet(), BevControlNet(convention="magicdrive"), sizes.autoencoder()
        text, sample, timestep = torch.empty(2, 77, 768), torch.empty(2 * VIEWS, *LATENT), torch.empty(1)
    with torch.no_grad():
        conditioning = controlnet.encode(layouts(2), text)

        def step():
            unet(sample, timestep, conditioning.context, controlnet(sample, timestep, conditioning))

        step()
        return {"step_gflop": gflop(step), "decoding_gflop": gflop(lambda: vae.decode(sample[:VIEWS]))} | counted(step)


def training(scenes, *modes):
    """The published recipe's weights, from ready latents and text."""
    models = torch.nn.ModuleDict({"unet": MultiViewUNet(), "controlnet": BevControlNet(convention="magicdrive")})
    patterns, rows = load_recipe(RECIPE).trained, int(scenes) * VIEWS
    for name, weight in models.to(DEVICE).named_parameters():
        weight.requires_grad_(any(fnmatchcase(name, pattern) for pattern in patterns))
    if "compiled" in modes:
        compile_blocks(models)
    layout, timesteps = layouts(int(scenes)), torch.full((rows,), 500, device=DEVICE)
    sample, text = (noise(*shape, dtype=torch.float32) for shape in ((rows, *LATENT), (int(scenes), 77, 768)))

    def loss():
        conditioning = models.controlnet.encode(layout, text)
        residuals = models.controlnet(sample, timesteps, conditioning)
        return models.unet(sample, timesteps, conditioning.context, residuals).float().square().mean()

    row = {} if ON_GPU else {"gflop": gflop(lambda: loss().backward())}
    return row | timed_training(loss, [each for each in models.parameters() if each.requires_grad], torch.bfloat16)


@torch.no_grad()
def rounding(folder, *modes):
    """On the weights and inputs that the original's case has left."""
    sample, timesteps, cameras, corners, text, maps = torch.load(f"{folder}/inputs.pt")
    layout, rows = replace(layouts(1), maps=maps, cameras=cameras, corners=corners), sample.flatten(0, 1)

    def predict(dtype):
        unet = magicdrive.load_unet(Path(folder, "unet"), dtype).to(DEVICE)
        controlnet = magicdrive.load_controlnet(Path(folder, "controlnet"), dtype).to(DEVICE)
        lay_out(unet, controlnet)
        for model in (unet, controlnet) if "compiled" in modes and dtype == torch.float16 else ():
            compile_blocks(model)
        conditioning, own = controlnet.encode(layout, text.to(dtype)), rows.to(dtype)
        return unet(own, timesteps, conditioning.context, controlnet(own, timesteps, conditioning)).float()

    return drift(predict)


def stock(steps, scenes):
    """It has no attention across views and no boxes."""
    steps, images = int(steps), int(scenes) * VIEWS
    networks = {"unet": UNet2DConditionModel, "controlnet": ControlNetModel}
    pipe = StableDiffusionControlNetPipeline(
        **sizes.parts(),
        **{name: ready(kind(cross_attention_dim=768)) for name, kind in networks.items()},
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": steps, "guidance_scale": GUIDANCE, "output_type": "np", **sizes.texts(images)}
    hints = noise(images, 3, *SIZE).sigmoid()
    return timed_drawing(lambda back: pipe(image=hints, callback_on_step_end=back, **options), steps)


if __name__ == "__main__":
    serve(globals())
