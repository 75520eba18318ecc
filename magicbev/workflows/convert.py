"""Save any checkpoint that the pipelines load as one self-contained folder."""

from pathlib import Path
from typing import Any

import torch

from magicbev.generator import loading, patches
from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.generator.video import MagicBEVVideoPipeline
from magicbev.storage import atomic, require_empty


def convert(model: str | Path, out: str | Path, half: bool = False, patch: bool = False, **options: Any) -> Path:
    """Write `model` to `out` as safetensors, in float32 or, with `half`, in float16.

    With `patch`, write in float16 only what differs from the built-in image model.
    """
    out = Path(out)
    require_empty(out)
    dtype = torch.float16 if half or patch else torch.float32
    parts, _ = loading.load(model, draws_video=True, device_map="cpu", dtype=dtype, **options)
    pipe = (MagicBEVVideoPipeline if parts["info"].get("video") else MagicBEVPipeline)(**parts)
    with atomic(out.resolve()) as aside:
        patches.save(pipe, aside) if patch else pipe.save_pretrained(aside)
    return out
