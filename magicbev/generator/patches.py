"""Checkpoints that hold only what differs from the built-in image model, as its temporal weights do."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from magicbev import hub
from magicbev.errors import InputError
from magicbev.generator import checkpoints
from magicbev.storage import write_json

INDEX, _WEIGHTS = "patch.json", "patch.safetensors"
_PARTS = ("unet", "controlnet")


def save(pipe: Any, folder: Path) -> None:
    """Write what a float16 pipeline has added to the built-in one, or changed in it."""
    base = {
        name: checkpoints.load_component(checkpoints.BUILTIN, name, dtype=torch.float16) for name in checkpoints.MODELS
    }
    if any(hub.weights_digest(base[name]) != hub.weights_digest(getattr(pipe, name)) for name in base.keys() - _PARTS):
        raise InputError("A patch needs the built-in model's autoencoder and text encoder, unchanged.")
    weights: dict[str, torch.Tensor] = {}
    configs = {}
    for name in _PARTS:
        model, before = getattr(pipe, name), base[name].state_dict()
        configs[name] = {key: value for key, value in model.config.items() if not key.startswith("_")}
        changed = (
            key for key, tensor in model.state_dict().items() if key not in before or not tensor.equal(before[key])
        )
        weights |= {f"{name}.{key}": model.state_dict()[key].contiguous() for key in changed}
    write_json(folder / INDEX, {"info": pipe.config["info"], "base": _fingerprint(base), **configs}, indent=1)
    save_file(weights, folder / _WEIGHTS)
    (folder / "README.md").write_text(pipe.info.model_card(), encoding="utf-8")


def load(folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    """The patched UNet and ControlNet."""
    index, weights = hub.read_json(folder / INDEX), load_file(folder / _WEIGHTS)
    models = {name: checkpoints.load_component(checkpoints.BUILTIN, name, dtype=torch.float16) for name in _PARTS}
    if _fingerprint(models) != index["base"]:
        raise InputError(f"{folder} patches another release's built-in model. Use the run that it was converted from.")
    for name, base in models.items():
        models[name] = model = checkpoints.extended(base, index[name], name).type(dtype)
        own = {key.removeprefix(f"{name}."): tensor for key, tensor in weights.items() if key.startswith(f"{name}.")}
        report = model.load_state_dict(own, strict=False)
        hub.require_match(folder, set(report.missing_keys) - base.state_dict().keys(), report.unexpected_keys)
    return models


def _fingerprint(models: dict[str, Any]) -> list[str]:
    return [hub.weights_digest(models[name])[:16] for name in _PARTS]
