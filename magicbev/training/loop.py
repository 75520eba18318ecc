"""The training loop. A run's folder holds `log.jsonl`, `state.pt` to resume from, and the model as users load it."""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from tqdm import tqdm

from magicbev.errors import InputError
from magicbev.storage import atomic, require_empty
from magicbev.training.muon import Muon
from magicbev.training.recipe import Recipe
from magicbev.training.task import Task

STATE_VERSION = 1
_MAY_CHANGE = {"steps", "decay_share", "save_every", "log_every"}
_MAX_SKIPS = 20  # in a row


def fit(task: Task, recipe: Recipe, out: Path, accelerator: Accelerator) -> None:
    """Train `task`, going on from the state in `out` if there is one."""
    state = _saved_state(out, recipe)
    optimizers = _optimizers(task.to(accelerator.device), recipe)
    if state:
        task.load_state_dict(state["task"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
    model, *optimizers = accelerator.prepare(task, *optimizers)

    def save(step: int) -> None:
        if accelerator.is_main_process:
            progress = {"version": STATE_VERSION, "step": step, "recipe": recipe.model_dump(mode="json")}
            with atomic(out / "state.pt") as aside:
                weights = {"task": task.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}
                torch.save(progress | weights, aside)
            task.export(out)

    first = state["step"] if state else 0
    accelerator.wait_for_everyone()
    save(first)
    log, skips = _Log(out / "log.jsonl", accelerator), 0
    quiet = not accelerator.is_main_process
    bar = tqdm(range(first, recipe.steps), recipe.task, recipe.steps, initial=first, disable=quiet)
    for step in bar:
        slots = range(
            accelerator.process_index * recipe.batch_size, (accelerator.process_index + 1) * recipe.batch_size
        )
        figures = model(task.batch([np.random.default_rng([recipe.seed, step, slot]) for slot in slots]))
        accelerator.backward(figures["loss"])
        # Gradients are already averaged, so every process reaches the same verdict.
        finite = accelerator.clip_grad_norm_(model.parameters(), recipe.max_gradient_norm).isfinite()
        skips = 0 if finite else skips + 1
        if skips >= _MAX_SKIPS:
            raise InputError(f"Gradients were not finite for {skips} steps up to step {step}. Lower learning_rate.")
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
            if finite or accelerator.scaler:  # the float16 scaler skips by itself, and has to see the overflow
                optimizer.step()
            optimizer.zero_grad()
        log.add(figures)
        if (step + 1) % recipe.log_every == 0 or step + 1 == recipe.steps:
            bar.set_postfix(log.write(step + 1))
        if (step + 1) % recipe.save_every == 0 or step + 1 == recipe.steps:
            save(step + 1)
    accelerator.end_training()


def learning_rate(recipe: Recipe, step: int) -> float:
    """A linear warm-up, a plateau, and a linear fall to zero."""
    decay = (recipe.steps - step) / max(recipe.steps * recipe.decay_share, 1)
    return recipe.learning_rate * min(1, (step + 1) / (recipe.warmup_steps + 1), decay)


def _optimizers(task: Task, recipe: Recipe) -> list[torch.optim.Optimizer]:
    trained = {name: weight for name, weight in task.named_parameters() if weight.requires_grad}
    settings: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "adamw":
        return [torch.optim.AdamW(trained.values(), fused=True, **settings)]
    tables = ("token_embedding", "position_embedding", "class_tokens", "null_")
    matrices = [name for name, weight in trained.items() if weight.ndim > 1 and not any(t in name for t in tables)]
    muon = Muon([trained.pop(name) for name in matrices], **settings)
    return [muon, torch.optim.AdamW(trained.values(), betas=(0.9, 0.99), fused=True, **settings)]


def _saved_state(out: Path, recipe: Recipe) -> dict[str, Any] | None:
    if not (out / "state.pt").exists():
        require_empty(out)
        return None
    state = torch.load(out / "state.pt", map_location="cpu", weights_only=True)
    if state["version"] > STATE_VERSION:
        raise InputError(f"{out} was written by a newer magicbev. Upgrade to resume it.")
    now = recipe.model_dump(mode="json", exclude=_MAY_CHANGE)
    if changed := [key for key, value in now.items() if state["recipe"].get(key, value) != value]:
        raise InputError(f"{out} holds a run with another {', '.join(changed)}. Choose another --out.")
    return state


class _Log:
    """Means of the figures since the last line, over all processes."""

    def __init__(self, path: Path, accelerator: Accelerator) -> None:
        self._path, self._accelerator, self._start = path, accelerator, time.monotonic()
        self._values: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, figures: dict[str, torch.Tensor]) -> None:
        for name, value in figures.items():
            self._values[name].append(value.detach())

    def write(self, step: int) -> dict[str, float]:
        reduce = self._accelerator.reduce
        means = {name: reduce(torch.stack(values).nanmean(), "mean").item() for name, values in self._values.items()}
        self._values.clear()
        if self._accelerator.is_main_process:
            with self._path.open("a") as file:
                print(json.dumps({"step": step, "seconds": round(time.monotonic() - self._start), **means}), file=file)
        return means
