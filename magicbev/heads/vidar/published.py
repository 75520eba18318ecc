"""Reading ViDAR's published checkpoints. Upstream's parameter names stay in this file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from magicbev.errors import InputError
from magicbev.heads import upstream
from magicbev.heads.bevformer import published

_RENAMES = {
    r"^future_pred_head\.(transformer\.decoder\.)?": "decoder.",
    r"prev_frame_embedding": "memory_embedding",
}


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings, and the weights under our names."""
    config, weights = published.read(path)
    weights, prefix = upstream.renamed(weights, _RENAMES), "decoder.bev_pred_head."
    last = max((key.split(".")[2] for key in weights if key.startswith(prefix)), default=None)
    if last is None or config["convention"] != "vidar":
        raise InputError(f"{path} is not one of ViDAR's published checkpoints.")
    # There is an occupancy layer for each decoder layer, of which only the last was ever trained.
    weights = upstream.renamed(weights, {rf"^{prefix}{last}\.0\.": "occupancy.", rf"^{prefix}.*": ""})
    config["slots"] = len(weights["occupancy.bias"]) // 16
    if not any(key.startswith("decoder.layers.") for key in weights):
        return config | {"decoder_layers": 0}, upstream.renamed(weights, {r"^decoder\..*": ""})
    return config, weights
