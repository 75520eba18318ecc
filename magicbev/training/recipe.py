"""Recipes: everything about a training run, as typed YAML."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from magicbev.errors import InputError, unknown
from magicbev.generator.info import VideoInfo
from magicbev.scene.captions import CONDITIONS
from magicbev.scene.classes import CLASSES, class_id
from magicbev.storage import Spec, overlaid, read_typed, validate

Share = Annotated[float, Field(ge=0, le=1)]
_LISTED = BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
Names = Annotated[list[str], _LISTED]


def _case(name: str) -> str:
    if name.lower() in CONDITIONS:
        return name.lower()
    try:
        return CLASSES[class_id(name)]
    except InputError:
        raise unknown("class or condition", name, (*CLASSES, *CONDITIONS)) from None


Cases = Annotated[list[Annotated[str, AfterValidator(_case)]], _LISTED]
Size = tuple[PositiveInt, PositiveInt]

MAY_CHANGE = frozenset(
    {"steps", "decay_share", "batch_size", "accumulation", "precision", "workers", "gradient_checkpointing", "compile"}
    | {"save_every", "keep", "picture_every", "trackers", "data_licence", "base_licence", "kept_frames"}
)
"""The keys that may differ when a run is resumed."""


class Recipe(Spec):
    """What every task's recipe holds."""

    task: str
    start_from: str | None = None
    """Weights to go on from: `builtin`, a folder or a hub id."""
    steps: PositiveInt
    batch_size: PositiveInt = 1
    """On each process, in each pass."""
    accumulation: PositiveInt = 1
    """Passes whose gradients make one step."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """By default the launcher's."""
    workers: NonNegativeInt | None = None
    """Loader processes for each training process. By default 4 beside a GPU, and none on a CPU."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt = 0
    decay_share: Share = 0.0
    """The rate falls to zero over this last share of the steps."""
    max_gradient_norm: PositiveFloat = 1.0
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, such as 0.999. The average is then what is exported."""
    seed: NonNegativeInt = 0

    save_every: PositiveInt = 500
    keep: PositiveInt = 2
    """How many checkpoints."""
    picture_every: PositiveInt | None = None
    trackers: Names = Field(default_factory=list)
    """accelerate's, such as `tensorboard` or `wandb`."""
    data_licence: str | None = None
    base_licence: str | None = None
    """Both are for the model card."""


class DataRecipe(Recipe):
    """For tasks that train on datasets."""

    data: Names = Field(default_factory=list)
    """One dataroot, or several."""
    split: str | None = None
    weights: list[PositiveFloat] = Field(default_factory=list)
    """Each dataset's share of the samples. By default every frame is as likely as any other."""
    class_balance: Share = 0.0
    """The share of samples that are drawn by first picking a class, and then a frame that has it."""
    favoured: Cases = Field(default_factory=list)
    """Classes, and conditions such as `night`. Half of the samples are drawn by first picking one of these."""
    allow: Annotated[list[Literal["mixed_imagery", "held_out_scenes"]], _LISTED] = Field(default_factory=list)
    """What is otherwise refused: simulator-look images among real ones, and data generated from validation scenes."""

    @model_validator(mode="after")
    def _has_a_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.data):
            raise ValueError(f"weights needs a number for each of the {len(self.data)} datasets in data")
        return self


class SimulatorRecipe(Recipe):
    """For tasks that can make their own simulator scenes, with varied rigs."""

    scenes: PositiveInt = 1000
    """How many. Each is prepared once and kept in the user's cache folder."""


class AutoencoderRecipe(SimulatorRecipe):
    """Trains an `AutoencoderKL` on crops."""

    task: Literal["autoencoder"]
    image_size: Size = (224, 400)
    vae: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `AutoencoderKL`."""
    crop_size: Size = (64, 64)
    object_share: Share = 0.5
    """The share of crops that are placed over an object."""
    latent_noise: NonNegativeFloat = 0.1
    """Added to latents of unit variance, so that the decoder forgives the generator's small errors."""


class Lora(Spec):
    """Low-rank adapters on the UNet, through peft."""

    rank: PositiveInt = 16
    targets: Names = Field(default_factory=lambda: ["to_q", "to_k", "to_v", "to_out.0"])


class GeneratorRecipe(DataRecipe, SimulatorRecipe):
    """Trains an image or video generator over a frozen autoencoder, on `data` or else on the simulator."""

    task: Literal["generator"]

    # The model. Beside `start_from`, what is left out stays as it is there, and sections may add layers.
    base: str | None = None
    """Stable Diffusion 1.5's folder or hub id, whose UNet, autoencoder and text encoder a new model starts from."""
    vae: str | dict[str, Any] = "builtin"
    """For a model from scratch: `builtin`, a folder, a hub id, or arguments of an untrained `AutoencoderKL`."""
    text_encoder: dict[str, Any] = Field(default_factory=dict)
    """For a model from scratch: arguments of `CLIPTextConfig`."""
    unet: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `MultiViewUNet`."""
    controlnet: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `BevControlNet` beyond those it shares with the UNet."""
    scheduler: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `UniPCMultistepScheduler`, which set the noise schedule and the target too."""
    trained: Names = Field(default_factory=lambda: ["*"])
    """Patterns of the weights to train, such as `controlnet.*` or `unet.*.neighbour_*`."""
    frozen: Names = Field(default_factory=list)
    """Patterns of exceptions to those."""
    lora: Lora | None = None
    gradient_checkpointing: bool = False
    compile: bool = False
    """Compile the networks' blocks, which takes some minutes at the start."""

    # What the checkpoint records. See `ModelInfo`.
    image_size: Size | None = None
    keep_width: float | None = None
    prompt_template: str | None = None
    shared_noise: bool | None = None
    num_inference_steps: PositiveInt | None = None
    guidance_scale: NonNegativeFloat | None = None
    given_timestep: Annotated[int, Field(ge=1, le=300)] | None = None
    video: VideoInfo | None = None
    """Train on windows of consecutive frames."""

    # Samples.
    cache: bool = True
    """Keep each frame's latents and layout, and a frozen text encoder's embeddings, in the user's cache folder."""
    reduced_decoding: bool = False
    """Decode JPEGs at a half, a quarter or an eighth of their size. It is faster, and not the published resizing."""
    scenes_per_step: PositiveFloat | None = None
    """Bring in simulator scenes at this rate, so that a GPU need not wait for the first of them to be made."""
    views: PositiveInt | None = None
    """How many cameras in a row make one sample. By default all."""
    reword_captions: bool = False
    """Vary the simulator's captions as people would."""
    condition_dropout: Share = 0.1
    """The share of samples that lose their text and cameras, as guidance's unconditional half does."""
    drop_boxes: bool = True
    """Whether those lose their boxes too. MagicDrive's kept them."""
    layer_dropout: Share = 0.0
    """The chance that each map layer but the drivable area is blank, as in datasets with partial maps."""

    # The loss.
    own_timestep_share: Share = 0.0
    """The share of samples whose views each get their own timestep, and so learn to copy from a cleaner neighbour."""
    given_share: Share = 0.0
    """The share of samples in which some views, or a window's first frames, are given near `given_timestep`."""
    noise_emphasis: PositiveFloat = 1.0
    """1 draws timesteps evenly. More favours the noisy ones, at which only the prompt and the layout can help."""
    min_snr: PositiveFloat | None = None
    """The cap of min-SNR weighting, such as 5."""
    foreground_weight: NonNegativeFloat = 0.0
    """Extra loss on latent cells that a box covers."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if not self.data and (self.class_balance or self.favoured or self.split):
            raise ValueError("class_balance, favoured and split need data")
        if self.given_share and self.given_timestep is None:
            raise ValueError("given_share needs given_timestep")
        return self


class Generation(Spec):
    """Options of `generate`."""

    model: str | None = None
    variants: PositiveInt | None = None
    every: PositiveInt | None = None
    limit: PositiveInt | None = None
    steps: PositiveInt | None = None
    guidance: NonNegativeFloat | None = None
    fast: bool | None = None
    batch_size: PositiveInt | None = None
    video: bool | None = None


class Study(Spec):
    """What `magicbev study` adds to a head's recipe, whose `data` is the real data."""

    evaluation: str
    """Held-out data with true images: a dataroot, or `sim:N`."""
    evaluation_split: str | None = None
    evaluation_every: PositiveInt = 1
    rare: Cases = Field(default_factory=list)
    """The classes and conditions that the real data is short of."""
    seeds: Annotated[int, Field(ge=3, le=100)] = 3
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Of the samples that are generated, in the arms that have any."""
    generated: str | None = None
    """A dataroot. Without one, the study generates from the real data."""
    generate: Generation = Generation()
    judge: str = "bevdet"
    """For `verify`, as `NAME` or `NAME=WEIGHTS`."""


class HeadRecipe(DataRecipe):
    """Trains a head on datasets."""

    task: Literal["head"]
    data: Annotated[Names, Field(min_length=1)]
    head: str
    """A bundled head's name, or `module:Class`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Arguments of its class. Beside `start_from`, they replace those that the weights were saved with."""
    imagenet: bool = False
    """Start its backbone from ImageNet weights."""
    encoder_from: str | None = None
    """Start from the encoder of another head, or of a published BEVFormer."""
    kept_frames: NonNegativeInt = 0
    """How many frames each loader keeps. ThinkTwice then runs a frozen image encoder only once on each."""
    frozen: Names = Field(default_factory=list)
    """Patterns of weights to leave as they are, such as `encoder.backbone.*`."""
    study: Study | None = None

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.encoder_from and (self.start_from or self.imagenet):
            raise ValueError("encoder_from goes with neither start_from nor imagenet")
        return self


_RECIPES: dict[str, type[Recipe]] = {"autoencoder": AutoencoderRecipe, "generator": GeneratorRecipe, "head": HeadRecipe}


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, with overrides such as `steps=100` or `unet.layers_per_block=2`."""
    content = _read(path)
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
    if (task := str(content.get("task") or "")) not in _RECIPES:
        raise InputError(f"{path}: {unknown('task', task, _RECIPES)}")
    return validate(_RECIPES[task], content, path)


def matching(names: list[str], patterns: list[str]) -> set[str]:
    """The names of weights that a recipe's patterns pick."""
    matches = {pattern: {name for name in names if fnmatchcase(name, pattern)} for pattern in patterns}
    for pattern in (pattern for pattern, own in matches.items() if not own):
        raise InputError(f"No weight matches {pattern!r}. Their names are like {names[-1]}.")
    return set().union(*matches.values())


def _read(path: Path, heirs: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A recipe's keys, over those of the file that its `extends` names."""
    content = read_typed(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a recipe. It should hold keys such as task and steps.")
    if path.resolve() in heirs:
        raise InputError(f"{path} extends itself.")
    name = content.pop("extends", None)
    return overlaid(_read(path.parent / str(name), (*heirs, path.resolve())) if name else {}, content)
