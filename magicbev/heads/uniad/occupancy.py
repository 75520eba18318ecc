"""OccFormer: a coarse grid is rolled forward while it attends to the vehicles, and each vehicle reads its own mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.bevformer.encoder import resampled
from magicbev.heads.layers.blocks import NORMS, ConvBlock, Norm, upsampled
from magicbev.heads.layers.deformable import as_image, as_tokens, cell_centres
from magicbev.heads.layers.transformer import Attention, Layer, mlp
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.motion import Forecast, turned
from magicbev.heads.uniad.tracker import Detections
from magicbev.scene.classes import VEHICLES
from magicbev.scene.perception import CELLS, MAP_REACH, OCCUPANCY_CELL, OCCUPANCY_STEPS

_LEAST_INTEREST, _LEAST_CHANCE = 0.3, 0.1


class Halving(nn.Module):
    """A bottleneck with a stride of 2, beside a pooled shortcut."""

    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        half = width // 2
        self.main = nn.Sequential(
            ConvBlock(width, half, norm, 1), ConvBlock(half, half, norm), ConvBlock(half, width, norm, 1)
        )
        self.main.get_submodule("1.conv").stride = (2, 2)  # type: ignore[assignment]
        self.shortcut = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(width, width, 1, bias=False), norm(width))

    def forward(self, features: Tensor) -> Tensor:
        return self.main(features) + self.shortcut(features)


class Doubling(nn.Module):
    """Twice the size, with a shortcut from the coarse state."""

    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.main = nn.Sequential(
            ConvBlock(width, width // 2, norm), nn.Conv2d(width // 2, width, 1, bias=False), norm(width)
        )
        self.shortcut = nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        size = [2 * side for side in features.shape[2:]]
        return self.main(upsampled(features, size)) + functional.interpolate(self.shortcut(state), size)


class OccupancyForecaster(nn.Module):
    """Of V vehicles, for the present and four steps."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        # One scene's statistics, on which batch norms would train, are not the data's.
        self.side, width, norm = config.occupancy_cells, config.width, NORMS["batch" if config.accidents else "group"]
        steps = range(OCCUPANCY_STEPS)
        self.fuse_modes = mlp(width, width, norms=True, activate_last=True)
        self.fuse = mlp(3 * width, 2 * width, width, norms=True)
        self.stem = nn.Sequential(*(ConvBlock(width, width, norm) for _ in range(3)), nn.Conv2d(width, width, 1))
        self.reduce = nn.Sequential(Halving(width, norm), Halving(width, norm))
        self.down = nn.ModuleList(Halving(width, norm) for _ in steps)
        self.at_step = nn.ModuleList(mlp(width, width, width) for _ in steps)
        self.interest, self.to_mask = (mlp(width, width, width, width) for _ in range(2))
        self.layers = nn.ModuleList(
            Layer(config, Attention(config), Attention(config), expansion=config.occupancy_expansion) for _ in steps
        )
        self.up = nn.ModuleList(
            nn.Sequential(
                nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(width, width, 1, bias=False), norm(width)
            )
            for _ in steps
        )
        self.decoder = nn.ModuleList(Doubling(width, norm) for _ in range(2))
        self.has_prior = config.velocity_prior
        for zero in self.to_mask[-1].parameters() if self.has_prior else ():
            nn.init.zeros_(zero)

    def forward(
        self, bev: Tensor, agents: Detections, forecast: Forecast, rows: Tensor, first_step: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Logits (V, steps, y, x) of these agents from `first_step` on, and the coarse ones that steer attention."""
        parts = (
            self.fuse_modes(forecast.tokens[rows]).amax(dim=1),
            agents.embeddings[rows],
            forecast.position[rows].detach(),
        )
        queries, prior = self.fuse(torch.cat(parts, dim=1)), bev.new_zeros(len(rows), OCCUPANCY_STEPS, 1, 1)
        if self.has_prior:
            likeliest = forecast.paths[-1][rows, forecast.log_chances[-1][rows].argmax(dim=1)]
            prior = _outlines(agents.codes[rows].detach(), likeliest[..., :2].detach(), self.side)
        places = (2 * cell_centres(self.side, bev.device) - 1) * (CELLS * OCCUPANCY_CELL / 2 / MAP_REACH)
        state, fine, coarse = self.reduce(self.stem(as_image(resampled(bev, places)))), [], []
        for step, layer in enumerate(self.layers):
            cells, vehicles = as_tokens(self.down[step](state)), self.at_step[step](queries)
            interest = self.interest(vehicles)
            logits = as_image(cells @ interest.T)
            coarse.append((logits + functional.adaptive_max_pool2d(prior[:, step], logits.shape[-1]))[0])
            allowed = coarse[-1].flatten(1).T.sigmoid() >= _LEAST_INTEREST
            cells = layer(cells, {}, {"memory": vehicles, "allowed": allowed | ~allowed.any(dim=1, keepdim=True)})
            state = state + self.up[step](as_image(cells))
            if step >= first_step:
                features = self.decoder[1](self.decoder[0](state, state).relu(), state)
                fine.append(as_image(as_tokens(features) @ self.to_mask(interest).T)[0] + prior[:, step])
        return torch.stack(fine, dim=1).float(), torch.stack(coarse, dim=1).float()


def _outlines(codes: Tensor, paths: Tensor, side: int) -> Tensor:
    """Logits (V, steps, y, x) of an ellipse of each box's size, carried along its path."""
    centres = codes[:, None, :2] + functional.pad(paths[:, : OCCUPANCY_STEPS - 1], (0, 0, 1, 0))
    apart = (cell_centres(side, codes.device) - 0.5) * CELLS * OCCUPANCY_CELL - centres[:, :, None]
    own = turned(apart, -torch.atan2(codes[:, 6], codes[:, 7])[:, None, None])
    radii = codes[:, None, None, 3:5].exp() / 2 + 0.3 * CELLS * OCCUPANCY_CELL / side
    return (4 - 5 * (own / radii).norm(dim=-1)).clamp(min=-10).unflatten(2, (side, side))


def instances(logits: Tensor, scores: Tensor) -> Tensor:
    """(steps, 200, 200) from the vehicles' logits and their tracks' scores: 0, or the vehicle's number from 1."""
    logits = functional.interpolate(logits, (CELLS, CELLS), mode="bilinear")
    chances, owners = (logits.sigmoid_() * scores[:, None, None, None]).max(dim=0)
    owners = (owners + 1) * (chances > _LEAST_CHANCE)
    return (torch.bincount(owners.flatten()).gt(0).index_fill(0, owners.new_zeros(1), False).cumsum(0))[owners]


def vehicle_rows(labels: Tensor) -> Tensor:
    """The rows of the agents that are vehicles, without the ego car."""
    return torch.isin(labels[:-1], labels.new_tensor(VEHICLES)).nonzero()[:, 0]
