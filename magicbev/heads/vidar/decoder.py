"""The future decoder: the next step's BEV, from this one's and the car's motion."""

import numpy as np
import torch
from torch import Tensor, nn

from magicbev.heads.bevformer.config import LOW, SPAN
from magicbev.heads.bevformer.encoder import GridPositions, motion_embedding, resampled
from magicbev.heads.layers.deformable import DeformableAttention, cell_centres
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Layer
from magicbev.heads.vidar.config import ViDARConfig
from magicbev.scene import frames


class FutureDecoder(nn.Module):
    """Each layer attends among the new cells, and then to where they were in the step before."""

    def __init__(self, config: ViDARConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        # Over a lifting encoder, the queries start as the BEV before, where the published ones are learned.
        self.query_embedding = None if config.bevdet else nn.Embedding(config.cells**2, width)
        self.position_embedding, self.motion = GridPositions(config), motion_embedding(4, width)
        self.memory_embedding = nn.Parameter(torch.zeros(1, width))
        self.layers = nn.ModuleList(
            Layer(config, DeformableAttention(config), DeformableAttention(config))
            for _ in range(config.decoder_layers)
        )

    def forward(self, bev: Tensor, poses: np.ndarray, ego_from_bev: np.ndarray) -> Tensor:
        """`poses` (2, 4, 4) are the car's at the step before and at this one."""
        relative = np.linalg.inv(poses[0] @ ego_from_bev) @ poses[1] @ ego_from_bev
        if self.config.convention == "magicbev":
            motion = np.r_[relative[:3, 3] / 2, 8 * frames.heading(relative)]
        else:  # a turn in degrees that jumps by 360
            motion = np.r_[relative[:3, 3], np.diff(np.degrees(frames.heading(poses)) % 360)]
        centres, like = cell_centres(self.config.cells, bev.device), self.memory_embedding
        matrix, offset = (sent(a, bev.device) for a in (relative[:2, :2], relative[:2, 2:].sum(axis=1)))
        references = (((centres.double() * SPAN[0] + LOW[0]) @ matrix.T + offset - LOW[0]) / SPAN[0]).float()

        tokens, position = self.motion(sent(motion, like)), self.position_embedding()
        if self.query_embedding is None:
            tokens = 0.1 * tokens + resampled(bev, 2 * references - 1)
        else:
            tokens = tokens + self.query_embedding.weight
        before = {"references": references, "position": position, "memory": bev + self.memory_embedding}
        for layer in self.layers:
            tokens = layer(tokens, {"references": centres, "position": position}, before)
        return tokens
