"""A study's runs: their recipes, their training, and their figures on shared resamplings of the evaluation."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from magicbev import hub
from magicbev.cards import HEADLINES
from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.metrics import resampling
from magicbev.scene.captions import CONDITIONS
from magicbev.storage import write_json
from magicbev.training.recipe import HeadRecipe, Study
from magicbev.workflows.evidence import OWN, Examiner
from magicbev.workflows.figures import HeadFigures
from magicbev.workflows.judging import Judge
from magicbev.workflows.train import train

CONTROLS, ARMS = ("real", "resampled"), ("real", "resampled", "generated", "verified")
_OF_LAUNCHER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_.*|TORCHELASTIC_.*|ACCELERATE_(?!USE_CPU|MIXED).*"
)


def arm_recipe(recipe: HeadRecipe, study: Study, arm: str, seed: int, extra: dict[str, str]) -> dict[str, Any]:
    """The study's recipe with this arm's data. `extra` has the dataroots of the two arms that add some."""
    own = recipe.model_dump(mode="json", exclude={"study"}) | {"seed": recipe.seed + seed}
    if arm == "real":
        return own
    # The arms that add data resample too, so that they differ from that control in nothing else.
    own |= {"favoured": study.rare} if study.rare else {"class_balance": max(recipe.class_balance, 0.5)}
    if arm == "resampled":
        return own
    shares = recipe.weights or [1.0] * len(recipe.data)
    weights = [(1 - study.share) * each / sum(shares) for each in shares]
    return own | {"data": [*recipe.data, extra[arm]], "weights": [*weights, study.share]}


def trained(recipe: dict[str, Any], out: Path, processes: Any) -> Path:
    """A run's weights. Each is trained by one process alone, so that it is the same however many share the study."""
    if not (out / hub.FINAL).exists():
        write_json(path := out.with_suffix(".json"), recipe, indent=1)
        if processes.num_processes == 1:
            return train(path, out)
        environment = {name: value for name, value in os.environ.items() if not _OF_LAUNCHER.fullmatch(name)}
        environment["ACCELERATE_TORCH_DEVICE"] = str(processes.device)
        if subprocess.run([sys.executable, "-m", "magicbev", "train", path, "--out", out], env=environment).returncode:
            raise InputError(f"Training {out} failed, as it says above. The same command goes on from there.")
    return out / hub.FINAL


def measured(
    judges: Sequence[Judge], evaluation: Source, rare: Sequence[str]
) -> list[dict[str, dict[str, list[float]]]]:
    """For each judge, slice and headline figure: its value, and then its value on each resampling of the clips."""
    examiner, clips = Examiner(evaluation, None, judges, {}, lidar=False), range(len(evaluation.clips))
    frames = [each for clip in tqdm(clips, "Evaluating", unit="clip") for each in examiner.examine(clip)]
    return [_slices(HeadFigures.of(frames, index), set(rare)) for index in range(len(judges))]


def _slices(figures: HeadFigures, rare: set[str]) -> dict[str, dict[str, list[float]]]:
    frames, own = figures.frames, figures.of_set(OWN)
    in_conditions = np.array([bool(rare & set(frame.conditions)) for frame in frames])
    has_class = np.array([bool(rare & set(frame.labels.boxes.names)) for frame in frames])

    def of_rare(weights: np.ndarray) -> dict[str, float]:
        """A rare class's AP is over all frames, and any other's over those in rare conditions."""
        result = own(weights * (in_conditions if rare & set(CONDITIONS) else has_class))
        if matches := figures.detections.get(OWN):
            classes = matches.by_class(weights * in_conditions) | matches.by_class(weights, list(rare))
            result["mAP"] = float(np.mean([each["AP"] for each in classes.values()])) if classes else np.nan
        return result

    draws = [np.ones(len(frames), int), *resampling.draws(np.array([frame.clip for frame in frames]))]
    tables = {
        name: [each(weights) for weights in draws]
        for name, each in (("overall", own), ("rare", of_rare))[: 1 + bool(rare)]
    }
    return {name: {f: [row[f] for row in rows] for f in HEADLINES if f in rows[0]} for name, rows in tables.items()}
