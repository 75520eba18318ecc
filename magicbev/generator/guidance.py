"""Classifier-free guidance: one batch of an unconditional and a conditional half, and the step beyond the second."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.denoiser import Denoiser
from magicbev.generator.layout import Layout
from magicbev.generator.unet import MultiViewUNet

_FAST_SHARE = 0.3


@dataclass(frozen=True, eq=False)
class Guidance:
    """All that steers one call. The fields are the pipeline's arguments, and `Denoiser`'s."""

    unet: MultiViewUNet
    controlnet: BevControlNet
    layout: Layout
    text: Tensor
    """(B, T, C), after as many negative ones unless guidance is off."""
    scale: float
    zero_map: bool
    residual_scale: float
    guess_mode: bool
    keyframes: Tensor | None
    held: int
    graphs: bool

    def predictor(self, steps: int, fast: bool) -> Callable[[int, Tensor, Tensor], Tensor]:
        """From a step's index and its samples (B, V, C, h, w), at one timestep or one a view, to their prediction.

        If `fast`, few steps run the unconditional half. The others add the last difference between the halves.
        """
        count = (len(self.text) > len(self.layout)) * math.ceil(steps * (_FAST_SHARE if fast else 1))
        guided_steps, denoiser = {number * steps // count for number in range(count)}, cache(self._denoiser)
        difference: Tensor | float = 0

        def predict(index: int, sample: Tensor, times: Tensor) -> Tensor:
            nonlocal difference
            guided = index in guided_steps
            rows, times = sample.flatten(0, 1).repeat(1 + guided, 1, 1, 1), times.flatten()
            both = denoiser(guided)(rows, times.repeat(1 + guided) if len(times) > 1 else times).view(-1, *sample.shape)
            difference = both[1] - both[0] if guided else difference
            return both[-1] + (self.scale - 1) * difference

        return predict

    def _denoiser(self, guided: bool) -> Denoiser:
        halves = Layout.join([self.layout.unconditional(self.zero_map), self.layout]) if guided else self.layout
        frames = 1 if self.keyframes is None else len(self.keyframes)
        conditioning = self.controlnet.encode(halves, self.text[-len(halves) :], frames)
        scales = self._residual_scales(guided, len(conditioning.hint))
        return Denoiser(self.unet, self.controlnet, conditioning, self.keyframes, scales, self.held, self.graphs)

    def _residual_scales(self, guided: bool, rows: int) -> Tensor | None:
        """(residuals, rows, 1, 1, 1) factors, or None if they are all 1."""
        if self.residual_scale == 1 and not self.guess_mode:
            return None
        weights = torch.logspace(-self.guess_mode, 0, len(self.controlnet.output_convs))
        scales = self.residual_scale * weights[:, None].repeat(1, rows)
        if self.guess_mode and guided:
            scales[:, : rows // 2] = 0
        return scales[..., None, None, None].to(self.text.device, self.unet.dtype)
