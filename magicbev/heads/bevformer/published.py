"""The encoder's part of BEVFormer's, UniAD's and ViDAR's published checkpoints. Upstream's names stay here."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from magicbev.errors import InputError
from magicbev.heads import upstream

_RENAMES = {  # applied in order
    r"^(.*code_weights|img_backbone.*num_batches_tracked)$": "",
    r"^img_backbone\.": "encoder.backbone.resnet.",
    r"conv_offset\.": "offsets.",
    r"^img_neck\.lateral_convs\.(\d)\.conv\.": r"encoder.backbone.laterals.\1.",
    r"^img_neck\.fpn_convs\.(\d)\.conv\.": r"encoder.backbone.outputs.\1.",
    r"^pts_bbox_head\.transformer\.encoder\.": "encoder.",
    r"^pts_bbox_head\.transformer\.level_embeds": "encoder.level_embedding",
    r"^pts_bbox_head\.transformer\.cams_embeds": "encoder.camera_embedding",
    r"^pts_bbox_head\.(?:transformer\.)?(positional_encoding|bev_embedding|can_bus_mlp)": r"encoder.\1",
    r"positional_encoding\.row_embed": "position_embedding.rows",
    r"positional_encoding\.col_embed": "position_embedding.columns",
    r"^(encoder|future_pred_head)\.bev_embedding": r"\1.query_embedding",
    r"can_bus_mlp\.norm": "motion.4",
    r"can_bus_mlp": "motion",
    r"latent_render\.unsup_raymarching_head\.0": "between.occupancy",
    r"latent_render\.lora_a": "between.reduce",
    r"latent_render\.lora_b": "between.expand",
    r"deformable_attention\.": "",
    r"sampling_offsets": "offsets",
    r"attention_weights": "weights",
    r"(value|output)_proj\.": r"\1.",
    r"ffns\.0\.layers\.0\.0": "feed_forward.0",
    r"ffns\.0\.layers\.1": "feed_forward.2",
}


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The encoder's settings, and all the weights, of which its own have our names."""
    theirs, notes = upstream.read(path)
    if "seg_head.stuff_query.weight" in theirs and str(notes.get("mmdet3d_version")).startswith("1."):
        raise InputError(
            f"{path} is from UniAD 2.0, whose boxes follow another convention. Use release v1.0.1's files."
        )
    weights = upstream.renamed(theirs, _RENAMES)
    if not {"encoder.camera_embedding", "encoder.backbone.resnet.layer3.22.conv2.offsets.bias"} <= weights.keys():
        raise InputError(f"{path} is not a published checkpoint of BEVFormer-base, UniAD or ViDAR.")
    if "encoder.layers.2.between.expand.bias" not in weights:
        return {"convention": "bevformer"}, weights
    # The weights do not show the step of latent rendering, which differs among the files.
    step = re.search(r"\b(?:latent_render_)?grid_step ?= ?(\d\.?\d*)", str(notes.get("config")))
    return {"convention": "vidar", "latent_layer": 2, "latent_step": 2 * float(step[1]) if step else 1.0}, weights
