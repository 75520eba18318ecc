"""Our addition for small models: what moves is found in the present BEV, and carried along at its own velocity.

ViDAR's decoder has to learn that from the rays alone, of which few hit anything that moves.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.bevformer.config import LOW, SPAN
from magicbev.heads.layers.deformable import as_image, as_tokens, cell_centres
from magicbev.heads.layers.transfer import sent
from magicbev.heads.vidar.config import ViDARConfig
from magicbev.scene import Boxes

_SPEED, _RARE = 5.0, -4.0


class Movers(nn.Module):
    """A `flow` is (N, 3): for each cell, the logit that it moves, and its metres a second along the BEV's axes."""

    def __init__(self, config: ViDARConfig) -> None:
        super().__init__()
        self.side, width = config.cells, config.width
        self.find = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 3, 1),
        )
        self.leave, self.cargo = nn.Linear(width, width), nn.Linear(width, width // 4)
        self.arrive = nn.Sequential(
            nn.Conv2d(width // 4 + 2, width // 2, 5, padding=2), nn.ReLU(inplace=True), nn.Conv2d(width // 2, width, 1)
        )

    def forward(self, bev: Tensor) -> Tensor:
        flow = as_tokens(self.find(as_image(bev))).float()
        return torch.cat([flow[:, :1] + _RARE, flow[:, 1:] * _SPEED], dim=1)

    def left_behind(self, bev: Tensor, flow: Tensor) -> Tensor:
        """The BEV without what moves, for the decoder."""
        return bev + flow[:, :1].sigmoid().detach() * self.leave(bev)

    def carried(self, bev: Tensor, flow: Tensor, later_from_now: np.ndarray, seconds: float) -> Tensor:
        """What to add to the BEV of a later step."""
        matrix, flow = sent(later_from_now, flow), flow.detach()
        metres = cell_centres(self.side, bev.device) * SPAN[0] + LOW[0] + flow[:, 1:] * seconds
        places = ((metres @ matrix[:2, :2].T + matrix[:2, 3] - LOW[0]) / SPAN[0] * self.side - 0.5)[:, None]
        cells = places.floor() + sent([[0, 0], [0, 1], [1, 0], [1, 1]], places)
        shares = (1 - (places - cells).abs()).prod(dim=-1) * ((cells >= 0) & (cells < self.side)).all(dim=-1)
        columns, rows = cells.clamp(0, self.side - 1).long().flatten(0, 1).T
        cargo = functional.pad(functional.pad(self.cargo(bev).float(), (0, 1), value=seconds), (0, 1), value=1)
        loads = (cargo * flow[:, :1].sigmoid())[:, None] * shares[..., None]
        sums = torch.zeros_like(cargo).index_add(0, rows * self.side + columns, loads.flatten(0, 1))
        return as_tokens(self.arrive(as_image(sums / sums[:, -1:].clamp(min=1))))


def true_flow(boxes: Boxes, side: int) -> np.ndarray:
    """(N, 3) one and the velocity for cells that these moving boxes, in the BEV's frame, touch; zeros for the rest."""
    centres, flow = cell_centres(side, torch.device("cpu")).numpy() * SPAN[0] + LOW[0], np.zeros((side**2, 3))
    for row, rotation in enumerate(boxes.rotations):
        local = (centres - boxes.centers[row, :2]) @ rotation[:2, :2]
        flow[(np.abs(local) < (boxes.sizes[row, :2] + SPAN[0] / side) / 2).all(axis=1)] = 1, *boxes.velocities[row]
    return flow


def flow_losses(flow: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Against `true_flow`, for each cell that moves."""
    moves = truth[:, 0]
    found = functional.binary_cross_entropy_with_logits(flow[:, 0], moves, 1 + moves, reduction="sum")
    apart = functional.smooth_l1_loss(flow[:, 1:], truth[:, 1:], reduction="none", beta=0.5).sum(dim=1)
    count = moves.sum().clamp(min=30)
    return {"movers": 0.5 * found / count, "velocity": 0.5 * (apart * moves).sum() / count}
