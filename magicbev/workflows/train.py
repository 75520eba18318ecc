"""Train a model from a recipe."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers

from magicbev import hub
from magicbev.errors import InputError, unknown
from magicbev.heads.registry import BUNDLED
from magicbev.training.autoencoder import AutoencoderTask
from magicbev.training.generator.task import GeneratorTask
from magicbev.training.head import HeadTask
from magicbev.training.loop import fit
from magicbev.training.recipe import HeadRecipe, Recipe, load_recipe
from magicbev.training.run_folder import RunFolder

_TASKS = {"autoencoder": AutoencoderTask, "generator": GeneratorTask, "head": HeadTask}
_PATIENCE = timedelta(hours=2)  # processes wait for each other while one builds an index or finishes the cache


def train(recipe_file: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Run a recipe, or go on with the run in `out`, and return the model's folder. Every process calls this."""
    recipe, out = load_recipe(Path(recipe_file), overrides), Path(out)
    if isinstance(recipe, HeadRecipe) and recipe.study:
        raise InputError(f"{recipe_file} is a study. Run it with magicbev study, or add study=null to train it once.")
    run, accelerator = RunFolder(out, recipe), _accelerator(recipe, out)
    torch.manual_seed(recipe.seed)
    fit(_TASKS[recipe.task](recipe), recipe, run, accelerator)
    return out / hub.FINAL


def _accelerator(recipe: Recipe, out: Path) -> Accelerator:
    installed = list(map(str, get_available_trackers())) if recipe.trackers else []
    for tracker in set(recipe.trackers).difference(installed):  # accelerate would drop it without a word
        raise InputError(f"{unknown('tracker', tracker, installed or ['none'])} Others have to be installed first.")
    # Our models use every weight in every step. A user's may not.
    is_users = isinstance(recipe, HeadRecipe) and recipe.head not in BUNDLED
    accelerator = Accelerator(
        mixed_precision="no" if recipe.precision == "fp32" else recipe.precision,
        log_with=recipe.trackers or None,
        project_dir=out / "trackers",
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=is_users),
            InitProcessGroupKwargs(timeout=_PATIENCE),
        ],
    )
    if accelerator.gradient_accumulation_steps != 1:
        raise InputError("Set accumulation in the recipe, not gradient_accumulation_steps in the launcher.")
    return accelerator
