"""The contract that our heads and users' own models meet."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from magicbev import hub
from magicbev.cards import Trained
from magicbev.errors import InputError
from magicbev.scene import Observation, Prediction, Scene
from magicbev.storage import Spec, atomic, overlaid, validate, write_json

FORMAT_VERSION = 1
CROPPED = "bicubic resize to cover {}x{}, cut from the top, intrinsics to match"
"""`describe_input` of a head that resizes by `Rig.crops`."""
_WEIGHTS = "model.safetensors"


class HeadInfo(Trained):
    """What a head's weights were trained on. Commands check it before they trust the head."""

    imagery: Literal["simulator", "real"] | None = None
    frame_interval: PositiveFloat | None = None
    """Seconds between the frames of a temporal head; None for one that sees single frames."""
    fields_of_view: tuple[float, float] | None = None
    """The narrowest and widest camera, in degrees."""


@dataclass(frozen=True, eq=False)
class Example:
    """One labelled scene to learn from."""

    scene: Scene
    history: Sequence[Scene] = ()
    """Earlier frames of its clip, the latest first. Near a clip's start there are fewer than the head asks for."""
    rng: np.random.Generator | None = None
    """The source of augmentation, or None for none."""
    future: Sequence[Scene] = ()
    """Later frames, the next first."""


class Head(nn.Module, ABC):
    """A model that looks at sensor data and says what is there. Only `predict` is required for scoring.

    To save and load, keep the constructor's keyword arguments in `config`.
    """

    needs_lidar = False
    takes_lidar = False
    """It can do without, and is not given any beside generated images, for which the LiDAR would answer."""
    history = 0
    """How many earlier frames `loss` wants."""
    future = 0
    """And how many later ones. Above 0, the head follows and forecasts, so it takes video in steps of half a second."""
    needs_beams = False
    needs_route = False
    """In a score, where the route gives away some of the future, only such a head is told it."""
    optional: tuple[str, ...] = ()
    """How the names of the weights begin that a later stage of training may add."""

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config: Any = config
        self.info = HeadInfo()

    @abstractmethod
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        """A prediction and a new state for each observation, none of which depends on the others.

        A state is what this method returned for the frame before, or None at the start of a clip.
        """

    def survey(self, examples: Iterable[Example]) -> None:
        """Called before training with some of its examples, for settings that come from the data."""

    def continued(self, source: object, **config: Any) -> Self:
        """A head with these weights and some of its settings changed. Parts that are `optional` may be added."""
        head = type(self)(**overlaid(self.saved_config, config))
        head.info = self.info
        added = {key: each for key, each in head.state_dict().items() if key.startswith(self.optional)}
        return head.filled(added | self.state_dict(), source)

    def collate(self, examples: Sequence[Example]) -> Any:
        """What training hands to `loss`. This runs in the loader's workers, so it is the place to read images."""
        return examples

    def loss(self, examples: Any) -> dict[str, Tensor]:
        """Named scalar losses, whose sum is minimised, of `Example`s or of what `collate` made of them."""
        raise InputError(f"{type(self).__name__} has no loss method, so it cannot be trained.")

    @staticmethod
    def idle(*parts: nn.Module | None) -> Tensor | float:
        """Zero. Added to a loss, it gives parts that some samples skip a gradient, for which other processes wait."""
        return 0 * sum(each.flatten()[0] for part in parts if part for each in part.parameters() if each.requires_grad)

    def describe_input(self) -> str:
        """How images are resized for it, for a report's protocol."""
        return "as the head does"

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next((weight.device for weight in self.parameters()), torch.device("cpu"))

    @property
    def saved_config(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as plain values."""
        return self.config.model_dump(mode="json") if isinstance(self.config, Spec) else self.config

    def save_pretrained(self, folder: str | Path, half: bool = False) -> None:
        """Write `config.json`, safetensors and, unless there is one, a model card."""
        folder, name = Path(folder), type(self).__name__
        header = {"format_version": FORMAT_VERSION, "head": name, "info": self.info.model_dump(mode="json")}
        weights = {k: t.half() if half and t.is_floating_point() else t for k, t in self.state_dict().items()}
        with atomic(folder / _WEIGHTS) as aside:
            aside.write_bytes(save({key: tensor.contiguous() for key, tensor in weights.items()}))
        write_json(folder / "config.json", header | {"config": self.saved_config}, indent=2)
        if not (card := folder / "README.md").exists():
            summary = f"A {name} head for magicbev, which judges {self.info.imagery or 'unrecorded'} imagery."
            card.write_text(self.info.card(summary), encoding="utf-8")

    @classmethod
    def from_pretrained(cls, name: str | Path, **hub_options: Any) -> Self:
        """Load a folder or a hub id, strictly, in float32 and ready to predict."""
        folder = hub.locate(name, ["config.json", _WEIGHTS], **hub_options)
        saved = hub.read_json(folder / "config.json")
        if saved.get("head") != cls.__name__:
            raise InputError(f"{name} holds {saved.get('head', 'no head of magicbev')}, not a {cls.__name__}.")
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{name} was saved by a newer magicbev. Upgrade to open it.")
        head = cls(**saved["config"])
        head.info = validate(HeadInfo, saved["info"], folder / "config.json")
        try:
            return head.filled(load_file(folder / _WEIGHTS), folder)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {folder / _WEIGHTS}. Download or copy it again. ({error})") from None

    def filled(self, weights: dict[str, Tensor], source: object) -> Self:
        """This head with exactly these weights, ready to predict."""
        own = self.state_dict()
        hub.require_match(source, own.keys() - weights.keys(), weights.keys() - own.keys())
        for key, tensor in weights.items():
            if tensor.shape != own[key].shape:
                raise InputError(f"{key} in {source} has shape {tuple(tensor.shape)}, not {tuple(own[key].shape)}.")
        self.load_state_dict(weights)
        return self.eval()

    def push_to_hub(self, repo_id: str, *, score: str | Path | None = None, **options: Any) -> None:
        """Upload what `save_pretrained` writes. The figures of a `score` folder go into the model card."""
        self.info = self.info.scored(score)
        hub.upload(self.save_pretrained, repo_id, **options)
