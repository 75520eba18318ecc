"""Very small models with random weights, none of them zero, so that every input has an effect."""

import json
import string

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel, UniPCMultistepScheduler
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from magicbev import Clip, MagicBEVPipeline, MagicBEVVideoPipeline, Rig
from magicbev.data import simulator
from magicbev.data.nuscenes import DatasetWriter
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.unet import MultiViewUNet

SIZE = (48, 80)
RIG = Rig.nuscenes().cropped(SIZE)
TRUNK = {
    "block_out_channels": [8, 16],
    "attention_levels": [1],
    "layers_per_block": 1,
    "num_attention_heads": 2,
    "cross_attention_dim": 16,
    "norm_num_groups": 4,
}
SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=[4] * 4, norm_num_groups=2, mid_block_add_attention=False, **blocks).eval()


def text_models(width=16):
    letters = [letter + end for letter in string.ascii_lowercase + ".,-" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    ids = {"bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=len(vocabulary), **sizes, **ids))
    return encoder.eval(), CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def randomized(model):
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def pipeline(convention="ego", geometry=True, neighbours="add", **info):
    torch.manual_seed(0)
    controlnet = BevControlNet(
        **TRUNK,
        convention=convention,
        class_token_dim=8,
        box_channels=[8, 8, 8],
        map_cells=40,
        map_channels=[4, 4, 4, 4],
        map_pooled_size=[6, 10],
        geometry_channels=[8] if geometry else None,
    )
    if convention == "magicdrive":
        # Raw focal lengths, in the thousands, would saturate every softmax.
        controlnet.camera_encoder.proj.weight.data.view(16, 7, 27)[:, :3, :3] /= 1000
    unet = randomized(MultiViewUNet(**TRUNK, neighbour_attention=neighbours))
    scheduler = UniPCMultistepScheduler(**SD_SCHEDULE, prediction_type="v_prediction")
    info = {"image_size": SIZE, "num_inference_steps": 2, "imagery": "simulator", "rigs": "any"} | info
    pipe = MagicBEVPipeline(autoencoder(), *text_models(), unet, randomized(controlnet), scheduler, info)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def video_pipeline():
    images = pipeline()
    return MagicBEVVideoPipeline(**images.components, info=images.config["info"])


def write_dataset(out, clips):
    """Simulator scenes with their images, and whatever labels they have."""
    with DatasetWriter(out, clips, {"imagery": "simulator"}) as writer:
        for clip, frame in writer.pending():
            writer.add((clip, frame), scene := clips[clip][frame], scene.images(), {})
    return out


def write_drives(out, seeds, frames=8):
    drives = {f"drive {seed}": simulator.Drive(seed, RIG) for seed in seeds}
    return write_dataset(out, [Clip(name, [own.scene(i / 2) for i in range(frames)]) for name, own in drives.items()])


def write_base_model(folder, text_width, **unet):
    """A stand-in for Stable Diffusion 1.5's folder. MagicDrive's checkpoints replace its UNet, so that is optional."""
    if unet:
        UNet2DConditionModel(cross_attention_dim=text_width, **unet).save_pretrained(folder / "unet")
    encoder, tokenizer = text_models(text_width)
    encoder.save_pretrained(folder / "text_encoder")
    tokenizer.save_pretrained(folder / "tokenizer")
    autoencoder().save_pretrained(folder / "vae")
    (folder / "scheduler").mkdir()
    config = {"_class_name": "PNDMScheduler", "steps_offset": 1, "skip_prk_steps": True, **SD_SCHEDULE}
    (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(config))
    return folder
