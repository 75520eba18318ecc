"""A frame as few bytes, for the cache and for the way from a loader's worker to the GPU."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.generator.conventions import PROJECTION_DETAIL, LayoutFormat
from magicbev.generator.layout import Layout
from magicbev.scene import CLASSES, MAP_LAYERS, Scene
from magicbev.scene.projection import BOX_CHANNELS, project_boxes
from magicbev.scene.raycast import Rays

FORMAT = 2
_BYTE = 127


def packed(scene: Scene, before: Scene | None, layout_format: LayoutFormat, foreground: bool) -> dict[str, Tensor]:
    """The layout's tensors, and if asked the `foreground` (1, V, h, w): the latent cells that a box covers."""
    layout = layout_format.layout(scene, before=before)
    tensors = layout.tensors | {"maps": _bits(layout.maps)}
    tensors |= {name: tensors[name].half() for name in ("rays", "overlaps", "motion") if name in tensors}
    classes = None
    if layout.projections is not None:
        classes, values, layers = layout.projections.tensor_split([len(CLASSES), BOX_CHANNELS], dim=2)
        parts = _bits(classes), (values * _BYTE).round().to(torch.int8).view(torch.uint8), _bits(layers)
        tensors["projections"] = torch.cat(parts, dim=2)
    elif foreground:
        height, width = (side * PROJECTION_DETAIL for side in layout_format.latent_size)
        sight = layout_format.sight(scene)
        classes = project_boxes(sight.scene.boxes, Rays.from_rig(sight.cameras, (height, width)))[
            None, :, : len(CLASSES)
        ]
    if classes is not None:
        tensors["foreground"] = functional.max_pool2d(classes.amax(dim=2), PROJECTION_DETAIL) > 0
    return tensors


def unpacked(layout: Layout, keeps_boxes: Tensor, layers: Tensor) -> Layout:
    """A batch of `packed` layouts made whole, with only these scenes' (B,) projected boxes and map layers (B, 8)."""
    maps = _flags(layout.maps, len(MAP_LAYERS)) * layers[..., None, None]
    if layout.projections is None:
        return replace(layout, maps=maps)
    classes, values, ground = layout.projections.tensor_split([2, -1], dim=2)
    keeps_boxes = keeps_boxes.view(-1, 1, 1, 1, 1)
    parts = (
        _flags(classes * keeps_boxes, len(CLASSES)),
        values.view(torch.int8) * (keeps_boxes / _BYTE),
        _flags(ground, len(MAP_LAYERS)) * layers[:, None, :, None, None],
    )
    return replace(layout, maps=maps, projections=torch.cat(parts, dim=2))


def _bits(flags: Tensor) -> Tensor:
    """(..., C, H, W) zeros and ones, with eight channels to a byte."""
    planes = np.moveaxis(flags.numpy(), -3, 0) > 0
    groups = (planes[start : start + 8].view(np.uint8) for start in range(0, len(planes), 8))
    return torch.from_numpy(np.stack([sum(plane << bit for bit, plane in enumerate(each)) for each in groups], axis=-3))


def _flags(bits: Tensor, channels: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device).view(8, 1, 1)
    return (bits.unsqueeze(-3) >> shifts & 1).flatten(-4, -3)[..., :channels, :, :]
