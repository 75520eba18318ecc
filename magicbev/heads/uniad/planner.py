"""The planner: the ego car's query, with the command, reads the BEV. An optimiser then steers clear of vehicles."""

import numpy as np
import torch
from torch import Tensor, nn

from magicbev.heads.bevformer.shots import Ego
from magicbev.heads.layers.deformable import as_image, as_tokens
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Attention, Layer, mlp
from magicbev.heads.uniad.config import UniADConfig
from magicbev.scene.perception import CELLS, COMMANDS, OCCUPANCY_CELL, PLAN_STEPS, STEP

_REACH, _REPULSION, _RATE, _MOST_STEPS = 5.0, 5 / 2.507, 0.01, 20_000


class Planner(nn.Module):
    """A plan is (6, 2): how far the car has moved after each step, in the BEV's frame."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        width = config.width
        self.command_embedding, self.position_embedding = nn.Embedding(len(COMMANDS), width), nn.Embedding(1, width)
        self.status = mlp(9, width, width) if config.velocity_prior else None
        self.fuse = mlp(3 * width, width, norms=True, activate_last=True)
        self.adapter = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(width, width // 2, 3, padding=1), nn.ReLU(True), nn.Conv2d(width // 2, width, 1)
                )
                for _ in range(3)
            )
        )
        self.layers = nn.ModuleList(
            Layer(config, Attention(config), Attention(config)) for _ in range(config.plan_layers)
        )
        self.steps = mlp(width, width, 2 * PLAN_STEPS)

    def forward(self, placed_bev: Tensor, modes: Tensor, embedding: Tensor, command: str, ego: Ego) -> Tensor:
        told = self.command_embedding.weight[COMMANDS.index(command)]
        query = self.fuse(torch.cat(torch.broadcast_tensors(modes, embedding.detach(), told), dim=1)).amax(dim=0)
        query, memory = (
            query + self.position_embedding.weight,
            placed_bev + as_tokens(self.adapter(as_image(placed_bev))),
        )
        query = query if self.status is None else query + 4 * self.status(sent(ego.status, told))
        for layer in self.layers:
            query = layer(query, {}, {"memory": memory})
        steps = self.steps(query).float().view(PLAN_STEPS, 2)
        return (steps if self.status is None else 0.3 * steps + STEP * sent(ego.velocity, steps)).cumsum(dim=0)


def avoid_collisions(plan: np.ndarray, occupied: np.ndarray, truncate: bool) -> np.ndarray:
    """The plan with each waypoint pushed off the cells near it, of `occupied` (4, 200, 200) from the first step on.

    The published optimiser will `truncate` each cell's place to whole metres.
    """
    result = np.array(plan, float)
    for step, (start, point) in enumerate(zip(plan, result, strict=True)):
        cells = (np.argwhere(occupied[min(step, len(occupied) - 1)])[:, ::-1] + 0.5 - CELLS / 2) * OCCUPANCY_CELL
        cells = np.trunc(cells) if truncate else cells
        cells = cells[np.linalg.norm(cells - start, axis=1) < _REACH]
        # Plain descent, because the cost has several minima and the one below the start is wanted.
        for _ in range(_MOST_STEPS):
            away = point - cells
            slope = 2 * (point - start) - _REPULSION * np.exp(-0.5 * (away * away).sum(axis=1)) @ away
            if slope @ slope < 1e-11:
                break
            point -= _RATE * slope
    return result
