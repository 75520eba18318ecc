"""Reading BEVDet's published checkpoints (branch dev2.1). Upstream's parameter names stay in this file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from magicbev.errors import InputError
from magicbev.heads import upstream

_BRANCHES = {
    "reg": "offset",
    "height": "height",
    "dim": "size",
    "rot": "heading",
    "vel": "velocity",
    "heatmap": "heatmap",
}
_RENAMES = {  # applied in order
    r"^img_backbone\.": "image_encoder.backbone.",
    r"^img_neck\.lateral_convs\.(\d)\.conv\.": r"image_encoder.neck.laterals.\1.",
    r"^img_neck\.fpn_convs\.0\.conv\.": "image_encoder.neck.output.",
    r"^img_view_transformer\.": "",
    r"^depth_net\.bn\.": "depth_net.camera_norm.",
    r"reduce_conv\.0\.": "reduce.conv.",
    r"reduce_conv\.1\.": "reduce.norm.",
    r"_mlp\.fc1\.": "_gate.0.",
    r"_mlp\.fc2\.": "_gate.2.",
    r"_se\.conv_reduce\.": "_gate.3.",
    r"_se\.conv_expand\.": "_gate.5.",
    r"\.(context|depth)_conv\.": r".\1.",
    **{rf"\.aspp{number + 1}\.": f".branches.{number}." for number in range(4)},
    r"atrous_conv\.": "conv.",
    r"global_avg_pool\.1\.": "overall.conv.",
    r"global_avg_pool\.2\.": "overall.norm.",
    r"depth\.3\.conv1\.": "depth.3.join.conv.",
    r"depth\.3\.bn1\.": "depth.3.join.norm.",
    r"^pre_process_net\.layers\.0\.": "frame_encoder.",
    r"^img_bev_encoder_backbone\.layers\.": "bev_encoder.stages.",
    r"^img_bev_encoder_neck\.conv\.0\.": "bev_encoder.neck.0.conv.",
    r"^img_bev_encoder_neck\.conv\.1\.": "bev_encoder.neck.0.norm.",
    r"^img_bev_encoder_neck\.conv\.3\.": "bev_encoder.neck.1.conv.",
    r"^img_bev_encoder_neck\.conv\.4\.": "bev_encoder.neck.1.norm.",
    r"^img_bev_encoder_neck\.up2\.1\.": "bev_encoder.output.0.conv.",
    r"^img_bev_encoder_neck\.up2\.2\.": "bev_encoder.output.0.norm.",
    r"^img_bev_encoder_neck\.up2\.4\.": "bev_encoder.output.1.",
    r"^pts_bbox_head\.shared_conv\.": "center_head.shared.",
    **{
        rf"^pts_bbox_head\.task_heads\.0\.{theirs}\.": f"center_head.branches.{ours}."
        for theirs, ours in _BRANCHES.items()
    },
    r"^(?!image_encoder)(.*)\.bn(\d?)\.": r"\1.norm\2.",
    r"^(?!image_encoder)(.*)\.downsample\.": r"\1.shortcut.",
}


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings, which follow from the tensors' shapes, and the weights under our names."""
    theirs, _ = upstream.read(path)
    if any(".task_heads.1." in key for key in theirs):
        raise InputError(
            f"{path} has one head for each group of classes, as in BEVDet's branch dev2.0. Use dev2.1's files."
        )
    weights = upstream.renamed(theirs, _RENAMES)
    weights |= {key: tensor.flatten(1) for key, tensor in weights.items() if "_gate." in key and tensor.ndim == 4}
    if not {"bev_encoder.stages.0.0.conv1.weight", "image_encoder.neck.output.bias"} <= weights.keys():
        raise InputError(f"{path} is not one of BEVDet's published ResNet-50 checkpoints.")

    doubled, stacked = weights["bev_encoder.stages.0.0.conv1.weight"].shape[:2]
    width, has_depth = doubled // 2, "depth_net.camera_norm.bias" in weights
    config = {
        "convention": "bevdet",
        "neck_width": len(weights["image_encoder.neck.output.bias"]),
        "bev_width": width,
        "history": stacked // width - 1,
        "encoder_widths": (2 * width, 4 * width, 8 * width),
        "velocity_weight": 1.0 if stacked > width else 0.2,
    }
    if has_depth:
        config |= {"depth_net": "camera_aware", "depths": (1, 60, 0.5), "detection_weight": 6, "depth_weight": 3}
    return config, weights
