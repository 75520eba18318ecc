"""The one training loop, for every model."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import torch
from accelerate import Accelerator
from tqdm import tqdm

from magicbev.errors import InputError
from magicbev.training.loader import batches
from magicbev.training.output import Output
from magicbev.training.recipe import Recipe
from magicbev.training.run_folder import RunFolder
from magicbev.training.task import Task
from magicbev.training.trainer import Trainer

logger = logging.getLogger(__name__)

_MAX_SKIPS = 20  # in a row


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
    with closing(Output(task, recipe, run, accelerator, first)) if is_main else nullcontext() as output:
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
