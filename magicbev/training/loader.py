"""Work done ahead in worker processes, and handed over in order."""

import signal
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from magicbev.errors import InputError
from magicbev.scene.scene import Lazy
from magicbev.training.recipe import Recipe
from magicbev.training.task import Samples

_GPU_WORKERS = 4


def ahead(
    make: Callable[[int], Any], indices: Sequence[int], workers: int | None, device: torch.device
) -> Generator[Any, None, None]:
    """What `make` gives for each index, with its tensors on `device`."""
    on_gpu = device.type == "cuda"
    loader: Any = DataLoader(
        Lazy(partial(_caught, make), indices),  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=_GPU_WORKERS * on_gpu if workers is None else workers,
        pin_memory=on_gpu,
        worker_init_fn=_start_worker,
    )
    for item in loader:
        if isinstance(item, InputError):
            raise item
        yield send_to_device(item, device, non_blocking=on_gpu)


def batches(samples: Samples, recipe: Recipe, first: int, accelerator: Accelerator) -> Generator[Any, None, None]:
    """This process's batches, from step `first` on."""
    passes = range(first * recipe.accumulation, recipe.steps * recipe.accumulation)
    share = _Share(samples, recipe, accelerator.process_index, accelerator.num_processes)
    return ahead(share.batch, passes, recipe.workers, accelerator.device)


@dataclass(frozen=True)
class _Share:
    """A step's samples are numbered, so that they do not depend on how processes and passes divide them."""

    samples: Samples
    recipe: Recipe
    process: int
    processes: int

    def batch(self, number: int) -> Any:
        step, turn = divmod(number, self.recipe.accumulation)
        start = (turn * self.processes + self.process) * self.recipe.batch_size
        slots = range(start, start + self.recipe.batch_size)
        return self.samples.batch(step, [np.random.default_rng([self.recipe.seed, step, slot]) for slot in slots])


def _caught(make: Callable[[int], Any], index: int) -> Any:
    try:
        return make(index)
    except InputError as error:  # torch would bury its message in a worker's traceback
        return error


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # A scheduler signals every process of a job, and a worker's death would end the run before it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
