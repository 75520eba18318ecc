"""MagicDrive's own classes, timed as ours are. This runs under `--original`'s interpreter, where they import."""

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from magicdrive.networks.unet_2d_condition_multiview import UNet2DConditionModelMultiview
from magicdrive.networks.unet_addon_rawbox import BEVControlNetModel
from magicdrive.pipeline.pipeline_bev_controlnet import StableDiffusionBEVControlNetPipeline

from speed import sizes
from speed.measuring import DEVICE, DTYPE, drift, serve, timed_drawing, timed_training
from speed.sizes import GUIDANCE, LATENT, SIZE, SLOTS, VIEWS, noise, ready


def networks(configs):
    """From the `config.json` files of a published 224x400 checkpoint, with PyTorch's fused attention."""
    kinds = {"unet": UNet2DConditionModelMultiview, "controlnet": BEVControlNetModel}
    models = {name: kind.from_config(kind.load_config(configs, subfolder=name)) for name, kind in kinds.items()}
    assert {type(each) for model in models.values() for each in model.attn_processors.values()} == {AttnProcessor2_0}
    return models


def layouts(count, dtype):
    """Maps, cameras and boxes."""
    classes = torch.zeros(count, VIEWS, SLOTS, dtype=torch.long, device=DEVICE)
    boxes = {"bboxes": noise(*classes.shape, 8, 3, dtype=dtype), "classes": classes, "masks": classes == 0}
    return (noise(count, 8, 200, 200) > 0).to(dtype), noise(count, VIEWS, 3, 7, dtype=dtype), boxes


def drawing(steps, scenes, configs):
    steps, (maps, cameras, boxes) = int(steps), layouts(int(scenes), DTYPE)
    models = {name: ready(model) for name, model in networks(configs).items()}
    pipe = StableDiffusionBEVControlNetPipeline(**sizes.parts(), **models)
    pipe.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": steps, "guidance_scale": GUIDANCE, "output_type": "np", **sizes.texts(len(maps))}
    options["bev_controlnet_kwargs"] = {"bboxes_3d_data": boxes}
    return timed_drawing(lambda back: pipe(None, maps, cameras, *SIZE, callback=back, **options), steps)


def training(scenes, configs):
    """In its recipe's float16."""
    unet, controlnet = (model.to(DEVICE).train() for model in networks(configs).values())
    weights = [*unet.requires_grad_(False).trainable_parameters, *controlnet.parameters()]
    for weight in weights:
        weight.requires_grad_(True)
    maps, cameras, boxes = layouts(count := int(scenes), torch.float32)
    sample, text = (noise(*shape, dtype=torch.float32) for shape in ((count, VIEWS, *LATENT), (count, 77, 768)))
    timesteps = torch.full((count,), 500, device=DEVICE)

    inputs = sample, timesteps, cameras, boxes, text, maps
    return timed_training(lambda: predicted(unet, controlnet, *inputs).square().mean(), weights, torch.float16)


def predicted(unet, controlnet, sample, timesteps, cameras, boxes, text, maps):
    *residuals, tokens = controlnet(sample, timesteps, cameras, boxes, text, maps, text[:1], return_dict=False)
    added = dict(zip(("down_block_additional_residuals", "mid_block_additional_residual"), residuals, strict=True))
    return unet(sample.flatten(0, 1), timesteps.repeat_interleave(VIEWS), tokens, **added).sample.float()


@torch.no_grad()
def rounding(folder, configs):
    """How far half precision is from float32. It leaves its weights, none of them zero, and its inputs for ours."""
    models = networks(configs)
    for name, model in models.items():
        for weight in (each for each in model.parameters() if not each.any()):
            weight.normal_(std=0.02)
        model.eval().save_pretrained(f"{folder}/{name}")
    maps, cameras, boxes = layouts(1, torch.float32)
    sample, text = (noise(*shape, dtype=torch.float32) for shape in ((1, VIEWS, *LATENT), (1, 77, 768)))
    timesteps = torch.full((1,), 500, device=DEVICE)
    torch.save((sample, timesteps, cameras, boxes["bboxes"], text, maps), f"{folder}/inputs.pt")

    def predict(dtype):
        own = sample.to(dtype), timesteps, cameras.to(dtype), boxes | {"bboxes": boxes["bboxes"].to(dtype)}
        return predicted(*(each.to(DEVICE, dtype) for each in models.values()), *own, text.to(dtype), maps.to(dtype))

    return drift(predict)


if __name__ == "__main__":
    serve(globals())
