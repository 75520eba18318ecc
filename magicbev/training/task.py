"""What the loop needs to know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from magicbev.storage import atomic, cache_folder, digest


class Task(nn.Module, ABC):
    """The trained modules, with their data and their loss."""

    @abstractmethod
    def batch(self, rngs: list[np.random.Generator]) -> Any:
        """One sample for each generator. All chance comes from them, so a run can resume at any step."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """The scalar `loss`, and other figures to log."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Save the model as users load it."""


class Prepared:
    """Tensors that are costly to make: made once for each index, and kept on disk under everything they depend on."""

    def __init__(self, prepare: Callable[[int], dict[str, Tensor]], *depends_on: object) -> None:
        self._prepare, self._folder = prepare, cache_folder() / "samples" / digest(*depends_on)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        path = self._folder / f"{index}.safetensors"
        if not path.exists():
            with torch.no_grad(), atomic(path) as aside:
                save_file({name: tensor.contiguous() for name, tensor in self._prepare(index).items()}, aside)
        return load_file(path)


def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    """Gaussian noise from a sample's own generator."""
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
