"""Reading MagicDrive's published checkpoints. Upstream's names for parameters and settings stay in this file."""

import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import UniPCMultistepScheduler
from safetensors.torch import load_file

from magicbev.errors import InputError
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.info import ModelInfo, VideoInfo
from magicbev.generator.unet import MultiViewUNet
from magicbev.hub import read_json, read_pickle, require_match
from magicbev.storage import read_typed, validate

BASE_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
BASE_FILES = (
    "tokenizer/*",
    "scheduler/*",
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
)
BASE_UNET_FILES = ("unet/config.json", "unet/diffusion_pytorch_model.safetensors")
_CLASSES = {"unet": "UNet2DConditionModelMultiview", "controlnet": "BEVControlNetModel"}
_VIDEO_UNET = "UNet2DConditionModelMultiviewT"
_KEEP_WIDTH = {(272, 736): 736 / 800}  # that model's images are cut from ones of half size

_RENAMES = {
    r"\.norm4\.": ".neighbour_norm.",
    r"\.attn4\.": ".neighbour_attn.",
    r"\.pos_emb\.param": ".temporal.position_embedding",
    r"\.temp_(norm|attn)\.": r".temporal.\1.",
    r"^cam2token\.": "camera_encoder.proj.",
    r"^uncond_cam\.weight": "camera_encoder.null_camera",
    r"^bbox_embedder\._class_tokens": "box_encoder.class_tokens",
    r"^bbox_embedder\.null_class_feature": "box_encoder.null_class",
    r"^bbox_embedder\.null_pos_feature": "box_encoder.null_corners",
    r"^bbox_embedder\.bbox_proj\.": "box_encoder.corner_proj.",
    r"^bbox_embedder\.second_linear\.": "box_encoder.mlp.",
    r"^controlnet_cond_embedding\.": "map_encoder.",
    r"^controlnet_down_blocks\.": "output_convs.",
}

# Settings that would change the result without changing a tensor's name or shape. No published model departs from them.
_FIXED = {
    "act_fn": "silu",
    "center_input_sample": False,
    "crossview_attn_type": "basic",
    "downsample_padding": 1,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "global_pool_conditions": False,
    "log_sampling": True,
    "mid_block_scale_factor": 1,
    "minmax_normalize": False,
    "mode": "all-xyz",
    "neighboring_view_pair": {str(view): [(view - 1) % 6, (view + 1) % 6] for view in range(6)},
    "norm_eps": 1e-5,
    "resnet_out_scale_factor": 1,
    "resnet_skip_time_act": False,
    "temp_attn_type": "_s_ff_t_last",
    "temp_pos_emb": "learnable",
    "use_uncond_map": None,
    "zero_module_type2": "none",
}


def find_run(folder: Path, part: str = "unet") -> Path | None:
    """The folder that holds `part`: this one, or else its latest `weight-E<epoch>-S<step>`."""
    saves = sorted(folder.glob("weight-*"), key=lambda save: [int(n) for n in re.findall(r"\d+", save.name)])
    return next((run for run in (folder, *reversed(saves)) if (run / part / "config.json").is_file()), None)


def read_info(run: Path) -> ModelInfo:
    """The record that the published checkpoints lack."""
    config = _config(run / "unet", "unet")
    height, width = config.get("img_size") or (224, 400)
    video = _video_info(run, frames) if (frames := _video_length(config)) else None
    return ModelInfo(
        imagery="real",
        rigs="nuscenes",
        trained_on="nuScenes train, by MagicDrive's authors",
        trained_split="train",
        image_size=(height, width),
        keep_width=_KEEP_WIDTH.get((height, width), 1.0),
        prompt_template="A driving scene image at {location}. {description}.",
        shared_noise=video is None,
        video=video,
    )


def _video_length(config: dict[str, Any]) -> int | None:
    return config.get("video_length") if config["_class_name"] == _VIDEO_UNET else None


def _video_info(run: Path, frames: int) -> VideoInfo:
    """The keyframe table is in neither the weights nor their config. Without Hydra's record, take the usual."""
    record = next((path for folder in (run, run.parent) if (path := folder / "hydra/config.yaml").is_file()), None)
    table = ((read_typed(record) or {}).get("model") or {}).get("sc_attn_index") if record else None
    table = table if isinstance(table, list) else "magicdrive" if frames in (16, 61) else "first_and_previous"
    return validate(VideoInfo, {"window": frames, "keyframes": table, "frame_rate": 12}, record or run)


def load_scheduler(base: Path) -> UniPCMultistepScheduler:
    """UniPC as it was in diffusers 0.17, whose last step lands on timestep 0 and not on zero noise."""
    config = read_json(base / "scheduler" / "scheduler_config.json")
    return UniPCMultistepScheduler.from_config(config, timestep_spacing="linspace", final_sigmas_type="sigma_min")


def load_unet(folder: Path, dtype: torch.dtype = torch.float32) -> MultiViewUNet:
    """A published `unet/` folder."""
    config = _config(folder, "unet")
    settings = {"neighbour_attention": config["neighboring_attn_type"], "connector": config["zero_module_type"]}
    settings["temporal_frames"] = _video_length(config)
    with init_empty_weights():
        model = MultiViewUNet(**_trunk_settings(config), **settings)
    return _fill(model, folder, _RENAMES, dtype)


def load_base_unet(folder: Path) -> MultiViewUNet:
    """Stable Diffusion's own `unet/` folder, whose views do not see each other yet."""
    config = read_json(folder / "config.json")
    if config.get("_class_name") != "UNet2DConditionModel" or config.get("use_linear_projection"):
        raise InputError(f"{folder} is not a UNet of Stable Diffusion 1.5's kind.")
    with init_empty_weights():
        model = MultiViewUNet(**_trunk_settings(config), neighbour_attention=None)
    return _fill(model, folder, {}, torch.float32)


def load_controlnet(folder: Path, dtype: torch.dtype = torch.float32) -> BevControlNet:
    """A published `controlnet/` folder."""
    config = _config(folder, "controlnet")
    embedder = (config.get("map_embedder_cls") or "").rpartition(".")[2]
    if embedder not in ("", "BEVControlNetConditioningEmbedding", "BEVControlNetConditioningEmbeddingPlus"):
        raise InputError(f"{folder} uses the map embedder {embedder}, which magicbev does not have.")
    own = config.get("map_embedder_param") or {}
    with init_empty_weights():
        model = BevControlNet(
            **_trunk_settings(config),
            convention="magicdrive",
            class_token_dim=config["bbox_embedder_param"]["class_token_dim"],
            box_channels=config["bbox_embedder_param"]["proj_dims"][:3],
            map_cells=(own.get("conditioning_size") or config["map_size"])[-1],
            map_channels=own.get("block_out_channels") or config["conditioning_embedding_out_channels"],
            map_pooled_size=own["conditioning_embedding_size"] if embedder.endswith("Plus") else None,
        )
    mid = {r"^controlnet_mid_block\.": f"output_convs.{len(model.output_convs) - 1}."}
    return _fill(model, folder, _RENAMES | mid, dtype)


def _config(folder: Path, name: str) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if config.get("_class_name") not in (_CLASSES[name], *[_VIDEO_UNET] * (name == "unet")):
        raise InputError(f"{folder} holds a {config.get('_class_name')}. MagicDrive's {name} is a {_CLASSES[name]}.")
    settings = config | (config.get("bbox_embedder_param") or {}) | (config.get("cam_embedder_param") or {})
    for key, usual in _FIXED.items():
        if settings.get(key, usual) != usual:
            raise InputError(f"{folder} sets {key} to {settings[key]!r}. magicbev supports only {usual!r}.")
    return config


def _trunk_settings(config: dict[str, Any]) -> dict[str, Any]:
    same = ("block_out_channels", "layers_per_block", "cross_attention_dim", "norm_num_groups")
    return {key: config[key] for key in same} | {
        "latent_channels": config["in_channels"],
        "num_attention_heads": config["attention_head_dim"],  # misnamed since Stable Diffusion's first release
        "attention_levels": [level for level, kind in enumerate(config["down_block_types"]) if "CrossAttn" in kind],
    }


def _fill(model: Any, folder: Path, renames: dict[str, str], dtype: torch.dtype) -> Any:
    expected, weights, unexpected = model.state_dict(), {}, []
    for upstream, tensor in _read_weights(folder).items():
        key = upstream
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if key not in expected:
            unexpected.append(upstream)
        elif tensor.shape != (shape := (1, 21) if key.endswith("null_camera") else expected[key].shape):
            raise InputError(
                f"{upstream} in {folder} has shape {tuple(tensor.shape)}; config.json needs {tuple(shape)}."
            )
        else:
            # Copied, so that the model outlives any change to the file that was mapped.
            weights[key] = tensor.reshape(expected[key].shape).to(dtype, copy=True)
    require_match(folder, expected.keys() - weights.keys(), unexpected)
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    path = folder / "diffusion_pytorch_model.safetensors"
    return load_file(path) if path.exists() else read_pickle(path.with_suffix(".bin"))
