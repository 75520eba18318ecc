"""What `from_pretrained` does: find a checkpoint, tell whose it is, and load each component."""

from pathlib import Path
from typing import Any

import torch

from magicbev import hub
from magicbev.convolution import use_wide_convs
from magicbev.errors import InputError, unknown
from magicbev.generator import checkpoints, magicdrive, patches
from magicbev.generator.upsampling import fold_upsampling


def load(
    name: str | Path,
    draws_video: bool,
    *,
    device_map: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    torch_dtype: torch.dtype | None = None,
    base_model: str | Path | None = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    **options: Any,
) -> tuple[dict[str, Any], torch.device]:
    """The pipeline's arguments, and the device to put it on. `torch_dtype` is diffusers' other name for `dtype`."""
    for key in options.keys() - {*hub.HUB_OPTIONS, *checkpoints.COMPONENTS}:
        raise unknown("argument", key, ("device_map", "dtype", "base_model", *hub.HUB_OPTIONS, *checkpoints.COMPONENTS))
    try:
        device = torch.device(device_map or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {device_map!r}. Try cpu or cuda. ({str(error)[:120]})") from None
    dtype = dtype or torch_dtype or (torch.float16 if device.type == "cuda" else torch.float32)
    hub_options = {key: options.pop(key) for key in hub.HUB_OPTIONS if key in options}
    folder = checkpoints.locate(name, **hub_options)
    components = {part: given for part, given in options.items() if given is not None}
    if isinstance(components.get("controlnet"), str | Path):
        components["controlnet"] = _controlnet_of(components["controlnet"], dtype, hub_options)

    if (folder / "model_index.json").exists():
        info = checkpoints.read_info(folder)
        _check_kind(name, info, draws_video)
    elif (folder / patches.INDEX).exists():
        info = checkpoints.read_info(folder, patches.INDEX)
        _check_kind(name, info, draws_video)
        components, folder = patches.load(folder, dtype) | components, checkpoints.BUILTIN
    elif run := magicdrive.find_run(folder):
        if use_safetensors and not (run / "unet" / "diffusion_pytorch_model.safetensors").exists():
            raise InputError(f"{name} has no safetensors. `magicbev convert` makes them, reading only tensors.")
        info, variant = magicdrive.read_info(run).model_dump(), None
        _check_kind(name, info, draws_video)
        if info["video"] and "controlnet" not in components and not (run / "controlnet").is_dir():
            raise InputError(
                f"{name} has no ControlNet: MagicDrive's video models use that of its 224x400 image model, "
                "SDv1.5mv-rawbox_2023-09-07_18-39_224x400, which https://github.com/cure-lab/MagicDrive links to. "
                "Download that, and give its folder as controlnet=FOLDER, or --controlnet FOLDER."
            )
        hub_options.pop("revision", None)  # which is the checkpoint's, not its base's
        folder = hub.locate(base_model or magicdrive.BASE_MODEL, magicdrive.BASE_FILES, **hub_options)
        loaders = {
            "scheduler": lambda: magicdrive.load_scheduler(folder),
            "controlnet": lambda: magicdrive.load_controlnet(run / "controlnet", dtype),
            "unet": lambda: magicdrive.load_unet(run / "unet", dtype),
        }
        components |= {part: loader() for part, loader in loaders.items() if part not in components}
    else:
        raise InputError(f"{name} is not a checkpoint: it has no model_index.json, and no unet/ as MagicDrive's have.")

    for part in checkpoints.COMPONENTS:
        if part not in components:
            components[part] = checkpoints.load_component(folder, part, dtype=dtype, variant=variant)
    return {**components, "info": info}, device


def lay_out(*models: torch.nn.Module) -> None:
    """Make the models quicker at drawing. Their saved weights stay the same, and but for rounding their results."""
    for model in models:
        fold_upsampling(model)
        use_wide_convs(model)


def _check_kind(name: str | Path, info: dict[str, Any], draws_video: bool) -> None:
    if info.get("video") and not draws_video:
        raise InputError(f"{name} is a video model. Load it with MagicBEVVideoPipeline, or add --video.")


def _controlnet_of(name: str | Path, dtype: torch.dtype, hub_options: dict[str, Any]) -> Any:
    """The ControlNet of another checkpoint, or of a `controlnet/` folder itself."""
    options = {key: value for key, value in hub_options.items() if key != "revision"}
    folder = checkpoints.locate(name, ["*.json", "*controlnet/*"], **options)
    if (folder / "model_index.json").exists():
        return checkpoints.load_component(folder, "controlnet", dtype=dtype)
    run = magicdrive.find_run(folder, "controlnet")
    return magicdrive.load_controlnet(run / "controlnet" if run else folder, dtype)
