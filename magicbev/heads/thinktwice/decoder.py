"""A decoder layer: Look, Prediction and Refinement."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.layers.transformer import mlp
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.encoder import Encoded
from magicbev.heads.thinktwice.inputs import SPEED
from magicbev.heads.thinktwice.look import PLACES, BevLook, CameraLook, anchors
from magicbev.heads.thinktwice.trunk import Stage
from magicbev.scene.perception import PLAN_STEPS


class Conditioned(nn.Module):
    """Two convolutions of a BEV, with a vector copied to every cell."""

    def __init__(self, width: int, vector: int, outputs: int) -> None:
        super().__init__()
        self.first, self.vector = nn.Conv2d(width, width, 3, padding=1), nn.Linear(vector, width, bias=False)
        self.second = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, bev: Tensor, vector: Tensor) -> Tensor:
        return self.second((self.first(bev) + self.vector(vector)[..., None, None]).relu_())


class SpatialGru(nn.Module):
    """Prediction: the BEV after each action, in that moment's ego frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates, self.candidate = Conditioned(width, 4, 2 * width), Conditioned(width, 4, width)
        self.output = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, bev: Tensor, actions: Tensor) -> Tensor:
        states = []
        for action in actions.unbind(dim=1):
            update, reset = self.gates(bev, action).sigmoid().chunk(2, dim=1)
            states.append(bev := bev + update * (self.candidate((1 - reset) * bev, action) - bev))
        return self.output(torch.stack(states, dim=1).flatten(0, 1)).unflatten(0, actions.shape[:2])


class DecoderLayer(nn.Module):
    """Makes one stage of the one before."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        width = config.width
        self.place_embedding = nn.Parameter(0.1 * torch.randn(PLACES, width))
        self.action, self.situation = nn.Linear(4, width), nn.Linear(2 * width, width)
        self.cameras, self.bev, self.imagine = CameraLook(config), BevLook(config), SpatialGru(config.bev_width)
        self.anchors = nn.Linear((PLACES - PLAN_STEPS) * width, width)
        self.think = mlp(4 * width, width, width, norms=True, activate_last=True)
        self.new_summary = mlp((PLAN_STEPS + 1) * width, width, width)
        self.new_bev = Conditioned(config.bev_width, width, config.bev_width)
        self.waypoints, self.controls = (mlp(2 * width + 4, width, outputs, norms=True) for outputs in (2, 4))
        for last in (self.waypoints[-1], self.controls[-1], self.new_bev.second):
            last.get_parameter("weight").data *= 0.1

    def forward(
        self, before: Stage, encoded: Encoded, state: Tensor, embedded: Tensor, flatten: nn.Module, parts: Tensor
    ) -> Stage:
        """`parts` (B, 2) is 1 where a sample has Look, and Prediction, and 0 where it goes without."""
        actions, looks, predicts = before.actions, parts[:, None, :1], parts[:, None, 1:]
        places = torch.cat([before.waypoints.detach(), anchors(state)], dim=1)
        told = torch.cat([actions, functional.pad(places[:, PLAN_STEPS:] / SPEED, (0, 2))], dim=1)
        situation = self.situation(torch.cat([before.summary, embedded], dim=1))
        context = self.action(told) + self.place_embedding + situation[:, None]

        seen = [self.cameras(places, context, encoded.cameras), self.bev(places, context, encoded.fine)]
        along, around = (looks * torch.cat([_normed(each) for each in seen], dim=-1)).tensor_split([PLAN_STEPS], dim=1)
        around = _normed(self.anchors(around.flatten(1)))[:, None].expand_as(along)

        futures = self.imagine(before.bev, actions) + (0 if before.futures is None else before.futures)
        foreseen = predicts * flatten(futures.flatten(0, 1)).unflatten(0, actions.shape[:2])

        thoughts = self.think(torch.cat([foreseen, along, around, _normed(context[:, :PLAN_STEPS])], dim=-1))
        summary = before.summary + self.new_summary(torch.cat([before.summary, thoughts.flatten(1)], dim=1))
        each = torch.cat([thoughts, summary[:, None].expand_as(thoughts), actions], dim=-1)
        waypoints = before.waypoints.detach() + self.waypoints(each).float().cumsum(dim=1)
        controls = before.controls.detach() + self.controls(each).float()
        return Stage(waypoints, controls, before.bev + self.new_bev(before.bev, summary), summary, futures)


def _normed(features: Tensor) -> Tensor:
    """Each part by itself. Under one norm the largest grows until it drowns the rest, and the layer does nothing."""
    return functional.layer_norm(features, features.shape[-1:])
