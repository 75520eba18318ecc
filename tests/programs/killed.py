"""The smoke recipe, killed halfway through writing the checkpoint of step 4, or in step 6."""

import os
import signal
import sys
from pathlib import Path

import torch

from magicbev.training.trainer import Trainer
from magicbev.workflows.train import train

when, out, *overrides = sys.argv[1:]
save, take_step = torch.save, Trainer.step


def half_save(state, path):
    save(state, path)
    if when == "save" and state["step"] == 4:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


def fatal_step(self, step, batches):
    if when == "step" and step == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return take_step(self, step, batches)


torch.save, Trainer.step = half_save, fatal_step
train(Path(__file__).parents[2] / "train/recipes/smoke.yaml", out, overrides)
