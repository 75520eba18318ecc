"""The arithmetic of the published 224x400 recipe, by torch's FLOP counter: python benchmarks/training_cost.py"""

from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from magicbev.data import simulator
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.conventions import LayoutFormat
from magicbev.generator.unet import MultiViewUNet
from magicbev.training.recipe import load_recipe

GPUS = 8
recipe = load_recipe(Path(__file__).parent.parent / "train/recipes/magicdrive-224x400.yaml")
layout = LayoutFormat("magicdrive", 200, (224, 400), 1.0, (28, 50)).layout(simulator.Drive(3).scene(0))
with torch.device("meta"):
    models = torch.nn.ModuleDict({"unet": MultiViewUNet(), "controlnet": BevControlNet(convention="magicdrive")})
    sample, timestep, text = torch.empty(6, 4, 28, 50), torch.empty(1), torch.empty(1, 77, 768)
for name, weight in models.named_parameters():
    weight.requires_grad_(any(fnmatchcase(name, pattern) for pattern in recipe.trained))

with FlopCounterMode(display=False) as counter:
    conditioning = models.controlnet.encode(layout, text)
    residuals = models.controlnet(sample, timestep, conditioning)
    models.unet(sample, timestep, conditioning.context, residuals).sum().backward()
scene, scenes = counter.get_total_flops(), recipe.steps * recipe.batch_size * GPUS
print(f"{scene / 1e12:.2f} TFLOP a scene, forward and backward, and {scene * scenes / 1e18:.1f} EFLOP in all")
