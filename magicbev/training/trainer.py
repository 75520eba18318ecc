"""One optimiser step, and the state that it changes, on any number of processes and whether sharded or not."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from magicbev.errors import InputError
from magicbev.training.muon import Muon
from magicbev.training.recipe import Recipe
from magicbev.training.task import Task

_TABLES = ("token_embedding", "position_embedding", "query_embedding", "class_tokens", "null_")


class Trainer:
    """Trains `task`, from what `state_dict` gave if there is a `state`."""

    def __init__(self, task: Task, recipe: Recipe, accelerator: Accelerator, state: dict[str, Any] | None) -> None:
        self._task, self._recipe, self._accelerator = task, recipe, accelerator
        if state:
            task.load_state_dict(state["weights"])
        if accelerator.distributed_type == DistributedType.FSDP:
            _suit_sharding(task, recipe, accelerator)
        self._optimizers = _optimizers(task, recipe)
        self._model = accelerator.prepare(task, *self._optimizers)[0]
        self._trained = {name: weight for name, weight in task.named_parameters() if weight.requires_grad}
        self._averages = {name: weight.detach().clone() for name, weight in self._trained.items() if recipe.ema}
        self._buffers = list(task.buffers())
        self._sound_buffers = [buffer.clone() for buffer in self._buffers]
        if state:
            self._restore(state)

    def step(self, step: int, batches: Iterator[Any]) -> tuple[dict[str, float], bool]:
        """Take a step. Returns its figures over all processes, and whether it was skipped for not being finite."""
        recipe, accelerator, passes = self._recipe, self._accelerator, []
        for turn in range(recipe.accumulation):
            batch = next(batches)
            torch.manual_seed(
                np.random.SeedSequence([recipe.seed, step, turn, accelerator.process_index]).generate_state(1)[0]
            )
            with accelerator.no_sync(self._model) if turn < recipe.accumulation - 1 else nullcontext():
                with accelerator.autocast():
                    figures = self._model(batch)
                accelerator.backward(figures["loss"] / recipe.accumulation)
            passes.append(torch.stack([figure.detach().float() for figure in figures.values()]))
        norm = _whole(accelerator.clip_grad_norm_(self._model.parameters(), recipe.max_gradient_norm))
        # Averaged over the processes, so that all reach the same verdict.
        values = accelerator.reduce(torch.cat([torch.stack(passes).mean(dim=0), norm[None]]), "mean").tolist()
        result = dict(zip([*figures, "gradient_norm"], values, strict=True))
        skipped = not np.isfinite(result["loss"] + result["gradient_norm"])

        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
            if not skipped:
                optimizer.step()
            optimizer.zero_grad()
        if accelerator.scaler:
            accelerator.scaler.update()
        if self._buffers:  # running statistics change on the way forward, and must not keep a NaN
            target, source = (self._buffers, self._sound_buffers)[:: 1 if skipped else -1]
            torch._foreach_copy_(target, source)
        if recipe.ema and not skipped:
            with torch.no_grad():
                pull = 1 - min(recipe.ema, (1 + step) / (10 + step))
                torch._foreach_lerp_(list(self._averages.values()), list(self._trained.values()), pull)
        return result, skipped

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors by weight name, so that any launch can resume any other. Only the main process gets them."""
        scaler = self._accelerator.scaler
        moments = {
            name: self._gathered(optimizer.state[weight])
            for optimizer in self._optimizers
            for name, weight in self._trained.items()
            if weight in optimizer.state
        }
        tensors = {"weights": self._gathered(self._task.state_dict()), "averages": self._gathered(self._averages)}
        return tensors | {"moments": moments, "scaler": scaler.state_dict() if scaler else None}

    def _gathered(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        whole = ((name, _whole(tensor)) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in whole if self._accelerator.is_main_process}

    def _restore(self, state: dict[str, Any]) -> None:
        owners = {weight: each for each in self._optimizers for weight in each.param_groups[0]["params"]}
        for name, moments in state["moments"].items():
            weight = self._trained[name]
            owners[weight].state[weight] = {key: _like(weight, tensor) for key, tensor in moments.items()}
        self._averages = {name: _like(self._trained[name], tensor) for name, tensor in state["averages"].items()}
        if self._accelerator.scaler and state["scaler"]:
            self._accelerator.scaler.load_state_dict(state["scaler"])


def learning_rate(recipe: Recipe, step: int) -> float:
    """A linear warm-up, a plateau, and a linear fall to zero."""
    decay = (recipe.steps - step) / max(recipe.steps * recipe.decay_share, 1)
    return recipe.learning_rate * min(1, (step + 1) / (recipe.warmup_steps + 1), decay)


def _optimizers(task: Task, recipe: Recipe) -> list[torch.optim.Optimizer]:
    rest = {name: weight for name, weight in task.named_parameters() if weight.requires_grad}
    settings: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "adamw":
        return [torch.optim.AdamW(rest.values(), fused=True, **settings)]
    names = [name for name, weight in rest.items() if weight.ndim > 1 and not any(table in name for table in _TABLES)]
    muon = Muon([{"params": [rest.pop(name) for name in names]}], **settings)
    return [muon, torch.optim.AdamW([{"params": rest.values()}], betas=(0.9, 0.99), fused=True, **settings)]


def _suit_sharding(task: Task, recipe: Recipe, accelerator: Accelerator) -> None:
    if recipe.optimizer == "muon" or not accelerator.is_fsdp2:
        raise InputError("Sharding needs optimizer: adamw, and fsdp_version: 2 as in train/launchers/fsdp.yaml.")
    for weight in task.parameters():
        weight.data = weight.data.contiguous()
    # FSDP's own mixed precision would round cameras and box corners too. Autocast leaves them alone.
    accelerator.state.fsdp_plugin.mixed_precision_policy = None
    accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = False  # every process has built the whole model


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _like(weight: Tensor, tensor: Tensor) -> Tensor:
    """A saved tensor on the weight's device, and laid out or sharded as the weight is if it has the same shape."""
    if tensor.shape != weight.shape:
        return tensor.to(weight.device, copy=True)
    if isinstance(weight, DTensor):
        return distribute_tensor(tensor.contiguous(), weight.device_mesh, weight.placements)
    return torch.empty_like(weight).copy_(tensor)
