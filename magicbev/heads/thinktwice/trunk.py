"""What the student and its teacher have alike: a BEV becomes a vector, and that a coarse plan."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Beta

from magicbev.heads.layers.transformer import mlp
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.inputs import SPEED, STATE_WIDTH
from magicbev.scene.perception import PLAN_STEPS, STEP


class Stage(NamedTuple):
    """One stage's answer, and the features that it hands on."""

    waypoints: Tensor
    """(B, 6, 2) metres."""
    controls: Tensor
    """(B, 6, 4) from now on. For the pedal and the steer, the logit of a Beta's mean, and then how sharp each is."""
    bev: Tensor
    summary: Tensor
    futures: Tensor | None = None
    """(B, 6, C, y, x) the BEVs that were imagined to follow from the stage before."""

    @property
    def actions(self) -> Tensor:
        """(B, 6, 4) as the next stage is told of them, which is without a gradient."""
        return torch.cat([self.waypoints / SPEED, 4 * self.controls[..., :2].sigmoid() - 2], dim=-1).detach()

    @property
    def betas(self) -> Beta:
        """Over each control's range, taken from 0 to 1."""
        means, sharpness = self.controls[..., :2].sigmoid().clamp(1e-3, 1 - 1e-3), self.controls[..., 2:]
        total = 2 + (6 * (sharpness - 1).sigmoid()).exp()
        return Beta(means * total, (1 - means) * total, validate_args=False)


class Excitation(nn.Module):
    """Squeeze and excitation, with a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = mlp(width, width, width)

    def forward(self, features: Tensor) -> Tensor:
        pooled = (features.mean(dim=(2, 3)) + features.amax(dim=(2, 3))) / 2
        return features * (1 + self.gate(pooled).sigmoid()[..., None, None])


class Flattener(nn.Sequential):
    """(B, width) from a BEV."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        widths, side = (config.bev_width, 2 * config.bev_width, 2 * config.bev_width), config.cells // 4
        super().__init__()
        for inputs, width in pairwise(widths):
            self.extend([nn.Conv2d(inputs, width, 3, 2, 1), nn.ReLU(inplace=True)])
            side = (side + 1) // 2
        self.extend([nn.Flatten(), nn.Linear(widths[-1] * side**2, config.width), nn.LayerNorm(config.width)])


class CoarseHead(nn.Module):
    """Two trunks over the summary and the state: one for waypoints and one for controls."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        width = config.width
        self.flatten, self.state = Flattener(config), mlp(STATE_WIDTH, width, width, activate_last=True)
        self.trunks = nn.ModuleList(mlp(2 * width, 2 * width, width, activate_last=True) for _ in range(2))
        self.waypoints, self.controls = nn.Linear(width, 2 * PLAN_STEPS), nn.Linear(width, 4 * PLAN_STEPS)
        self.values, self.speed = nn.ModuleList(nn.Linear(width, 1) for _ in range(2)), mlp(width, width // 2, 1)

    def forward(self, bev: Tensor, state: Tensor) -> tuple[Stage, Tensor, Tensor]:
        """The first stage, the state's embedding, and (B, 3) each trunk's value and the speed that the BEV shows."""
        summary, embedded = self.flatten(bev), self.state(state)
        trunks = [trunk(torch.cat([summary, embedded], dim=1)) for trunk in self.trunks]
        steady = state[:, None, :1] * SPEED * STEP * torch.eye(2, device=state.device)[0]
        waypoints = (steady + self.waypoints(trunks[0]).float().unflatten(1, (-1, 2))).cumsum(dim=1)
        controls = self.controls(trunks[1]).float().unflatten(1, (-1, 4))
        extras = [*(value(trunk) for value, trunk in zip(self.values, trunks, strict=True)), self.speed(summary)]
        return Stage(waypoints, controls, bev, summary), embedded, torch.cat(extras, dim=1).float()
