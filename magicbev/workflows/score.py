"""Does this data show what its labels say? Figures with their intervals and controls, and a report."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from tqdm import tqdm

from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError, require_extra
from magicbev.heads import Head
from magicbev.metrics import frechet, temporal
from magicbev.metrics.consistency import consistency
from magicbev.metrics.submission import Submission, write_submission
from magicbev.storage import atomic, require_empty, write_json
from magicbev.viz import report
from magicbev.workflows.judging import Judge
from magicbev.workflows.processes import team
from magicbev.workflows.references import leaks, open_reference

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FEW_CLIPS, _FEW_FRAMES = 20, 100
_NEEDS = {  # of a forecasting head, by whether it casts rays
    True: ("LiDAR", "the car's true poses, and the directions of the true returns"),
    False: ("CAN bus", "a command derived from where the car really went"),
}


def score(
    data: str | Path | Source,
    out: str | Path,
    heads: Sequence[str | Head] = (),
    *,
    split: str | None = None,
    reference: str | Path | None = None,
    results: str | Path | None = None,
    fid: bool = False,
    dino: bool = False,
    lidar: bool | None = None,
) -> dict[str, Any]:
    """Score `data`, write `score.json`, `report.html` and each head's submission to `out`, and return the first.

    Under `accelerate launch` every process calls this, each takes some of the clips, and all return the same figures.

    Args:
        heads: `NAME`, `NAME=WEIGHTS` or heads. By default the built-in `bevdet`, unless `results` is given.
        reference: the same samples with their true images. Generated data finds its source's by itself.
        results: a nuScenes submission file to score.
        fid, dino: add a Fréchet distance to the reference's images. Each downloads its weights.
        lidar: whether a head that can do without is given it. By default yes, unless the images are generated.
    """
    require_extra("nuscenes", "Scoring")
    # These import the devkit.
    from magicbev.workflows.evidence import OWN, Examiner
    from magicbev.workflows.figures import HeadFigures

    out, processes = Path(out), team()
    require_empty(out)
    source = data if isinstance(data, Source) else open_source(data, split)
    choices = list(heads) or ([] if results else ["bevdet"])
    if source.imagery is None and (choices or fid or dino):
        raise InputError(f"{data} is only a layout. Draw it with `magicbev generate`, and score what that writes.")
    submission = Submission(Path(results)) if results else None
    judges = [Judge.of(choice, source.imagery, processes.device) for choice in choices]
    for judge in judges:
        judge.check(source)
    warnings, has_counterparts = leaks(source), reference is not None or not source.record.get("variants")
    other = open_reference(source, reference, warnings) if has_counterparts and (judges or fid or dino) else None
    if (fid or dino) and other is None:
        raise InputError("A Fréchet distance needs images to compare with. Give --reference.")
    makers = {"FID": frechet.inception} if fid else {}
    makers |= {"DINOv2 distance": frechet.dino} if dino else {}
    lidar = source.drawn is None if lidar is None else lidar
    examiner = Examiner(source, other, judges, {name: make(processes.device) for name, make in makers.items()}, lidar)

    own = range(processes.process_index, len(source.clips), processes.num_processes)
    clips = tqdm(own, "Scoring", unit="clip", disable=not processes.is_main_process)
    frames = sorted(
        gather_object([each for clip in clips for each in examiner.examine(clip)]), key=lambda e: (e.clip, e.frame)
    )
    if not frames:
        raise InputError(f"Every sample of {source.name} was given or interpolated, so there is nothing to score.")

    judged, protocol_heads = {}, {}
    for index, judge in enumerate(judges):
        name = judge.name if [each.name for each in judges].count(judge.name) == 1 else f"{judge.name}={judge.weights}"
        judged[name] = HeadFigures.of(frames, index)
        warnings += judge.doubts(source.imagery, (clip[0].rig for clip in source.clips[:50]))
        protocol_heads[name] = _describe(judge, index, judged[name].frames, source, lidar)
    if submission:
        judged["results"] = HeadFigures(
            frames, {OWN: [submission.prediction(f.token, f.labels.world_from_ego) for f in frames]}
        )
        protocol_heads["results"] = {"file": str(results)}
    if len(source.clips) < _FEW_CLIPS or len(frames) < _FEW_FRAMES:
        warnings.append(f"Too few samples to rely on. Use at least {_FEW_FRAMES}, from {_FEW_CLIPS} or more clips.")

    result = _plain(
        {
            "format_version": FORMAT_VERSION,
            "heads": {name: figures.summary() for name, figures in judged.items()},
            "images": _image_figures(frames),
            "breakdowns": {name: figures.breakdowns() for name, figures in judged.items()},
            "protocol": {
                "data": source.name,
                "imagery": source.imagery,
                "split": source.split,
                "generated_by": source.record.get("model"),
                "reference": other and other.name,
                "image_sizes": {
                    each.name: np.unique(each.clips[0][0].rig.image_sizes, axis=0) for each in (source, other) if each
                },
                "clips": len(source.clips),
                "samples": len(frames),
                "left_out": {"given": len(examiner.given), "interpolated": len(examiner.interpolated)},
                "heads": protocol_heads,
                "intervals": "95%, from 200 resamplings of the clips",
                "versions": {
                    name: version(name) for name in ("magicbev", "nuscenes-devkit", "torch", "numpy", "pillow")
                },
                "warnings": warnings,
            },
        }
    )
    processes.wait_for_everyone()  # so that none still expects `out` to be empty
    if processes.is_main_process:
        for warning in warnings:
            logger.warning(warning)
        with atomic(out.resolve()) as aside:
            write_json(aside / "score.json", result, indent=1)
            for (name, figures), judge in zip(judged.items(), judges, strict=False):
                if figures.detections:
                    samples = zip(figures.predictions[OWN], figures.frames, strict=True)
                    path = aside / f"submission-{re.sub(r'[^A-Za-z0-9]+', '-', name)[-80:]}.json"
                    write_submission(
                        path, ((p, f.token, f.labels.world_from_ego) for p, f in samples), judge.head.needs_lidar
                    )
            shown = {name: figures.examples(source, with_images=examiner.looks) for name, figures in judged.items()}
            report.write(aside / "report.html", result, shown)
    return result


def _describe(judge: Judge, index: int, seen: Sequence[Any], source: Source, lidar: bool) -> dict[str, Any]:
    info, with_history = judge.head.info, sum(frame.had_history[index] for frame in seen)
    frames = "single frames"
    if info.frame_interval and not source.is_video:
        frames = "single frames, here and on the reference, because these were generated independently, without --video"
    elif info.frame_interval:
        frames = f"{with_history} samples had a frame {info.frame_interval:g} s before them"
    described = judge.record | {"input": judge.head.describe_input(), "frames": frames}
    if judge.head.takes_lidar:
        described["lidar"] = "given where the data has it" if lidar else "left out"
    if judge.head.future:
        sensor, told = _NEEDS[judge.head.needs_beams]
        made = Counter(name for frame in seen for name in frame.synthetic & {sensor, "CAN bus"})
        told = "the route that the car really took, without its times" if judge.head.needs_route else told
        counts = [f"{name} of {count} samples" for name, count in sorted(made.items())]
        described |= {"synthetic": ", ".join(counts) or None, "told_of_the_future": told}
    return described


def _image_figures(frames: list[Any]) -> dict[str, Any]:
    sets = list(frames[0].overlaps)
    if not sets:
        return {}
    figures = {
        "consistency": {name: consistency(np.array([frame.overlaps[name] for frame in frames])) for name in sets}
    }
    for name in sets:
        if errors := [frame.motion[name] for frame in frames if frame.motion]:
            for figure, value in temporal.temporal_consistency(np.array(errors)).items():
                figures.setdefault(figure, {})[name] = value
    for kind in frames[0].features[sets[0]]:
        features = [np.concatenate([frame.features[name][kind] for frame in frames]) for name in sets]
        figures[kind] = {"value": frechet.frechet_distance(*features), "images": len(features[0])}
    return figures


def _plain(value: Any) -> Any:
    """As strict JSON holds it: what is absent is None, never NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return None if isinstance(value, float) and np.isnan(value) else value
