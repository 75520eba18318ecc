"""Both networks as one function of the noisy latents, for the steps of one call."""

from dataclasses import replace

import torch
from torch import Tensor

from magicbev.generator.context import Context, Past
from magicbev.generator.controlnet import BevControlNet, Conditioning
from magicbev.generator.unet import MultiViewUNet


class Denoiser:
    """The ControlNet's residuals, times `scales` (residuals, R, 1, 1, 1) if there are any, go into the UNet.

    Args:
        keyframes: the table (F, K) of a video's window.
        held: how many of its first frames are the same at every step. If they look at no later frame, they go through
            the networks at the first step only.
    """

    def __init__(
        self,
        unet: MultiViewUNet,
        controlnet: BevControlNet,
        conditioning: Conditioning,
        keyframes: Tensor | None = None,
        scales: Tensor | None = None,
        held: int = 0,
    ) -> None:
        self._unet, self._controlnet, self._scales, self._past = unet, controlnet, scales, None
        context = conditioning.context
        if keyframes is not None and unet.config.causal and 0 < held < len(keyframes) and keyframes[:held].max() < held:
            self._past = Past(len(keyframes) * context.views, held * context.views)
            context = replace(context, past=self._past)
        self._conditioning = replace(conditioning, context=context)
        self._context = context if keyframes is None else context.in_clips(keyframes)
        self._first: Tensor | None = None

    def __call__(self, sample: Tensor, timestep: Tensor) -> Tensor:
        """The prediction for rows (R, C, h, w), at one timestep or one a row."""
        past = self._past
        if past is None:
            return self._predict(sample, timestep)
        if self._first is not None:
            return past.joined(self, self._predict(past.later(sample), past.later(timestep)))
        self._first = past.joined(self, self._predict(sample, timestep))
        self._leave_out(past)
        return self._first

    def _predict(self, sample: Tensor, timestep: Tensor) -> Tensor:
        residuals = self._controlnet(sample, timestep, self._conditioning)
        if self._scales is not None:
            residuals = [residual * scale for residual, scale in zip(residuals, self._scales, strict=True)]
        return self._unet(sample, timestep, self._context, residuals)

    def _leave_out(self, past: Past) -> None:
        whole = self._conditioning
        grids = {kind: past.later(grid) for kind, grid in whole.grids.items()}
        self._conditioning = Conditioning(_later(whole.context, past), past.later(whole.hint), grids)
        self._context = _later(self._context, past)
        self._scales = None if self._scales is None else torch.stack([past.later(each) for each in self._scales])


def _later(context: Context, past: Past) -> Context:
    names = ("tokens", "token_bias", "neighbour_mask", "mean_text", "keyframes")
    rows = {name: past.later(tensor) for name in names if (tensor := getattr(context, name)) is not None}
    neighbours = past.later(context.neighbours)
    neighbours = neighbours - past.rows * (neighbours // past.window + 1)
    return replace(context, **rows, neighbours=neighbours, projected={})  # type: ignore[arg-type]
