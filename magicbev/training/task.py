"""What the loop needs to know of a model, and of its data."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from PIL import Image
from torch import Tensor, nn

from magicbev.cards import Provenance


class Samples(ABC):
    """Makes batches on the CPU, perhaps in a loader's worker."""

    licence = "Apache-2.0, as magicbev's simulator"

    @abstractmethod
    def batch(self, step: int, rngs: list[np.random.Generator]) -> Any:
        """One sample for each generator. All chance comes from them, so a run can resume at any step."""


class Task(nn.Module, ABC):
    """The trained modules and their loss."""

    samples: Samples

    def set_up(self, accelerator: Accelerator) -> None:
        """Do what comes once before the first step. Every process calls this."""
        self.to(accelerator.device)

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """The scalar `loss`, and other figures to log. The batch's tensors are on the device."""

    @abstractmethod
    def export(self, folder: Path, provenance: Provenance) -> None:
        """Save the model as users load it."""

    @abstractmethod
    def picture(self) -> Image.Image:
        """What the model makes of one fixed scene."""
