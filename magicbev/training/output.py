"""All that a run's main process writes: figures, pictures and checkpoints."""

import copy
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from magicbev.cards import Provenance
from magicbev.storage import atomic
from magicbev.training.recipe import Recipe
from magicbev.training.run_folder import RunFolder
from magicbev.training.task import Task
from magicbev.training.trainer import learning_rate

_PICTURE_OPTIONS = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}
_RECENT = 100  # steps whose mean loss goes into the model card


class Output:
    """It exports from a plain copy of the task, whatever wraps or shards that."""

    def __init__(self, task: Task, recipe: Recipe, run: RunFolder, accelerator: Accelerator, step: int) -> None:
        frozen = {id(each): nn.Parameter(each.data, False) for each in task.parameters() if not each.requires_grad}
        self._copy = copy.deepcopy(task, {id(task.samples): task.samples, **frozen}).eval()  # these share their memory
        self._recipe, self._run, self._accelerator = recipe, run, accelerator
        self._losses: deque[float] = deque(maxlen=_RECENT)
        run.begin(step)
        accelerator.init_trackers("magicbev", {key: str(value) for key, value in recipe})
        self._time = time.monotonic()

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Record one step."""
        before, self._time = self._time, time.monotonic()
        figures = figures | {"learning_rate": learning_rate(self._recipe, step - 1)}
        figures["seconds"] = round(self._time - before, 4)
        self._losses.append(figures["loss"])
        self._run.log({"step": step, **figures})
        self._accelerator.log(figures, step)

    def write(self, state: dict[str, Any], checkpoint: bool, picture: bool) -> None:
        """Write a checkpoint, a picture or both, of the trainer's `state`."""
        step, recipe = state["step"], self._recipe
        self._copy.load_state_dict(state["weights"] | state["averages"])
        if checkpoint:
            losses = np.array(self._losses)[np.isfinite(self._losses)]
            provenance = Provenance(
                recipe=recipe.model_dump(mode="json", exclude_defaults=True),
                step=step,
                base=recipe.start_from or getattr(recipe, "base", None),
                data_licence=recipe.data_licence or self._copy.samples.licence,
                base_licence=recipe.base_licence,  # type: ignore[arg-type]
                figures={f"Training loss, over the last {len(losses)} steps": losses.mean()} if len(losses) else {},
            )
            self._run.save(state, lambda folder: self._copy.export(folder, provenance), recipe.keep)
        if picture:
            with torch.no_grad():
                image = self._copy.to(self._accelerator.device).picture()
            self._copy.cpu()
            with atomic(self._run.path / "pictures" / f"{step:06}.jpg") as aside:
                image.save(aside, quality=92)
            for tracker in self._accelerator.trackers:
                if tracker.name in _PICTURE_OPTIONS:
                    tracker.log_images({"picture": np.array(image)[None]}, step, **_PICTURE_OPTIONS[tracker.name])

    def close(self) -> None:
        """Finish the trackers, and give the folder up."""
        for tracker in self._accelerator.trackers:
            tracker.finish()
        self._run.end()
