"""Train a model from a recipe."""

from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator

from magicbev.training.autoencoder import AutoencoderTask
from magicbev.training.generator import GeneratorTask
from magicbev.training.head import HeadTask
from magicbev.training.loop import fit
from magicbev.training.recipe import AutoencoderRecipe, GeneratorRecipe, HeadRecipe, load_recipe
from magicbev.training.task import Task


def train(recipe_file: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> None:
    """Run a recipe, or go on with the run in `out`. Under `accelerate launch` every process calls this."""
    recipe = load_recipe(Path(recipe_file), overrides)
    accelerator = Accelerator()
    torch.manual_seed(recipe.seed)
    task: Task
    match recipe:
        case AutoencoderRecipe():
            task = AutoencoderTask(recipe)
        case GeneratorRecipe():
            task = GeneratorTask(recipe, accelerator.device)
        case HeadRecipe():
            task = HeadTask(recipe)
    fit(task, recipe, Path(out), accelerator)
