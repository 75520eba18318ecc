"""Latents that are known beforehand, and the ways in which they steer the rest: given views, earlier frames, edits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from magicbev.errors import InputError
from magicbev.generator.sampling import Stepper


class Given:
    """The denoising loop's four hooks. This base has nothing to give."""

    held = 0
    """How many of the first scenes are shown the same at every step."""

    @staticmethod
    def of(
        latents: Tensor | None,
        where: Sequence[Sequence[int]] | Tensor,
        noise: Tensor,
        stepper: Stepper,
        held_at: int | None,
        renoise: bool,
    ) -> "Given":
        """From latents (B, V, C, h, w) like `noise`, and each scene's given views or a mask (B, V, h, w) of cells."""
        if latents is None and not len(where):
            return Given()
        scenes, views, _, *size = noise.shape
        if isinstance(where, Tensor):
            fits, held_at = where.shape == (scenes, views, *size), None
        else:
            fits = len(where) == scenes and all(0 <= view < views for own in where for view in own)
            where = torch.tensor([[view in own for view in range(views)] for own in where])[..., None, None]
        if latents is None or latents.shape != noise.shape or not fits:
            raise InputError(f"Give given_latents of shape {tuple(noise.shape)}, and a list of given_views a scene.")
        held = int(where.flatten(1).all(dim=1).cumprod(dim=0).sum())
        known = latents.to(noise), where.to(noise.device, torch.bool)[:, :, None], noise, stepper
        return (
            _Steering(*known) if not renoise else _Renoised(*known) if held_at is None else _Held(*known, held_at, held)
        )

    def before_step(self, index: int, latents: Tensor) -> Tensor:
        """The latents that step `index` starts from."""
        return latents

    def in_input(self, sample: Tensor, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """What the networks are shown, and its timestep: one, or one for each view."""
        return sample, timestep

    def in_prediction(self, index: int, prediction: Tensor) -> Tensor:
        """The prediction that step `index` goes by."""
        return prediction

    def in_result(self, latents: Tensor) -> Tensor:
        """The final latents."""
        return latents


class _Renoised(Given):
    """Put back before each step, noised to its level. This works with any weights."""

    def __init__(self, latents: Tensor, mask: Tensor, noise: Tensor, stepper: Stepper) -> None:
        self._latents, self._mask, self._noise, self._levels = latents, mask, noise, stepper.noise_levels().to(noise)
        self._kind = stepper.scheduler.config.prediction_type

    def before_step(self, index: int, latents: Tensor) -> Tensor:
        signal, noise = self._levels[index]
        return torch.where(self._mask, signal * self._latents + noise * self._noise, latents)


class _Steering(_Renoised):
    """Noised once, and then led back by what a perfect model would predict."""

    def before_step(self, index: int, latents: Tensor) -> Tensor:
        return latents if index else super().before_step(0, latents)

    def in_prediction(self, index: int, prediction: Tensor) -> Tensor:
        signal, noise = self._levels[index] / self._levels[index].norm()
        exact = {"epsilon": self._noise, "v_prediction": signal * self._noise - noise * self._latents}
        return torch.where(self._mask, exact.get(self._kind, self._latents), prediction)


class _Held(Given):
    """Shown almost clean from the first step on, when colours are decided, to weights that were trained so."""

    def __init__(
        self, latents: Tensor, mask: Tensor, noise: Tensor, stepper: Stepper, timestep: int, held: int
    ) -> None:
        signal = float(stepper.scheduler.alphas_cumprod[timestep])
        self._latents, self._mask, self._timestep, self.held = latents, mask, timestep, held
        self._shown = signal**0.5 * latents + (1 - signal) ** 0.5 * noise

    def in_input(self, sample: Tensor, timestep: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(self._mask, self._shown, sample), torch.where(self._mask, self._timestep, timestep)

    def in_result(self, latents: Tensor) -> Tensor:
        return torch.where(self._mask, self._latents, latents)
