"""Generate a dataset from a source's layouts."""

import logging
from pathlib import Path
from typing import Any

from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.sources import Source, open_source
from magicbev.data.variants import varied
from magicbev.errors import InputError
from magicbev.heads import Head
from magicbev.journal import Journal
from magicbev.storage import check_seed
from magicbev.workflows.exporting import Export
from magicbev.workflows.inspection import Inspector
from magicbev.workflows.judging import Judge
from magicbev.workflows.painter import Painter
from magicbev.workflows.processes import team

logger = logging.getLogger(__name__)


def generate(
    source: str | Path,
    out: str | Path,
    model: Any = None,
    *,
    split: str | None = None,
    prompt: str | None = None,
    seed: int = 0,
    every: int = 1,
    limit: int | None = None,
    variants: int | None = None,
    retries: int = 0,
    judge: str | Head = "bevdet",
    native_size: bool = False,
    batch_size: int = 1,
    compile: bool | None = None,
    video: bool = False,
    frame_rate: float | None = None,
    keep_first: bool = False,
    **drawing: Any,
) -> Path:
    """Draw every layout of `source`, and write a nuScenes-format dataset to `out`.

    Run again, it resumes. Under `accelerate launch` each process draws some of it.

    Args:
        model, drawing: the generator, and the options of `Painter.of`, such as `steps` and `fast`.
        prompt: replaces each scene's own.
        every: only every so many frames of each clip.
        limit: only the source's first so many samples.
        variants: draw so many variants of each clip, in its place.
        retries, judge: draw a sample that this head rejects again with a new seed, up to so many times.
        native_size: write a dataset source's images as the model drew them, not at the source's size.
        compile: whether to compile the networks. By default on a GPU, for 10,000 denoising steps or more.
        video: draw each clip's frames as one world, and write an MP4 of each.
        frame_rate: of the video. By default the one that the weights were trained at, or else the source's.
        keep_first: start each clip of the video from the source's own images.
    """
    out, processes = Path(out), team()
    Journal.check(out)
    check_seed(seed)
    if batch_size < 1 or retries < 0:
        raise InputError("The batch size must be at least 1, and the retries at least 0.")
    if not video and (frame_rate is not None or keep_first):
        raise InputError("--frame-rate and --keep-first are for video. Add --video.")
    if (video and retries) or (keep_first and variants):
        raise InputError("A video's frames cannot be retried one by one, nor can a variant keep its source's images.")
    whole = open_source(source, split)
    layouts = whole.thinned(every)
    painter = Painter.of(model, layouts, processes.device, video=video, **drawing)
    info = painter.pipe.info
    if keep_first and layouts.imagery != info.imagery:
        raise InputError(f"--keep-first needs a source with {info.imagery} images, which is what the model draws.")
    if video:
        frame_rate = info.video.frame_rate if frame_rate is None and info.video else frame_rate
        layouts = layouts.in_motion(frame_rate)
    layouts = layouts.limited(limit)
    for doubt in layouts.clips[0][0].doubts() if layouts.imagery is None else ():
        logger.warning(doubt)

    job = painter.record | _lineage(layouts, painter) | {"every": every, "limit": limit, "prompt": prompt, "seed": seed}
    job |= {"variants": variants, "source_size": layouts.dataset is not None and not native_size}
    if video:
        job["video"] = painter.pipe.video_settings().model_dump() | {"frame_rate": frame_rate, "keep_first": keep_first}
    inspector = None
    if retries:
        trusted = whole if whole.imagery == info.imagery else None
        inspector = Inspector(Judge.of(judge, info.imagery, processes.device), trusted, info.imagery)
        job |= {"retries": retries, "judge": inspector.record}
    clips = layouts.clips if variants is None else varied(layouts, variants, seed, info.imagery).clips
    with DatasetWriter(out, clips, job, layouts.dataset, processes) as writer:
        painter.prepare(sum(map(len, clips)) // processes.num_processes, compile)
        export = Export(painter, writer, layouts, inspector)
        export.clips() if video else export.samples(batch_size)
    return out


def _lineage(layouts: Source, painter: Painter) -> dict[str, Any]:
    """Where the layouts are from, by which training and scoring know what this data may be used for."""
    info, splits = painter.pipe.info, layouts.dataset.splits if layouts.dataset else {}
    known = set(info.scenes)
    seen = sum(clip.origin in known or info.trained_split in splits.get(clip.name, ()) for clip in layouts.clips)
    return layouts.identity | {
        "source_imagery": layouts.imagery,
        "held_out": layouts.is_held_out,
        "seen_by_generator": seen,
        "generator_trained_on": info.trained_on,
    }
