"""Classifier-free guidance: one batch of an unconditional and a conditional half, and the step beyond the second."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.denoiser import Denoiser
from magicbev.generator.layout import Layout
from magicbev.generator.unet import MultiViewUNet


@dataclass(frozen=True, eq=False)
class Guidance:
    """All that steers one call. The fields are the pipeline's arguments, and `Denoiser`'s."""

    unet: MultiViewUNet
    controlnet: BevControlNet
    layout: Layout
    text: Tensor
    """(B, T, C), after as many negative ones if any step is guided."""
    scale: float
    zero_map: bool
    residual_scale: float
    guess_mode: bool
    keyframes: Tensor | None
    held: int
    graphs: bool

    def predictor(self, guided: bool) -> Callable[[Tensor, Tensor], Tensor]:
        """From samples (B, V, C, h, w), at one timestep or one a view, to the prediction for them."""
        halves = Layout.join([self.layout.unconditional(self.zero_map), self.layout]) if guided else self.layout
        frames = 1 if self.keyframes is None else len(self.keyframes)
        conditioning = self.controlnet.encode(halves, self.text[-len(halves) :], frames)
        scales = self._residual_scales(guided, len(conditioning.hint))
        denoiser = Denoiser(self.unet, self.controlnet, conditioning, self.keyframes, scales, self.held, self.graphs)

        def predict(sample: Tensor, times: Tensor) -> Tensor:
            rows, times = sample.flatten(0, 1).repeat(1 + guided, 1, 1, 1), times.flatten()
            both = denoiser(rows, times.repeat(1 + guided) if len(times) > 1 else times).view(-1, *sample.shape)
            return both[0].lerp(both[1], self.scale) if guided else both[0]

        return predict

    def _residual_scales(self, guided: bool, rows: int) -> Tensor | None:
        """(residuals, rows, 1, 1, 1) factors, or None if they are all 1."""
        if self.residual_scale == 1 and not self.guess_mode:
            return None
        weights = torch.logspace(-self.guess_mode, 0, len(self.controlnet.output_convs))
        scales = self.residual_scale * weights[:, None].repeat(1, rows)
        if self.guess_mode and guided:
            scales[:, : rows // 2] = 0
        return scales[..., None, None, None].to(self.text.device, self.unet.dtype)
