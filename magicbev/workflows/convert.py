"""Save any checkpoint that the pipeline loads as one self-contained folder."""

from pathlib import Path
from typing import Any

import torch

from magicbev.generator.pipeline import MagicBEVPipeline
from magicbev.storage import atomic, require_empty


def convert(model: str | Path, out: str | Path, half: bool = False, **loading: Any) -> Path:
    """Write `model` to `out` as safetensors, in float32 or, with `half`, in float16."""
    out = Path(out)
    require_empty(out)
    dtype = torch.float16 if half else torch.float32
    pipe = MagicBEVPipeline.from_pretrained(model, device_map="cpu", dtype=dtype, **loading)
    with atomic(out.resolve()) as aside:
        pipe.save_pretrained(aside)
    return out
