"""The one training loop, for every model."""

import copy
import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from tqdm import tqdm

from magicbev.cards import Provenance
from magicbev.errors import InputError
from magicbev.storage import atomic
from magicbev.training.loader import batches
from magicbev.training.recipe import Recipe
from magicbev.training.run_folder import RunFolder
from magicbev.training.task import Task
from magicbev.training.trainer import Trainer, learning_rate

logger = logging.getLogger(__name__)

_MAX_SKIPS = 20  # in a row
_PICTURE_OPTIONS = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}
_RECENT = 100  # steps whose mean loss goes into the model card


def fit(task: Task, recipe: Recipe, run: RunFolder, accelerator: Accelerator) -> None:
    """Train `task`, going on from the run's newest checkpoint if there is one. Every process calls this."""
    state, is_main = run.latest_state(), accelerator.is_main_process
    first, skips = (state["step"], state["skipped"]) if state else (0, 0)
    batch = recipe.batch_size * recipe.accumulation * accelerator.num_processes
    if not any(weight.requires_grad for weight in task.parameters()):
        raise InputError("This recipe leaves no weights to train.")
    if first > recipe.steps:
        raise InputError(f"{run.path} is already at step {first}, past steps={recipe.steps}.")
    if state and is_main:
        logger.info("Going on from step %d.", first)
        if state["batch"] != batch:
            logger.warning(
                "A step had %d samples and now has %d. The learning rate is unchanged.", state["batch"], batch
            )

    accelerator.wait_for_everyone()  # so that all have read the folder before it changes
    with closing(_Output(task, recipe, run, accelerator, first)) if is_main else nullcontext() as output:
        task.set_up(accelerator)
        trainer, in_a_row = Trainer(task, recipe, accelerator, state), 0
        del state
        bar = tqdm(range(first + 1, recipe.steps + 1), recipe.task, recipe.steps, initial=first, disable=not is_main)
        with _catching_sigterm() as caught, closing(batches(task.samples, recipe, first, accelerator)) as data, bar:
            for step in bar:
                figures, skipped = trainer.step(step - 1, data)
                skips, in_a_row = skips + skipped, in_a_row + 1 if skipped else 0
                bar.set_postfix(loss=figures["loss"], refresh=False)
                if output:
                    output.log(step, figures | {"skipped": skips})
                if in_a_row == _MAX_SKIPS:
                    raise InputError(f"Nothing was finite for {in_a_row} steps up to step {step}. Lower learning_rate.")

                stop = bool(accelerator.reduce(torch.tensor(float(caught.is_set()), device=accelerator.device)))
                saves = stop or step % recipe.save_every == 0 or step == recipe.steps
                draws = recipe.picture_every is not None and step % recipe.picture_every == 0
                if saves or draws:
                    progress = {"step": step, "batch": batch, "skipped": skips}
                    snapshot = trainer.state_dict() | progress
                    if output:
                        output.write(snapshot, saves, draws and not stop)
                    accelerator.wait_for_everyone()
                if stop:
                    logger.warning("Stopped and saved at step %d. The same command goes on from there.", step)
                    raise SystemExit(128 + signal.SIGTERM)
        if output:
            run.finish()
    accelerator.wait_for_everyone()


class _Output:
    """All that the main process writes. It exports from a plain copy of the task, whatever wraps or shards that."""

    def __init__(self, task: Task, recipe: Recipe, run: RunFolder, accelerator: Accelerator, step: int) -> None:
        frozen = {id(each): nn.Parameter(each.data, False) for each in task.parameters() if not each.requires_grad}
        self._copy = copy.deepcopy(task, {id(task.samples): task.samples, **frozen}).eval()  # these share their memory
        self._recipe, self._run, self._accelerator = recipe, run, accelerator
        self._losses: deque[float] = deque(maxlen=_RECENT)
        run.begin(step)
        accelerator.init_trackers("magicbev", {key: str(value) for key, value in recipe})
        self._time = time.monotonic()

    def log(self, step: int, figures: dict[str, float]) -> None:
        before, self._time = self._time, time.monotonic()
        figures = figures | {"learning_rate": learning_rate(self._recipe, step - 1)}
        figures["seconds"] = round(self._time - before, 4)
        self._losses.append(figures["loss"])
        self._run.log({"step": step, **figures})
        self._accelerator.log(figures, step)

    def write(self, state: dict[str, Any], checkpoint: bool, picture: bool) -> None:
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
        for tracker in self._accelerator.trackers:
            tracker.finish()
        self._run.end()


@contextmanager
def _catching_sigterm() -> Iterator[threading.Event]:
    """An event that SIGTERM sets, in place of ending the process. Only the main thread can catch signals."""
    caught = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    before = signal.signal(signal.SIGTERM, lambda *_: caught.set())
    try:
        yield caught
    finally:
        signal.signal(signal.SIGTERM, before)
