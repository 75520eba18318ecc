"""Loading a pipeline's components, strictly. A class named in a file is matched, never imported."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
from diffusers import AutoencoderKL, SchedulerMixin
from safetensors import SafetensorError
from transformers import CLIPTextModel, CLIPTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging as transformers_logging

from magicbev import hub
from magicbev.errors import InputError, unknown
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.info import FORMAT_VERSION
from magicbev.generator.unet import MultiViewUNet
from magicbev.hub import read_json, require_match
from magicbev.storage import ASSETS

BUILTIN, BUILTIN_VIDEO = ASSETS / "generator", ASSETS / "video"
MODELS = {"vae": AutoencoderKL, "text_encoder": CLIPTextModel, "unet": MultiViewUNet, "controlnet": BevControlNet}
COMPONENTS = (*MODELS, "tokenizer", "scheduler")
FILES = (
    "*.json",
    "*.txt",
    "*hydra/config.yaml",
    "patch.safetensors",
    "*/*.safetensors",
    "*unet/*.bin",
    "*controlnet/*.bin",
)
"""What a checkpoint of ours or of MagicDrive's may need from the hub. Optimiser states are not among them."""


def locate(name: str | Path, patterns: Sequence[str] = FILES, **options: Any) -> Path:
    """The folder of `builtin`, a folder or a hub id."""
    return BUILTIN if name == "builtin" else hub.locate(name, patterns, **options)


def read_info(folder: Path, index_name: str = "model_index.json") -> dict[str, Any]:
    """The record of one of our pipelines."""
    index = read_json(folder / index_name)
    if "info" not in index:
        raise InputError(f"{folder} holds a {index.get('_class_name')}, not a magicbev or MagicDrive checkpoint.")
    if index["info"]["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer magicbev. Upgrade to open it.")
    return index["info"]


def load_component(folder: Path, name: str, subfolder: str | None = None, **options: Any) -> Any:
    """One of `COMPONENTS` from its subfolder. `options` are for the models."""
    path = folder / (subfolder or name)
    if not path.is_dir():
        raise InputError(f"{folder} has no {name}/ folder. Download or copy the checkpoint again.")
    try:
        if name == "scheduler":
            return _scheduler(read_json(path / "scheduler_config.json"))
        if name == "tokenizer":
            is_clip = read_json(path / "tokenizer_config.json").get("tokenizer_class", "").startswith("CLIP")
            return (CLIPTokenizer if is_clip else PreTrainedTokenizerFast).from_pretrained(path)
        return _model(MODELS[name], path, options)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load {path}. Download or copy it again. ({cause})") from error


def load_autoencoder(name: str) -> AutoencoderKL:
    """The autoencoder that `builtin`, a folder or a hub id holds or is, in float32."""
    folder = locate(name, ["vae/*.json", "vae/*.safetensors", "config.json", "diffusion_pytorch_model.safetensors"])
    return load_component(folder, "vae", "." if (folder / "config.json").exists() else None).float()


def build(kind: Callable[..., Any], arguments: dict[str, Any], section: str) -> Any:
    """A new model from a recipe's section, in which an unknown key is an error."""
    known = inspect.signature(kind).parameters
    for key in arguments.keys() - known:
        raise unknown(f"key of {section}", key, known)
    return kind(**{key: _numeric(value) for key, value in arguments.items()})


def _numeric(value: Any) -> Any:
    """YAML leaves 1e-4 as text, as it does a number in quotes. No model has a setting that is such a text."""
    if isinstance(value, list):
        return [_numeric(each) for each in value]
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def extended(model: Any, changes: dict[str, Any], section: str) -> Any:
    """A model with `changes` to its configuration, which may add layers to it but not alter those it has."""
    config = {key: value for key, value in model.config.items() if not key.startswith("_")}
    if config | changes == config:
        return model
    larger = build(type(model), config | changes, section).to(model.device).type(model.dtype)
    shapes = {key: tensor.shape for key, tensor in larger.state_dict().items()}
    for key in (key for key, tensor in model.state_dict().items() if shapes.get(key) != tensor.shape):
        raise InputError(f"The {section} section may add layers to the starting weights, but it changes their {key}.")
    larger.load_state_dict(model.state_dict(), strict=False)
    return larger.eval()


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers draws a bar for each file that it reads or writes."""
    had_bar = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bar:
            transformers_logging.enable_progress_bar()


def _model(kind: Any, path: Path, options: dict[str, Any]) -> Any:
    if kind is CLIPTextModel:  # on a GPU, transformers would fetch compiled code from the hub
        options = options | {"use_kernels": False}
    with without_progress_bars():
        model, report = kind.from_pretrained(path, output_loading_info=True, use_safetensors=True, **options)
    require_match(path, report["missing_keys"], report["unexpected_keys"])
    return model


def _scheduler(config: dict[str, Any]) -> SchedulerMixin:
    names = [name for name in dir(diffusers) if name.endswith("Scheduler")]
    if config.get("_class_name") not in names:
        raise unknown("scheduler", config.get("_class_name"), names)
    return getattr(diffusers, config["_class_name"]).from_config(config)
