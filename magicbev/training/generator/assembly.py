"""The pipeline that a recipe describes: from scratch, from Stable Diffusion, or from a checkpoint with layers added."""

from typing import Any

import torch
from diffusers import AutoencoderKL, UniPCMultistepScheduler
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from magicbev.errors import InputError, require_extra
from magicbev.generator import checkpoints, loading, magicdrive
from magicbev.generator.attention import zeroed
from magicbev.generator.checkpoints import build, extended
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.info import ModelInfo
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.generator.trunk import TRUNK_KEYS
from magicbev.generator.unet import MultiViewUNet
from magicbev.scene import CLASSES, MAP_LAYERS
from magicbev.storage import validate
from magicbev.training.generator import captions
from magicbev.training.recipe import GeneratorRecipe, matching


def assemble(recipe: GeneratorRecipe) -> MagicBEVPipeline:
    """The pipeline on the CPU, in float32, with only the weights to train requiring gradients."""
    pipe = _from_checkpoint(recipe) if recipe.start_from else _from_base(recipe) if recipe.base else _new(recipe)
    recorded = recipe.model_dump(include=ModelInfo.model_fields.keys() - {"scenes"}, exclude_none=True)
    pipe.info = validate(ModelInfo, pipe.info.model_dump() | recorded, "The recipe")
    _check(pipe)
    if recipe.lora:
        require_extra("lora", "Training a LoRA")
        from peft import LoraConfig

        rank = recipe.lora.rank
        pipe.unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=recipe.lora.targets))

    models = nn.ModuleDict({name: getattr(pipe, name) for name in ("text_encoder", "unet", "controlnet")})
    names = [name for name, _ in models.named_parameters()]
    trained, frozen = (matching(names, patterns) for patterns in (recipe.trained, recipe.frozen))
    for name, weight in models.named_parameters():
        weight.requires_grad_((name in trained or ".lora_" in name) and name not in frozen)
    pipe.vae.requires_grad_(False)
    return pipe


def _check(pipe: MagicBEVPipeline) -> None:
    cells, video, frames = pipe.controlnet.config.map_cells, pipe.info.video, pipe.unet.config.temporal_frames
    size = tuple(pipe.controlnet.map_encoder(torch.zeros(1, len(MAP_LAYERS), cells, cells)).shape[2:])
    if size != pipe.latent_size:
        raise InputError(
            f"The map encoder gives {size}, and image_size gives latents of {pipe.latent_size}. "
            f"Set controlnet.map_pooled_size={list(pipe.latent_size)}."
        )
    if frames and (video is None or video.window > frames):
        raise InputError(f"unet.temporal_frames is {frames}, so video.window must be set, and be no more than that.")


def _from_checkpoint(recipe: GeneratorRecipe) -> MagicBEVPipeline:
    parts, _ = loading.load(str(recipe.start_from), recipe.video is not None, device_map="cpu", base_model=recipe.base)
    pipe = MagicBEVPipeline(**parts)
    unet, controlnet = (extended(getattr(pipe, name), getattr(recipe, name), name) for name in ("unet", "controlnet"))
    scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **recipe.scheduler)
    pipe.register_modules(unet=unet, controlnet=controlnet, scheduler=scheduler)
    return pipe


def _from_base(recipe: GeneratorRecipe) -> MagicBEVPipeline:
    """As MagicDrive begins: the ControlNet is a copy of the UNet's first half, and the classes' tokens are CLIP's."""
    base = checkpoints.locate(str(recipe.base), (*magicdrive.BASE_FILES, *magicdrive.BASE_UNET_FILES))
    vae, text_encoder, tokenizer = (
        checkpoints.load_component(base, name) for name in ("vae", "text_encoder", "tokenizer")
    )
    unet = extended(magicdrive.load_base_unet(base / "unet"), {"neighbour_attention": "add"} | recipe.unet, "unet")
    controlnet = _controlnet({"class_token_dim": text_encoder.config.hidden_size} | recipe.controlnet, unet)
    controlnet.load_state_dict(unet.state_dict(), strict=False)
    with torch.no_grad():
        for token, name in zip(controlnet.box_encoder.class_tokens, CLASSES, strict=True):
            token.copy_(text_encoder(tokenizer(name, return_tensors="pt").input_ids).pooler_output[0])
    scheduler = UniPCMultistepScheduler.from_config(magicdrive.load_scheduler(base).config, **recipe.scheduler)
    return MagicBEVPipeline(vae.float(), text_encoder.float(), tokenizer, unet, controlnet, scheduler)


def _new(recipe: GeneratorRecipe) -> MagicBEVPipeline:
    is_named = isinstance(recipe.vae, str)
    vae = checkpoints.load_autoencoder(str(recipe.vae)) if is_named else build(AutoencoderKL, dict(recipe.vae), "vae")  # type: ignore[arg-type]
    tokenizer = captions.new_tokenizer()
    vocabulary = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    vocabulary |= {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    text_encoder = CLIPTextModel(build(CLIPTextConfig, recipe.text_encoder | vocabulary, "text_encoder"))
    widths = {"latent_channels": vae.config.latent_channels, "cross_attention_dim": text_encoder.config.hidden_size}
    unet = build(MultiViewUNet, recipe.unet | widths, "unet")
    controlnet = _controlnet(recipe.controlnet, unet)
    _initialise(unet, controlnet)
    scheduler = build(UniPCMultistepScheduler, recipe.scheduler, "scheduler")
    return MagicBEVPipeline(vae.eval(), text_encoder, tokenizer, unet, controlnet, scheduler)


def _controlnet(arguments: dict[str, Any], unet: MultiViewUNet) -> BevControlNet:
    return build(BevControlNet, arguments | {key: unet.config[key] for key in TRUNK_KEYS}, "controlnet")


def _initialise(unet: MultiViewUNet, controlnet: BevControlNet) -> None:
    """For training from scratch, where there is nothing for zeros to protect: let the layout through from the start."""
    for name, layer in (*unet.named_modules(), *controlnet.named_modules()):
        if name.endswith(("conv2", "proj_out", "conv_out", "time_emb_proj")):
            zeroed(layer)
        elif name.startswith("output_convs."):
            nn.init.dirac_(layer.weight)
        elif name.startswith("geometry_encoder.") and isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=2 * layer.weight[0].numel() ** -0.5)
