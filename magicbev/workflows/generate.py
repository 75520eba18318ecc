"""Generate a dataset from a source's layouts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.sources import open_source
from magicbev.errors import InputError
from magicbev.generator.conventions import is_like_nuscenes
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.scene import Scene
from magicbev.storage import digest
from magicbev.viz import overview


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
    **loading: Any,
) -> Path:
    """Draw every layout of `source`, and write a nuScenes-format dataset to `out`. Run again, it resumes.

    Args:
        model: `builtin`, a folder, a hub id or a pipeline. A real dataset requires one; the default is `builtin`.
        prompt: replaces each scene's own.
        every: only every so many frames of each clip.
        limit: only the first so many samples.
        native_size: write a dataset source's images as the model drew them, not at the source's size.
        loading: arguments of `MagicBEVPipeline.from_pretrained`.
    """
    out = Path(out)
    DatasetWriter.check(out)
    if batch_size < 1 or not 0 <= seed < 2**63:
        raise InputError("The batch size must be at least 1, and the seed from 0 to 2**63 - 1.")
    layouts = open_source(source, split).thinned(every).limited(limit)
    if model is None and layouts.imagery == "real":
        raise InputError(
            f"{source} is a real dataset, so say which model draws it: --model flymin/MagicDrive-424x800-450ep for "
            "photoreal images, or --model builtin for the simulator's look."
        )
    pipe = (
        model
        if isinstance(model, MagicBEVPipeline)
        else MagicBEVPipeline.from_pretrained(model or "builtin", **loading)
    )
    info, full_size = pipe.info, layouts.dataset is not None and not native_size
    if info.rigs == "nuscenes":
        for clip in layouts.clips:
            _require_nuscenes_rig(clip[0], clip.name)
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
        "source_size": full_size,
    }
    with DatasetWriter(out, layouts.clips, job, layouts.dataset) as writer:
        pending, total = writer.pending(), sum(map(len, layouts.clips))
        pipe.set_progress_bar_config(leave=False, desc="Denoising")
        with tqdm(desc="Generating", total=total, initial=total - len(pending), unit="sample") as bar:
            for start in range(0, len(pending), batch_size):
                keys = pending[start : start + batch_size]
                scenes = [layouts.clips[clip][frame] for clip, frame in keys]
                scenes = scenes if prompt is None else [replace(scene, prompt=prompt) for scene in scenes]
                # A sample's seed depends on neither its batch nor its place in the job.
                seeds = [int(digest(seed, scene.token)[:12], 16) if scene.token else seed for scene in scenes]
                generators = [torch.Generator().manual_seed(each) for each in seeds]
                drawn: Any = pipe(
                    scene=scenes, generator=generators, num_inference_steps=steps, guidance_scale=guidance
                )
                for key, scene, own_seed, images, text in zip(
                    keys, scenes, seeds, drawn.images, drawn.prompts, strict=True
                ):
                    details = {"model": job["model"], "seed": own_seed, "prompt": text}
                    if key == (0, 0):
                        overview(scene, images, keep_width=info.keep_width).save(out / "preview.png")
                    if full_size:
                        crops = scene.rig.crops(info.image_size, info.keep_width)
                        images = [crop.undo(image) for crop, image in zip(crops, images, strict=True)]
                        details["valid_regions"] = dict(
                            zip(scene.rig.names, (c.valid_region for c in crops), strict=True)
                        )
                    else:
                        scene = replace(scene, rig=scene.rig.cropped(info.image_size, info.keep_width))
                    writer.add(key, scene, images, details)
                    bar.update()
    return out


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
