"""Recipes: everything about a training run, as typed YAML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from magicbev.errors import InputError, unknown
from magicbev.storage import Spec, read_typed, validate

Share = Annotated[float, Field(ge=0, le=1)]


class Recipe(Spec):
    """What every task's recipe holds."""

    task: str
    start_from: str | None = None
    """Weights to go on from (`builtin`, a folder or a hub id), whose architecture replaces the recipe's."""
    steps: PositiveInt
    batch_size: PositiveInt = 1
    """On each process."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt = 0
    decay_share: Share = 0.0
    """The rate falls to zero over this last share of the steps."""
    max_gradient_norm: PositiveFloat = 1.0
    save_every: PositiveInt = 500
    log_every: PositiveInt = 50
    seed: NonNegativeInt = 0


class SimulatorRecipe(Recipe):
    """For tasks that train on simulator scenes with varied rigs."""

    scenes: PositiveInt = 1000
    """How many simulator scenes to train on. Each is prepared once and kept in the user's cache folder."""
    image_size: tuple[PositiveInt, PositiveInt] = (224, 400)


class AutoencoderRecipe(SimulatorRecipe):
    """Trains an `AutoencoderKL` on crops."""

    task: Literal["autoencoder"]
    vae: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `AutoencoderKL`."""
    crop_size: tuple[PositiveInt, PositiveInt] = (64, 64)
    object_share: Share = 0.5
    """The share of crops that are placed over an object."""
    latent_noise: NonNegativeFloat = 0.1
    """Added to latents of unit variance, so that the decoder forgives the generator's small errors."""


class GeneratorRecipe(SimulatorRecipe):
    """Trains a text encoder, ControlNet and UNet together, over a frozen autoencoder."""

    task: Literal["generator"]
    vae: str | dict[str, Any] = "builtin"
    """A folder or `builtin` that holds `vae/`, or arguments of an untrained `AutoencoderKL`."""
    text_encoder: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `CLIPTextConfig`."""
    unet: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `MultiViewUNet`."""
    controlnet: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `BevControlNet` beyond those it shares with the UNet."""
    scheduler: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `UniPCMultistepScheduler`, which set the noise schedule and the target too."""
    num_inference_steps: PositiveInt = 20
    """The trained pipeline's default."""
    guidance_scale: NonNegativeFloat = 2.0
    """The trained pipeline's default."""
    views: PositiveInt = 6
    """How many neighbouring views of a scene make one sample."""
    condition_dropout: Share = 0.1
    """The share of samples that lose their text, cameras and boxes, as guidance's unconditional half does."""
    layer_dropout: Share = 0.0
    """The chance that each map layer but the drivable area is blank, as in datasets with partial maps."""
    own_timestep_share: Share = 0.0
    """The share of samples whose views each get their own timestep, and so learn to copy from a cleaner neighbour."""
    noise_emphasis: PositiveFloat = 1.0
    """1 draws timesteps evenly. More favours the noisy ones, at which only the prompt and the layout can help."""
    foreground_weight: NonNegativeFloat = 0.0
    """Extra loss on latent cells that a box covers."""


class HeadRecipe(Recipe):
    """Trains a head on datasets."""

    task: Literal["head"]
    head: str
    """A bundled head's name, or `module:Class`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Arguments of its class."""
    imagenet: bool = False
    """Start its backbone from ImageNet weights."""
    data: Annotated[
        list[str], BeforeValidator(lambda data: [data] if isinstance(data, str) else data), Field(min_length=1)
    ]
    """One dataroot, or several."""
    split: str | None = None


_RECIPES: dict[str, type[Recipe]] = {"autoencoder": AutoencoderRecipe, "generator": GeneratorRecipe, "head": HeadRecipe}


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, with overrides such as `steps=100` or `unet.layers_per_block=2`."""
    content = read_typed(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a recipe. It should hold keys such as task and steps.")
    for override in overrides:
        name, equals, text = override.partition("=")
        *parents, key = name.split(".")
        section = content
        try:
            for parent in parents:
                section = section.setdefault(parent, {})
            section[key] = yaml.safe_load(text)
        except (TypeError, AttributeError, yaml.YAMLError):
            equals = ""
        if not equals:
            raise InputError(f"Cannot apply the override {override!r}. Write key=value, or section.key=value.")
    if (task := str(content.get("task"))) not in _RECIPES:
        raise InputError(f"{path}: {unknown('task', task, _RECIPES)}")
    return validate(_RECIPES[task], content, path)
