"""A batch of layouts as plain tensors: what the generator takes below `Scene`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import torch
from torch import Tensor

from magicbev.errors import InputError
from magicbev.scene.projection import BOX_CHANNELS
from magicbev.scene.rig import NO_NEIGHBOUR


class Slot(IntEnum):
    """What a box slot holds."""

    FILLER = -1  # only squares a batch, and is masked out
    NULL = 0  # the learned "no box" token, which is attended to
    BOX = 1


@dataclass(frozen=True, eq=False)
class Layout:
    """B scenes of V views with S box slots, in the model's own convention. Geometry stays float32."""

    maps: Tensor
    """(B, 8, n, n)."""
    cameras: Tensor
    """(B, V, 3, 7): intrinsics beside the camera's pose."""
    corners: Tensor
    """(B, V, S, 8, 3)."""
    labels: Tensor
    """(B, V, S)."""
    slots: Tensor
    """(B, V, S) of `Slot`."""
    neighbours: Tensor
    """(B, V, 2), as `Rig.neighbours`."""
    null_cameras: Tensor
    """(B,) true where the learned null camera stands in for `cameras`."""
    projections: Tensor | None = None
    """(B, V, 24, 4h, 4w) projected cuboids, then map layers, for a model with the geometry input."""
    rays: Tensor | None = None
    """(B, V, 5, h, w), likewise."""
    overlaps: Tensor | None = None
    """(B, V, 1, h, w, 3) links to the other views, for a model that takes them."""
    motion: Tensor | None = None
    """(B, V, 5, h, w, 3) links to the scene before, likewise."""

    def __len__(self) -> int:
        return len(self.maps)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are set."""
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def required(self, name: str) -> Tensor:
        """An optional field that the model cannot do without."""
        if name not in self.tensors:
            raise InputError(f"This model's layouts need {name}. Make them with pipe.layout_format.layout(scene).")
        return self.tensors[name]

    @staticmethod
    def join(layouts: Sequence["Layout"]) -> "Layout":
        """One batch. Filler evens out the slots, so that no scene's result depends on the others."""
        slots = max(layout.slots.shape[2] for layout in layouts)
        parts = [layout.padded(slots, Slot.FILLER).tensors for layout in layouts]
        return Layout(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def padded(self, slots: int, kind: Slot = Slot.NULL) -> "Layout":
        """With at least `slots` slots."""

        def pad(tensor: Tensor, value: int) -> Tensor:
            shape = (*tensor.shape[:2], max(slots - tensor.shape[2], 0), *tensor.shape[3:])
            return torch.cat([tensor, tensor.new_full(shape, value)], dim=2)

        return replace(self, corners=pad(self.corners, 0), labels=pad(self.labels, 0), slots=pad(self.slots, kind))

    def repeated(self, times: int) -> "Layout":
        """Each scene `times` in a row."""
        return Layout(**{name: tensor.repeat_interleave(times, dim=0) for name, tensor in self.tensors.items()})

    def of_views(self, views: Tensor) -> "Layout":
        """Only these views, which lose the neighbours that are left out."""
        per_view = {name: t[:, views] for name, t in self.tensors.items() if name not in ("maps", "null_cameras")}
        new_index = views.new_full((self.cameras.shape[1] + 1,), NO_NEIGHBOUR)
        new_index[views] = torch.arange(len(views))
        for links in (per_view[name] for name in ("overlaps", "motion") if name in per_view):
            links[..., 2] = new_index[links[..., 2].long()]
        return replace(self, **per_view | {"neighbours": new_index[per_view["neighbours"]]})

    def without_cameras(self) -> "Layout":
        """With the null camera in every view."""
        return replace(self, null_cameras=torch.ones_like(self.null_cameras))

    def unconditional(self, zero_map: bool = False) -> "Layout":
        """Guidance's other half: no cameras and no boxes, but as many slots, and the same map unless `zero_map`."""
        projections = self.projections
        if projections is not None:
            projections = projections.clone()
            projections[:, :, : None if zero_map else BOX_CHANNELS] = 0
        maps = torch.zeros_like(self.maps) if zero_map else self.maps
        return replace(
            self.without_cameras(), maps=maps, slots=self.slots.clamp(max=Slot.NULL), projections=projections
        )
