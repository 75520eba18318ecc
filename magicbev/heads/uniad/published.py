"""Reading UniAD's published checkpoints (the v1 line), and BEVFormer's as a start. Upstream's names stay here."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from magicbev import hub
from magicbev.errors import InputError
from magicbev.heads import upstream
from magicbev.heads.bevformer import published
from magicbev.heads.uniad.motion import GROUPS, MODES
from magicbev.scene.perception import PATH_STEPS

ANCHORS = "motion_anchor_infos_mode6.pkl"
_UNUSED = (
    "bbox_size_fc|pts_bbox_head.(query_embedding|transformer.reference_points)|occ_head.transformer_decoder.post_norm|"
    "seg_head.(bev_embedding|reg_branches2|cls_thing_branches)|motion_head.layer_track_query_fuser"
)
_STOCK = {  # torch's own transformer layers
    r"self_attn\.": "attentions.0.",
    r"multihead_attn\.": "attentions.1.",
    r"\.linear1\.": ".feed_forward.0.",
    r"\.linear2\.": ".feed_forward.2.",
    **{rf"\.norm{number + 1}\.": f".norms.{number}." for number in range(3)},
}
_TRACKER = {
    r"^pts_bbox_head\.(transformer\.decoder\.)?": "tracker.",
    r"^query_embedding": "tracker.query_embedding",
    r"^reference_points": "tracker.reference",
    r"^memory_bank\.save_proj": "tracker.remember",
    r"^memory_bank\.temporal_attn": "tracker.recall.attentions.0",
    r"^memory_bank\.temporal_fc(\d)": r"tracker.recall.linear\1",
    r"^memory_bank\.temporal_": "tracker.recall.",
    **{
        rf"^query_interact\.{theirs}\.": f"tracker.{ours}."
        for number, part in enumerate(("pos", "feat"))
        for theirs, ours in (
            (f"linear_{part}1", f"updates.{number}.0"),
            (f"linear_{part}2", f"updates.{number}.2"),
            (f"norm_{part}", f"update_norms.{number}"),
        )
    },
    r"^query_interact": "tracker.interaction",
    r"\.past_traj_reg_branches": ".near_paths",
    r"\.cls_branches": ".classes",
    r"\.reg_branches": ".boxes",
}
_MAPPER = {
    r"^seg_head\.(transformer\.)?": "mapper.",
    r"^mapper\.(en|de)coder\.layers": r"mapper.\1coder",
    r"^mapper\.level_embeds": "mapper.level_embedding",
    r"^mapper\.reference_points": "mapper.reference",
    r"stuff_query": "road_query_embedding",
    r"cls_stuff_branches": "road_classes",
    r"blocks\.(\d)\.attn\.linear": r"readers.\1.linear",
    r"(things.*)attnen\.linear": r"\1readers.4.linear",
    r"(stuff.*)attnen\.linear": r"\1readers.6.linear",
    r"(readers\.\d)\.linear_l1\.0": r"\1.0",
    r"(readers\.\d)\.linear\.0": r"\1.2",
    r"(things.*)\.attn\.": r"\1.attentions.0.",
    r"(things.*)\.head_norm": r"\1.norm",
    r"(stuff.*)\.attn\.": r"\1.attentions.1.",
    r"(stuff.*)\.norm3": r"\1.norms.0",
    r"(stuff.*)\.head_norm(\d)": r"\1.norms.\2",
    r"self_attention\.": "attentions.0.",
    r"\.qkv\.": ".in_proj_",
    **{rf"\.{theirs}\.": f".{ours}." for theirs, ours in zip("qkv", ("query", "key", "value"), strict=True)},
    r"\.proj\.": ".output.",
    r"\.mlp\.fc(\d)": r".linear\1",
    r"_mask_head\.blocks": "_mask_head.layers",
    r"attnen": "last",
    r"things_mask_head": "line_masks",
    r"stuff_mask_head": "road_mask",
}
_MOTION = {
    r"^motion_head\.(motionformer\.)?": "motion.",
    r"interaction_transformer\.": "",
    r"learnable_motion_query_embedding": "query_embedding",
    r"boxes_query_embedding_layer": "place",
    r"agent_level_embedding_layer": "own_goal",
    r"scene_level_offset_embedding_layer": "turned_goal",
    r"scene_level_ego_embedding_layer": "goal",
    r"intention_interaction_layers": "intention",
    r"track_agent_interaction_layers": "among_agents",
    r"map_interaction_layers": "into_map",
    r"bev_interaction_layers": "at_goal",
    r"dynamic_embed_fuser": "fuse_goals",
    r"static_dynamic_fuser": "fuse_static",
    r"(in|out)_query_fuser": r"fuse_\1",
    r"traj_reg_branches": "paths",
    r"traj_cls_branches": "chances",
}
_OCCUPANCY = {
    r"^occ_head\.(transformer_decoder\.)?": "occupancy.",
    r"bev_light_proj\.conv_layers": "stem",
    r"(stem\.\d)\.bn": r"\1.norm",
    r"base_downscale": "reduce",
    r"downscale_convs": "down",
    **{
        pattern: f"main.{number}.{ours}."
        for number, suffix in enumerate(("_down_project", "", "_up_project"))
        for pattern, ours in ((rf"layers\.conv{suffix}\.", "conv"), (rf"layers\.abn{suffix}\.0\.", "norm"))
    },
    r"projection\.conv_skip_proj": "shortcut.1",
    r"projection\.bn_skip_proj": "shortcut.2",
    r"upsample_adds\.(\d)\.upsample_layer": r"up.\1",
    r"dense_decoder\.layers\.(\d)\.up": r"decoder.\1.shortcut",
    **{
        rf"dense_decoder\.layers\.(\d)\.conv\.{theirs}": rf"decoder.\1.main.{ours}"
        for theirs, ours in ((1, "0.conv"), (2, "0.norm"), (4, "1"), (5, "2"))
    },
    r"mode_fuser": "fuse_modes",
    r"multi_query_fuser": "fuse",
    r"temporal_mlps": "at_step",
    r"temporal_mlp_for_mask": "interest",
    r"query_to_occ_feat": "to_mask",
    **{rf"(at_step\.\d|interest|to_mask)\.layers\.{number}": rf"\1.{2 * number}" for number in range(3)},
}
_PLANNER = {
    r"^planning_head\.(attn_module\.)?": "planner.",
    r"navi_embed": "command_embedding",
    r"pos_embed": "position_embedding",
    r"mlp_fuser": "fuse",
    r"bev_adapter": "adapter",
    r"reg_branch\.": "steps.",
}
_LAST = {r"(attentions\.\d)\.attn\.": r"\1.", r"out_proj\.": "output."}
# Their code is x, y, log width, log length, z, log height, and the sine and cosine of a yaw that is -heading - pi/2.
_CODE_ORDER, _CODE_SIGNS = [0, 1, 4, 3, 2, 5, 7, 6, 8, 9], [1] * 6 + [-1, -1, 1, 1]


def read(path: Path, anchors: str | Path | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings, and the weights under our names. The anchors' file is by default beside the checkpoint."""
    config, weights = read_start(path)
    if "mapper.level_embedding" not in weights:
        raise InputError(f"{path} is not one of UniAD's published checkpoints. To train from it, use encoder_from.")
    weights["mapper.level_embedding"] = weights["mapper.level_embedding"][0]
    weights["mapper.road_query_embedding.weight"] = weights["mapper.road_query_embedding.weight"].roll(256, dims=1)
    levels, forecasting = (
        len(weights["mapper.encoder.0.attentions.0.weights.bias"]) // 32,
        "planner.steps.0.bias" in weights,
    )
    if forecasting:
        weights["motion.anchors"] = _anchors(Path(anchors).expanduser() if anchors else path.with_name(ANCHORS))
    return config | {"accidents": True, "map_levels": levels, "forecasting": forecasting}, weights


def read_start(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The encoder's settings, and whatever weights the file has under our names."""
    config, weights = published.read(path)
    weights = {k: t for k, t in weights.items() if not re.match(_UNUSED, k)}
    for renames in (_TRACKER, _MAPPER, _MOTION, _OCCUPANCY, _PLANNER, _STOCK, _LAST):
        weights = upstream.renamed(weights, renames)
    for key in list(weights):
        if "in_proj_" in key:
            names = (key.replace("in_proj_", f"{part}.") for part in ("query", "key", "value"))
            weights |= zip(names, weights.pop(key).chunk(3), strict=True)
        elif re.fullmatch(r"tracker\.boxes\.\d\.4\.\w+", key):
            weights[key] = (weights[key][_CODE_ORDER].t() * torch.tensor(_CODE_SIGNS)).t()
    return config, weights


def _anchors(path: Path) -> Tensor:
    if not path.is_file():
        raise InputError(
            f"UniAD's checkpoint does not hold its motion anchors, and there is no {path}. "
            f"Download {ANCHORS} from release v1.0 of https://github.com/OpenDriveLab/UniAD to that place."
        )
    content = hub.read_arrays(path)
    anchors = np.array(content.get("anchors_all", ()) if isinstance(content, dict) else ())
    if anchors.shape != (len(set(GROUPS)), MODES, PATH_STEPS, 2):
        raise InputError(f"{path} is not UniAD's {ANCHORS}, which holds four arrays (6, 12, 2) under anchors_all.")
    return torch.from_numpy(anchors).float()
