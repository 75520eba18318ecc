"""Generate a dataset from a source's layouts."""

import logging
from pathlib import Path
from typing import Any

import torch

from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError
from magicbev.generator.conventions import is_like_nuscenes
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.generator.video import MagicBEVVideoPipeline
from magicbev.scene import Scene
from magicbev.storage import digest
from magicbev.workflows.exporting import Export

logger = logging.getLogger(__name__)


def generate(
    source: str | Path,
    out: str | Path,
    model: str | Path | MagicBEVPipeline | None = None,
    *,
    split: str | None = None,
    prompt: str | None = None,
    seed: int = 0,
    every: int = 1,
    limit: int | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    native_size: bool = False,
    batch_size: int = 1,
    video: bool = False,
    frame_rate: float | None = None,
    keep_first: bool = False,
    **loading: Any,
) -> Path:
    """Draw every layout of `source`, and write a nuScenes-format dataset to `out`. Run again, it resumes.

    Args:
        model: `builtin`, a folder, a hub id or a pipeline. A real dataset requires one; the default is `builtin`.
        prompt: replaces each scene's own.
        every: only every so many frames of each clip.
        limit: only the first so many samples.
        native_size: write a dataset source's images as the model drew them, not at the source's size.
        video: draw each clip's frames as one world, and write an MP4 of each.
        frame_rate: of the video. By default the one that the weights were trained at, or else the source's.
        keep_first: start each clip of the video from the source's own images.
        loading: arguments of the pipeline's `from_pretrained`.
    """
    out = Path(out)
    DatasetWriter.check(out)
    if batch_size < 1 or not 0 <= seed < 2**63:
        raise InputError("The batch size must be at least 1, and the seed from 0 to 2**63 - 1.")
    if not video and (frame_rate is not None or keep_first):
        raise InputError("--frame-rate and --keep-first are for video. Add --video.")
    layouts = open_source(source, split).thinned(every)
    pipe = _pipeline(model, layouts, video, loading)
    info = pipe.info
    if keep_first and layouts.imagery != info.imagery:
        raise InputError(f"--keep-first needs a source with {info.imagery} images, which is what the model draws.")
    if video:
        frame_rate = info.video.frame_rate if frame_rate is None and info.video else frame_rate
        layouts = layouts.in_motion(frame_rate)
    layouts = layouts.limited(limit)
    for clip in layouts.clips if info.rigs == "nuscenes" else ():
        _require_nuscenes_rig(clip[0], clip.name)
    for doubt in layouts.clips[0][0].doubts() if layouts.imagery is None else ():
        logger.warning(doubt)

    job = {
        "model": pipe.config.get("_name_or_path", "unnamed"),
        "weights": _fingerprint(pipe),
        "imagery": info.imagery,
        "image_size": info.image_size,
        "keep_width": info.keep_width,
        "source": layouts.name,
        "source_imagery": layouts.imagery,
        "layouts": layouts.fingerprint,
        "split": layouts.split,
        "every": every,
        "limit": limit,
        "prompt": prompt,
        "seed": seed,
        "steps": info.num_inference_steps if steps is None else steps,
        "guidance": info.guidance_scale if guidance is None else guidance,
        "scheduler": type(pipe.scheduler).__name__,
        "source_size": layouts.dataset is not None and not native_size,
    }
    if isinstance(pipe, MagicBEVVideoPipeline):
        job["video"] = pipe.video_settings().model_dump() | {"frame_rate": frame_rate, "keep_first": keep_first}
    with DatasetWriter(out, layouts.clips, job, layouts.dataset) as writer:
        export = Export(pipe, writer)
        export.clips() if video else export.samples(batch_size)
    return out


def _pipeline(model: Any, layouts: Source, video: bool, loading: dict[str, Any]) -> MagicBEVPipeline:
    if model is None and layouts.imagery == "real":
        raise InputError(
            f"{layouts.name} is a real dataset, so say which model draws it: --model flymin/MagicDrive-424x800-450ep "
            "for photoreal images, or --model builtin for the simulator's look."
        )
    kind = MagicBEVVideoPipeline if video else MagicBEVPipeline
    if not isinstance(model, MagicBEVPipeline):
        return kind.from_pretrained(model or "builtin", **loading)
    if model.draws_video != video:
        raise InputError(f"With video={video}, the pipeline must be a {kind.__name__}.")
    return model


def _require_nuscenes_rig(scene: Scene, name: str) -> None:
    if not is_like_nuscenes(scene.rig):
        raise InputError(
            f"The cameras of {name} are not nuScenes' six. This model draws that rig's views whatever rig it is "
            "given, so the exported labels would not match the images. Fine-tune it on your rig with the geometry "
            "input, or use --model builtin, which follows any rig."
        )


def _fingerprint(pipe: MagicBEVPipeline) -> str:
    """Tells retrained weights from the ones a job began with, without reading gigabytes."""
    weights = (weight for model in (pipe.unet, pipe.controlnet) for weight in model.parameters() if not weight.is_meta)
    return digest(
        torch.cat([weight.detach().flatten()[:4].half().cpu() for weight in weights] or [torch.zeros(0)]).tolist()
    )
