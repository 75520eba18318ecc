"""Runs for tests/test_training.py, under a launcher with two processes."""

import sys
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator, PartialState
from torch.distributed.fsdp import fully_shard

from magicbev import Boxes, Scene
from magicbev.generator.attention import ViewBlock
from magicbev.heads.bevdet import BEVDet
from magicbev.training import loop
from magicbev.workflows.simulate import simulate
from magicbev.workflows.train import train

ROOT, (home, *settings) = Path(__file__).parents[2], sys.argv[1:]
SMOKE, HEAD, home, state = (
    ROOT / "train/recipes/smoke.yaml",
    ROOT / "perception/bevdet/builtin.yaml",
    Path(home),
    PartialState(cpu=True),
)
(home / f"process-{state.process_index}").write_text(f"of {state.num_processes}")
for name in ("plain", "resumed"):
    train(SMOKE, home / name, settings)


def sharded_trainer(task, *arguments, trainer=loop.Trainer):
    """accelerate shards only on GPUs, so do here what it does there."""

    def prepare(self, model, optimizer):
        names = {weight: name for name, weight in model.named_parameters()}
        for weight in names:
            weight.data = weight.data.contiguous()
        for module in [*(each for each in model.modules() if isinstance(each, ViewBlock)), model]:
            fully_shard(module)
        group = optimizer.param_groups[0]
        group["params"] = [model.get_parameter(names[weight]) for weight in group["params"]]
        return model, optimizer

    with patch.object(Accelerator, "prepare", prepare):
        return trainer(task, *arguments)


adamw = [*settings, "optimizer=adamw", "learning_rate=1e-3"]
train(SMOKE, home / "whole", [*adamw, "steps=4"])
with patch.object(loop, "Trainer", sharded_trainer):
    for steps in (2, 4):
        train(SMOKE, home / "sharded", [*adamw, f"steps={steps}"])

if state.is_main_process:
    simulate(home / "data", clips=1, frames=2)
state.wait_for_everyone()
common = [f"data={home / 'data'}", "steps=3", "batch_size=1"]
head = [*common, "config.input_size=[32, 64]", "config.cell=6.4"]
check = Scene.__post_init__


def emptied(scene):
    check(scene)
    if state.process_index:
        object.__setattr__(scene, "boxes", Boxes())


with patch.object(Scene, "__post_init__", emptied):
    train(SMOKE, home / "generator-no-boxes", [*common, "cache=false"])
    train(HEAD, home / "head-no-boxes", head)

steps, loss = count(), BEVDet.loss


def poisoned(self, batch):
    if next(steps) == 1 and state.process_index == 0:
        batch = batch._replace(now=batch.now._replace(horizons=batch.now.horizons * torch.nan))
    return loss(self, batch)


with patch.object(BEVDet, "loss", poisoned):
    train(HEAD, home / "nan", head)
