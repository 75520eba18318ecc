"""Which datasets may be trained on together, and how often each of their frames is drawn."""

from pathlib import Path

import numpy as np

from magicbev.data.nuscenes.reader import read_record
from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError
from magicbev.scene import CLASSES
from magicbev.scene.captions import conditions
from magicbev.training.recipe import DataRecipe


def open_mix(recipe: DataRecipe) -> list[Source]:
    """The recipe's datasets, if their records allow them. Its split does not apply to what has no official one."""
    if any(name.startswith("sim:") for name in recipe.data):
        raise InputError("sim:N is the held-out set. Train on the output of `magicbev simulate`.")
    is_ours = [bool(record and not record.get("split")) for record in (read_record(Path(name)) for name in recipe.data)]
    sources = [
        open_source(name, None if own and not all(is_ours) else recipe.split)
        for name, own in zip(recipe.data, is_ours, strict=True)
    ]
    for source in sources:
        if source.dataset is None:
            raise InputError(f"{source.name} is not a dataset. Train on what `magicbev generate` draws of it.")
        if source.record and source.is_held_out and "held_out_scenes" not in recipe.allow:
            raise InputError(
                f"{source.name} was made from validation scenes, so training on it would spoil every score on them. "
                "Generate from a training split, or add `allow: held_out_scenes` to the recipe."
            )
    if len({source.imagery for source in sources}) > 1 and "mixed_imagery" not in recipe.allow:
        odd = next(source.name for source in sources if source.imagery == "simulator")
        raise InputError(
            f"{odd} has the simulator's look, and the rest is real: a mix needs one kind of imagery. Generate it with "
            "a photoreal model, or add `allow: mixed_imagery` to the recipe."
        )
    return sources


def chances(recipe: DataRecipe, sources: list[Source], length: int) -> np.ndarray:
    """For each frame of each clip, the chance that a window of `length` frames ends there."""
    ends = [np.concatenate([np.arange(len(clip)) >= length - 1 for clip in source.clips]) for source in sources]
    for source, own in zip(sources, ends, strict=True):
        if not own.any() and (recipe.weights or not np.concatenate(ends).any()):
            raise InputError(f"No clip of {source.name} has the {length} frames of a window.")
    if not recipe.weights:
        return _balanced(recipe, sources, np.concatenate(ends))
    return np.concatenate(
        [w * _balanced(recipe, [s], own) for w, s, own in zip(recipe.weights, sources, ends, strict=True)]
    )


def _balanced(recipe: DataRecipe, sources: list[Source], is_end: np.ndarray) -> np.ndarray:
    result = is_end / is_end.sum()
    for cases, share in ((CLASSES, recipe.class_balance), (recipe.favoured, 0.5)):
        if cases and share:
            present = np.concatenate([_present(source, list(cases)) for source in sources]) & is_end[:, None]
            picked = (present / present.sum(axis=0).clip(min=1)).sum(axis=1)
            result = (1 - share) * result + share * picked / picked.sum() if picked.any() else result
    return result


def _present(source: Source, cases: list[str]) -> np.ndarray:
    """(frames, cases)."""
    columns = dict(zip(CLASSES, source.dataset.classes_present().T, strict=True)) if source.dataset else {}
    named = [conditions(clip[0].prompt) for clip in source.clips] if set(cases) - columns.keys() else []
    lengths = [len(clip) for clip in source.clips]
    return np.column_stack(
        [columns[case] if case in columns else np.repeat([case in own for own in named], lengths) for case in cases]
    )
