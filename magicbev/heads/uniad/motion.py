"""MotionFormer: six paths for each agent, from its anchors, the other agents, the map, and the BEV at each goal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from magicbev.heads.bevformer.config import LOW, SPAN
from magicbev.heads.layers.deformable import DeformableAttention
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Attention, Layer, mlp, sine_positions
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.mapper import MapQueries
from magicbev.heads.uniad.tracker import Detections
from magicbev.scene.perception import PATH_STEPS, STEP

MODES = 6
GROUPS = (0, 0, 0, 0, 0, 3, 1, 1, 2, 3)
"""Each class's anchors: those of vehicles, cycles, pedestrians or things that stay put."""


class GoalAttention(DeformableAttention):
    """Reads the BEV around a goal, once for each step."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__(config, PATH_STEPS)
        self.side = config.cells
        self.output = mlp(PATH_STEPS * config.width, config.width, norms=True, activate_last=True)

    def forward(self, tokens: Tensor, references: Tensor, position: Tensor, memory: Tensor) -> Tensor:  # type: ignore[override]
        offsets, weights = self.aim((tokens + position).flatten(0, 1), by_map=True)
        places = references.flatten(0, 1)[:, None, None, None] + offsets / self.side
        by_step = (each.transpose(1, 2).flatten(0, 1)[:, :, None] for each in (places, weights))
        return self.output(self.read(memory, [(self.side, self.side)], *by_step).reshape(*tokens.shape[:2], -1))


@dataclass(frozen=True, eq=False)
class Forecast:
    """Of A agents, the ego car last."""

    tokens: Tensor
    """(A, 6, C)."""
    position: Tensor
    """(A, C)."""
    paths: list[Tensor]
    """Each layer's (A, 6, 12, 5): x and y from the present place, their inverse deviations, and their correlation."""
    log_chances: list[Tensor]


class MotionForecaster(nn.Module):
    """`anchors` (4, 6, 12, 2) are typical paths in an agent's own frame, with y ahead."""

    anchors: Tensor

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        self.config, width, layers = config, config.width, range(config.motion_layers)
        self.register_buffer("anchors", torch.zeros(len(set(GROUPS)), MODES, PATH_STEPS, 2))
        self.query_embedding = nn.Embedding(len(self.anchors) * MODES, width)
        self.place, self.own_goal, self.turned_goal, self.goal = (mlp(width, 2 * width, width) for _ in range(4))
        self.intention = Layer(config, Attention(config))
        self.among_agents, self.into_map = (
            nn.ModuleList(Layer(config, Attention(config), Attention(config)) for _ in layers) for _ in range(2)
        )
        self.at_goal = nn.ModuleList(Layer(config, GoalAttention(config)) for _ in layers)
        self.fuse_goals, self.fuse_static, self.fuse_in, self.fuse_out = (
            mlp(parts * width, 2 * width, width) for parts in (3, 2, 2, 4)
        )
        self.paths = nn.ModuleList(mlp(width, width, width, PATH_STEPS * 5) for _ in layers)
        self.chances = nn.ModuleList(mlp(width, width, width, 1, norms=True) for _ in layers)

    def forward(self, bev: Tensor, agents: Detections, velocities: Tensor, lines: MapQueries) -> Forecast:
        codes = agents.codes.detach()
        centres, groups = codes[:, None, :2], sent(GROUPS, codes.device)[agents.logits.argmax(dim=1)]
        turns, anchors = self.turns(codes), self.anchors[groups]
        ends, position = turned(anchors[:, :, -1], turns), self.place(self._waves(centres))
        own, aligned, placed = self._goals(anchors[:, :, -1], ends, centres)
        own = self.intention(own, {})
        static = own + aligned + self.query_embedding.weight.unflatten(0, (-1, MODES))[groups]
        others = agents.embeddings[:, None] + position

        tokens, paths, log_chances = torch.zeros_like(static), [], []
        for number in range(self.config.motion_layers):
            goals = self.fuse_static(_joined(static, self.fuse_goals(_joined(own, aligned, placed))))
            tokens = self.fuse_in(_joined(tokens, goals))
            references = (ends + centres - LOW[0]) / SPAN[0]
            answers = (
                self.among_agents[number](tokens + position, {}, {"memory": others[:, 0]}),
                self.into_map[number](tokens + position, {}, {"memory": lines.tokens + lines.position}),
                self.at_goal[number](tokens, {"references": references, "position": position, "memory": bev}),
            )
            tokens = self.fuse_out(_joined(*answers, others.expand_as(tokens)))
            steps, spreads, correlation = self.paths[number](tokens).float().unflatten(2, (-1, 5)).split([2, 2, 1], -1)
            if self.config.velocity_prior:
                steps = 0.2 * turned(steps, turns[:, None]) + STEP * velocities[:, None, None]
            paths.append(_joined(steps.cumsum(dim=2), spreads.clamp(max=20).exp(), correlation.tanh()))
            log_chances.append(self.chances[number](tokens).float()[..., 0].log_softmax(dim=1))
            ends = paths[-1][:, :, -1, :2].detach()
            own, aligned, placed = self._goals(turned(ends, -turns), ends, centres)
        return Forecast(tokens, position[:, 0], paths, log_chances)

    def turns(self, codes: Tensor) -> Tensor:
        """(A, 1) the angle from each agent's frame to the BEV's."""
        headings = torch.atan2(codes[:, 6:7], codes[:, 7:8])
        # The published weights have their anchors mirrored, and turned by a misspelt pi.
        return -headings - math.pi / 2 - 3.1415953 if self.config.accidents else headings - math.pi / 2

    def _goals(self, own: Tensor, aligned: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Embeddings of goals in the agent's frame, along the BEV's axes, and in the BEV."""
        waves = self._waves(own), self._waves(aligned), self._waves(aligned + centres)
        return self.own_goal(waves[0]), self.turned_goal(waves[1]), self.goal(waves[2])

    def _waves(self, metres: Tensor) -> Tensor:
        return sine_positions((metres - LOW[0]) / SPAN[0], self.config.width)


def turned(points: Tensor, angles: Tensor) -> Tensor:
    """Points (..., 2), anticlockwise."""
    (x, y), cos, sin = points.unbind(dim=-1), angles.cos(), angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)
