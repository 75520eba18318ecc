"""What the transformer blocks read besides the image.

Views of all scenes are the rows of one batch, in the order (scene, view). A clip's frames are scenes in a row.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Past:
    """The first `rows` of each `window` of rows, which are run once and remembered by the layers that read them."""

    window: int
    rows: int
    _kept: dict[object, Tensor] = field(default_factory=dict)

    def joined(self, layer: object, tensor: Tensor) -> Tensor:
        """Whole windows. The first tensor that a layer brings has them, and later ones have only the `later` rows."""
        if layer not in self._kept:
            self._kept[layer] = tensor.unflatten(0, (-1, self.window))[:, : self.rows]
            return tensor
        return torch.cat([self._kept[layer], tensor.unflatten(0, (len(self._kept[layer]), -1))], dim=1).flatten(0, 1)

    def later(self, tensor: Tensor) -> Tensor:
        """Whole windows less these rows."""
        return tensor.unflatten(0, (-1, self.window))[:, self.rows :].flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Context:
    """It stays the same through all denoising steps."""

    tokens: Tensor
    """(R, L, C) camera, text and box tokens."""
    views: int
    neighbours: Tensor
    """(R, 2) the rows to the left and to the right."""
    token_bias: Tensor | None = None
    """(R, 1, 1, L), which hides filler. None when there is none, which leaves the fastest kernels free to run."""
    neighbour_mask: Tensor | None = None
    """(R, 2), false where an open rig has no neighbour. None when every view has both."""
    mean_text: Tensor | None = None
    """(R, C)."""
    frames: int = 1
    keyframes: Tensor | None = None
    """(R, K) the rows that each row's self-attention looks at. None for itself alone."""
    past: Past | None = None
    projected: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each layer's keys and values of `tokens`, once it has made them."""

    @classmethod
    def of(cls, tokens: Tensor, neighbours: Tensor, attended: Tensor | None = None) -> "Context":
        """From each scene's neighbouring views (B, V, 2), negative for none, and the tokens to attend to (R, L)."""
        scenes, views, _ = neighbours.shape
        first_rows = views * torch.arange(scenes, device=neighbours.device)[:, None, None]
        rows, present = (first_rows + neighbours.clamp(min=0)).flatten(0, 1), (neighbours >= 0).flatten(0, 1)
        bias = None if attended is None or attended.all() else attention_bias(attended, tokens)
        return cls(tokens, views, rows.to(tokens.device), bias, None if present.all() else present.to(tokens.device))

    def whole(self, layer: nn.Module, rows: Tensor) -> Tensor:
        """A layer's input with the remembered frames put back, if there are any."""
        return rows if self.past is None else self.past.joined(layer, rows)

    def in_clips(self, table: Tensor) -> "Context":
        """With the scenes taken as clips, whose frames look at the frames in `table` (F, K)."""
        rows = torch.arange(len(self.tokens), device=self.tokens.device).view(-1, len(table), self.views)
        keyframes = rows[:, table.to(rows.device)].transpose(2, 3).flatten(0, 2)
        return replace(self, frames=len(table), keyframes=keyframes)


def attention_bias(attended: Tensor, like: Tensor) -> Tensor:
    """A mask (R, L) in the one form that every kernel reads alike.

    diffusers would hand a boolean one to xformers as a bias of zeros and ones, and xformers wants rows aligned to 8.
    """
    length = attended.shape[1]
    return functional.pad(attended.to(like), (0, -length % 8)).log()[:, None, None, :length]
