"""Does generated data help? The same head, steps and seeds on four mixes of data, against held-out real data."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from magicbev.cards import is_lower_better
from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError, require_extra
from magicbev.heads.registry import head_class
from magicbev.journal import UNFINISHED, Journal
from magicbev.metrics.comparison import compared
from magicbev.training.recipe import HeadRecipe, Study, load_recipe
from magicbev.viz import pages
from magicbev.workflows.generate import generate
from magicbev.workflows.judging import Judge
from magicbev.workflows.processes import team
from magicbev.workflows.results import conclude
from magicbev.workflows.verify import verify

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def study(recipe_file: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run a head's recipe that has a `study` section. Write `study.json` and `report.html`, and return the first.

    Run again, it resumes. Under `accelerate launch` each process trains and evaluates some of the runs.
    """
    require_extra("nuscenes", "A study")
    from magicbev.workflows import arms  # which imports the devkit

    recipe, out, processes = load_recipe(Path(recipe_file), overrides), Path(out), team()
    if not isinstance(recipe, HeadRecipe) or (plan := recipe.study) is None:
        raise InputError(
            f"{recipe_file} is no study. It needs task: head and a study section, as perception/study.yaml."
        )
    Journal.check(out)
    evaluation = open_source(plan.evaluation, plan.evaluation_split).thinned(plan.evaluation_every)
    _require_held_out(evaluation, recipe, plan)
    journal = Journal(out, recipe.model_dump(mode="json"), processes)
    with journal.open():
        extra = _extra_data(recipe, plan, out)
        runs = [(f"{arm}-{seed}", arm, seed) for seed, arm in product(range(plan.seeds), arms.ARMS)]
        own, judges = [run for run in journal.own(runs) if not journal.has(run[0])], []
        for name, arm, seed in own:
            logger.info("Training %s.", name)
            weights = arms.trained(arms.arm_recipe(recipe, plan, arm, seed, extra), out / "runs" / name, processes)
            judges.append(Judge.of(f"{recipe.head}={weights}", evaluation.imagery, processes.device))
            judges[-1].check(evaluation)
        for (name, *_), figures in zip(own, arms.measured(judges, evaluation, plan.rare) if own else (), strict=True):
            journal.write(name, figures)
        processes.wait_for_everyone()

        tables = {arm: [journal.read(f"{arm}-{seed}") for seed in range(plan.seeds)] for arm in arms.ARMS}
        result = {"format_version": FORMAT_VERSION, "figures": _figures(tables, arms.CONTROLS)}
        result["protocol"] = _protocol(recipe, plan, evaluation, extra)
        if processes.is_main_process:
            pages.write(out / "report.html", "study", **result)
            conclude(out / "study.json", result)
    return result


def _require_held_out(evaluation: Source, recipe: HeadRecipe, plan: Study) -> None:
    if evaluation.imagery is None or evaluation.drawn:
        raise InputError(f"A study is evaluated on true images, and {evaluation.name} has none.")
    origins = {clip.origin for clip in evaluation.clips}
    for name, split in [
        *((name, recipe.split) for name in recipe.data),
        *([(plan.generated, None)] * bool(plan.generated)),
    ]:
        if shared := origins & {clip.origin for clip in open_source(str(name), split).clips}:
            raise InputError(f"{name} has {len(shared)} of the evaluation's clips. A study needs held-out ones.")


def _extra_data(recipe: HeadRecipe, plan: Study, out: Path) -> dict[str, str]:
    """The generated and the verified dataroots, each made here unless an earlier run finished it."""
    generated, verified = Path(plan.generated or out / "generated"), out / "verified"
    if plan.generated is None and not _is_finished(generated):
        if len(recipe.data) > 1:
            raise InputError(
                "With several datasets, generate from them yourself, and name the result as study.generated."
            )
        options: dict[str, Any] = {"variants": 1, "video": bool(head_class(recipe.head).future), "seed": recipe.seed}
        options |= plan.generate.model_dump(exclude_none=True)
        generate(recipe.data[0], generated, split=recipe.split, **options)
    if not _is_finished(verified):
        verify(generated, verified, plan.judge)
    if not any(verified.glob("*/sample.json")):
        raise InputError(
            f"The judge accepted none of {generated}, so there is no verified arm. See {verified}/verify.json."
        )
    return {"generated": str(generated), "verified": str(verified)}


def _is_finished(folder: Path) -> bool:
    return folder.exists() and not (folder / UNFINISHED).exists()


def _figures(tables: dict[str, list[dict[str, Any]]], controls: tuple[str, ...]) -> dict[str, Any]:
    first = tables[controls[0]][0]
    return {
        figure: {
            part: compared(
                {arm: np.array([run[part][figure] for run in runs]) for arm, runs in tables.items()},
                controls,
                is_lower_better(figure),
            )
            for part in first
        }
        for figure in first["overall"]
    }


def _protocol(recipe: HeadRecipe, plan: Study, evaluation: Source, extra: dict[str, str]) -> dict[str, Any]:
    generated, verified = (open_source(extra[arm]) for arm in ("generated", "verified"))
    counts = {
        name: sum(map(len, each.clips))
        for name, each in {"evaluation": evaluation, "generated": generated, "verified": verified}.items()
    }
    protocol = {"head": recipe.head, "steps": recipe.steps, "batch_size": recipe.batch_size, "seeds": plan.seeds}
    protocol |= {"start_from": recipe.start_from, "real": ", ".join(recipe.data), "evaluation": evaluation.name}
    protocol |= {
        "imagery": evaluation.imagery,
        "rare": ", ".join(plan.rare),
        "samples": counts,
        "generated_share": plan.share,
    }
    protocol |= {key: generated.record.get(key) for key in ("model", "generator_trained_on")}
    note = (
        "A generator that has seen more data than the head passes some of that on. See what it was trained on, below."
    )
    return protocol | {"judge": verified.record["verified_by"], "warnings": [note]}
