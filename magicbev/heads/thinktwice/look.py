"""Look: what the cameras and the BEV show where the plan leads, and at some anchors."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.layers.deformable import DeformableAttention, weighted_readings
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import mlp
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.encoder import Cameras
from magicbev.heads.thinktwice.inputs import SPEED
from magicbev.scene.perception import PLAN_STEPS

_AROUND, _ALONG = ((5.0, 0.0), (0.0, -5.0), (0.0, 5.0), (-5.0, 0.0)), (8.0, 12.0, 16.0, 20.0, 25.0, 30.0)
PLACES = PLAN_STEPS + len(_AROUND) + len(_ALONG)
_SPACING, _NEAR = 1.3, 0.1


def anchors(state: Tensor) -> Tensor:
    """(B, 10, 2): the original's four around the car, and six along the arc through the target point.

    A car that stands has all its waypoints under itself, and would otherwise not see the way clear.
    """
    x, y = (state[:, 1:3] * SPEED).T[..., None]
    metres = sent(_ALONG, state)
    half_turns = metres * y / (x.square() + y.square()).clamp(min=1)
    headings = torch.stack([half_turns.cos(), half_turns.sin()], dim=-1)
    chords = (metres * torch.sinc(half_turns / torch.pi))[..., None] * headings
    return torch.cat([sent(_AROUND, state).expand(len(state), -1, -1), chords], 1)


class CameraLook(nn.Module):
    """Each place is raised to several heights, and each such point attends in the camera that sees it best."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        self.heights, width, features = config.look_heights, config.width, config.bevdet.bev_width
        self.query = nn.Sequential(nn.LayerNorm(width + features + 1), *mlp(width + features + 1, width, width))
        sizes = SimpleNamespace(width=features, heads=config.heads, dropout=0.0)
        self.attention = DeformableAttention(sizes, 1, config.look_points, query_width=width)
        self.output = mlp(features + width, width, width // 2)

    def forward(self, places: Tensor, context: Tensor, cameras: Cameras) -> Tensor:
        """(B, P, width / 2) for places (B, P, 2) and their context (B, P, width): the mean of the points in sight."""
        (images, rows, columns, _), memory = cameras.features.shape, cameras.features.flatten(0, 2)
        heights = sent([(height, 1.0) for height in self.heights], places.device).float()
        points = torch.cat(torch.broadcast_tensors(places[:, :, None], heights), dim=-1)
        projected = (cameras.place_from_ego[:, None, None] * points[..., None, None, :]).sum(dim=-1)
        spots = projected[..., :2] / projected[..., 2:].clamp(min=_NEAR)
        in_sight = (projected[..., 2] > _NEAR) & ((spots > 0) & (spots < 1)).all(dim=-1)
        view = (spots[..., 0] - 0.5).abs().where(in_sight, 1).argmin(dim=-1)
        spots = spots.take_along_dim(view[..., None, None], dim=-2).view(-1, 1, 1, 1, 2)
        image, shapes = (view + cameras.firsts[:, None, None]).view(-1, 1, 1, 1), [(images * rows, columns)]

        def stacked(spots: Tensor) -> Tensor:
            """In all the images, one under the other."""
            down = (image + spots[..., 1].clamp(0.5 / rows, 1 - 0.5 / rows)) / images
            return torch.stack([spots[..., 0], down], dim=-1)

        sampled = weighted_readings(memory[:, None], shapes, stacked(spots), torch.ones_like(image))[:, 0]
        context = context[:, :, None].expand(-1, -1, len(heights), -1).flatten(0, 2)
        queries = self.query(torch.cat([context, sampled, points[..., 2:3].flatten(0, 2)], dim=1))
        offsets, weights = self.attention.aim(queries)
        spots = spots + torch.stack([offsets[..., 0] / columns, offsets[..., 1] / rows], dim=-1)
        read = self.attention.output(self.attention.read(memory, shapes, stacked(spots), weights))
        found, shown = self.output(torch.cat([read, queries], dim=1)), in_sight.any(dim=-1, keepdim=True)
        return (found.view(*view.shape, -1) * shown).sum(dim=2) / shown.sum(dim=2).clamp(min=1)


class BevLook(nn.Module):
    """Nine readings of the fine map around each place. It holds the LiDAR's features, where there are any."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        self.reach, self.centre, features = config.reach, config.reach - config.behind, config.encoder_widths[0]
        self.gate, self.output = nn.Linear(config.width, features), mlp(9 * features, config.width, config.width // 2)

    def forward(self, places: Tensor, context: Tensor, fine: Tensor) -> Tensor:
        """As `CameraLook`."""
        axis = _SPACING * torch.arange(-1, 2, device=places.device)
        grid = (places[:, :, None] + torch.cartesian_prod(axis - self.centre, axis)) / self.reach
        readings = functional.grid_sample(fine.float(), grid, align_corners=False).permute(0, 2, 3, 1)
        return self.output((readings * 2 * self.gate(context).sigmoid()[:, :, None]).flatten(2))
