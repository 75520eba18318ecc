"""The denoising loop's bookkeeping, worked out beforehand so that the loop never makes the host wait for the GPU."""

import inspect
from typing import Any

import torch
from diffusers import SchedulerMixin, UniPCMultistepScheduler
from torch import Tensor


class Stepper:
    """One run of any diffusers scheduler. Of `options`, the scheduler gets those that it takes.

    UniPC, the default, copies to the GPU and solves a system there at every step, and both wait. But its result is a
    fixed linear mix of the samples and predictions so far. So it is run once on the CPU to find that mix.
    """

    def __init__(self, scheduler: SchedulerMixin, steps: int, device: torch.device, **options: Any) -> None:
        self.scheduler, self._history = scheduler, torch.empty(0)
        self._options = {k: v for k, v in options.items() if k in inspect.signature(scheduler.step).parameters}
        is_linear = type(scheduler) is UniPCMultistepScheduler and not scheduler.config.thresholding
        self._mix = _mixing_weights(scheduler, steps).to(device) if is_linear else None
        scheduler.set_timesteps(steps, device=device)
        self.timesteps: Tensor = scheduler.timesteps

    def noise_levels(self) -> Tensor:
        """(steps, 2) the weights of the clean latent and of the noise in each step's sample."""
        clean, noise = torch.eye(2, device=self.timesteps.device)[:, None].expand(-1, len(self.timesteps), -1)
        return self.scheduler.add_noise(clean, noise, self.timesteps)

    def step(self, index: int, prediction: Tensor, sample: Tensor) -> Tensor:
        """The sample after step `index`."""
        if self._mix is None:
            return self.scheduler.step(prediction, self.timesteps[index], sample, **self._options)[0]
        if index == 0:
            self._history = self._mix.new_empty(self._mix.shape[1], sample.numel())
        known = 2 * index + 2
        self._history[known - 2 : known] = torch.stack([sample, prediction]).flatten(1)
        # Not a matrix product, which TF32 or autocast would round.
        return (self._mix[index, :known, None] * self._history[:known]).sum(dim=0).view(sample.shape).to(sample.dtype)


def _mixing_weights(scheduler: UniPCMultistepScheduler, steps: int) -> Tensor:
    """(steps, 2 * steps): each step's result as a mix of sample 0, prediction 0, sample 1, and so on."""
    scheduler.set_timesteps(steps)
    inputs = torch.eye(2 * len(scheduler.timesteps)).view(len(scheduler.timesteps), 2, 1, -1)
    pairs = zip(scheduler.timesteps, inputs, strict=True)
    return torch.cat([scheduler.step(prediction, timestep, sample)[0] for timestep, (sample, prediction) in pairs])
