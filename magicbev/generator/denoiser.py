"""Both networks as one function of the noisy latents, for the steps of one call."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from magicbev.generator.compiling import Replayed
from magicbev.generator.context import Context, Past
from magicbev.generator.controlnet import BevControlNet, Conditioning
from magicbev.generator.unet import MultiViewUNet


class Denoiser:
    """The ControlNet's residuals, times `scales` (residuals, R, 1, 1, 1) if there are any, go into the UNet.

    Args:
        keyframes: the table (F, K) of a video's window.
        held: how many of its first frames are the same at every step. If they look at no later frame, they go through
            the networks at the first step only.
        graphs: replay the steps on a GPU.
    """

    def __init__(
        self,
        unet: MultiViewUNet,
        controlnet: BevControlNet,
        conditioning: Conditioning,
        keyframes: Tensor | None = None,
        scales: Tensor | None = None,
        held: int = 0,
        graphs: bool = False,
    ) -> None:
        context, self._past = conditioning.context, None
        if keyframes is not None and unet.config.causal and 0 < held < len(keyframes) and keyframes[:held].max() < held:
            self._past = Past(len(keyframes) * context.views, held * context.views)
            context = replace(context, past=self._past)
        in_clips = context if keyframes is None else context.in_clips(keyframes)
        whole = _Networks(unet, controlnet, replace(conditioning, context=context), in_clips, scales)
        each_step = whole if self._past is None else whole.later(self._past)
        self._first: _Networks | None = whole
        self._each_step = Replayed(each_step) if graphs else each_step

    def __call__(self, sample: Tensor, timestep: Tensor) -> Tensor:
        """The prediction for rows (R, C, h, w), at one timestep or one a row."""
        past, first, self._first = self._past, self._first, None
        if past is None:
            return self._each_step(sample, timestep)
        rows = first(sample, timestep) if first else self._each_step(past.later(sample), past.later(timestep))
        return past.joined("prediction", rows)


@dataclass(frozen=True, eq=False)
class _Networks:
    unet: MultiViewUNet
    controlnet: BevControlNet
    conditioning: Conditioning
    context: Context
    scales: Tensor | None

    def __call__(self, sample: Tensor, timestep: Tensor) -> Tensor:
        residuals = self.controlnet(sample, timestep, self.conditioning)
        if self.scales is not None:
            residuals = [residual * scale for residual, scale in zip(residuals, self.scales, strict=True)]
        return self.unet(sample, timestep, self.context, residuals)

    def later(self, past: Past) -> "_Networks":
        whole = self.conditioning
        grids = {kind: past.later(grid) for kind, grid in whole.grids.items()}
        conditioning = Conditioning(_later(whole.context, past), past.later(whole.hint), grids)
        scales = None if self.scales is None else torch.stack([past.later(each) for each in self.scales])
        return replace(self, conditioning=conditioning, context=_later(self.context, past), scales=scales)


def _later(context: Context, past: Past) -> Context:
    names = ("tokens", "token_bias", "neighbour_mask", "mean_text", "keyframes")
    rows = {name: past.later(tensor) for name in names if (tensor := getattr(context, name)) is not None}
    neighbours = past.later(context.neighbours)
    neighbours = neighbours - past.rows * (neighbours // past.window + 1)
    return replace(context, **rows, neighbours=neighbours, projected={})  # type: ignore[arg-type]
