"""The encoder: a grid of queries attends to the frame before, and then to the cameras."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.bevformer.backbone import LiftingBackbone, ResNetPyramid
from magicbev.heads.bevformer.config import LOW, SPAN, BevFormerConfig
from magicbev.heads.bevformer.latent import LatentRendering
from magicbev.heads.bevformer.shots import Ego, Motion, Shot
from magicbev.heads.layers.blocks import NORMS, Stages, upsampled
from magicbev.heads.layers.deformable import DeformableAttention, Shapes, as_image, as_tokens, cell_centres
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Layer, mlp

_NEAR = 1e-5


@dataclass(frozen=True, eq=False)
class Seen:
    """What the backbone made of a frame's V images."""

    ego: Ego
    tokens: Tensor
    """(V, N, C) every level's features."""
    shapes: Shapes
    sights: list[tuple[Tensor, Tensor]]
    """For each camera, the n cells that it sees, and where in its image (n, 4, 2) their pillars' points are."""
    lifted: Tensor | None


@dataclass(frozen=True, eq=False)
class Past:
    """The frame before."""

    ego: Ego
    bev: Tensor | None


class TemporalAttention(DeformableAttention):
    """Reads two BEVs, the earlier and the present, and takes their mean."""

    def __init__(self, config: BevFormerConfig) -> None:
        super().__init__(config, 2, query_width=2 * config.width)
        self.side = config.cells

    def forward(  # type: ignore[override]
        self, tokens: Tensor, references: Tensor, position: Tensor, maps: tuple[Tensor, Tensor]
    ) -> Tensor:
        offsets, weights = self.aim(torch.cat([maps[0], tokens + position], dim=1), by_map=True)
        places = references[:, None, :, None] + offsets / self.side
        return self.output(self.read(torch.cat(maps), [(self.side, self.side)] * 2, places, weights) / 2)


class SpatialAttention(DeformableAttention):
    """Reads around a cell's pillar in each camera that sees it, and takes their mean."""

    def forward(self, tokens: Tensor, seen: Seen) -> Tensor:  # type: ignore[override]
        offsets, weights = self.aim(tokens)
        sides = sent(seen.shapes, tokens.device).flip(-1)[:, None]
        total, cameras = torch.zeros_like(tokens, dtype=torch.float32), weights.new_zeros(len(tokens), 1)
        for memory, (cells, pillars) in zip(seen.tokens, seen.sights, strict=True):
            places = pillars.repeat(1, self.layout[-1] // 4, 1)[:, None, None] + offsets.index_select(0, cells) / sides
            total.index_add_(0, cells, self.read(memory, seen.shapes, places, weights.index_select(0, cells)).float())
            cameras[cells] += 1
        return self.output(total / cameras.clamp(min=1))


class GridPositions(nn.Module):
    """A learned embedding of each column beside one of each row."""

    def __init__(self, config: BevFormerConfig) -> None:
        super().__init__()
        self.columns, self.rows = (nn.Embedding(config.cells, config.width // 2) for _ in range(2))
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self) -> Tensor:
        return torch.cat(torch.broadcast_tensors(self.columns.weight, self.rows.weight[:, None]), dim=-1).flatten(0, 1)


class LiftedQueries(nn.Module):
    """Queries that start with the scene in them, as FB-BEV's do. A model learns far sooner from these."""

    def __init__(self, lifted: int, width: int) -> None:
        super().__init__()
        self.stem, self.earlier = nn.Conv2d(lifted, width, 4, 2, 1), nn.Conv2d(width, width, 1, bias=False)
        self.coarse = Stages(width, [width], [1], NORMS["group"], 2, 1)
        self.fine = Stages(width, [width], [1], NORMS["group"], 1, 0)

    def forward(self, lifted: Tensor, earlier: Tensor) -> Tensor:
        features = self.stem(lifted) + self.earlier(as_image(earlier))
        return as_tokens(self.fine(features + upsampled(self.coarse(features)[0], features.shape[2:]))[0])


def motion_embedding(inputs: int, width: int) -> nn.Sequential:
    """Of a vector that tells how the car moves."""
    return mlp(inputs, width // 2, width, activate_last=True).append(nn.LayerNorm(width))


class BevEncoder(nn.Module):
    """A BEV is (cells * cells, C). Its rows follow the y of `Rig.ego_from_bev`, and its columns the x."""

    def __init__(self, config: BevFormerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.backbone = LiftingBackbone(config.bevdet, config.cells) if config.bevdet else ResNetPyramid(config)
        self.narrow = nn.Linear(self.backbone.width, width) if config.bevdet else nn.Identity()
        self.lifted = LiftedQueries(config.bevdet.bev_width, width) if config.bevdet else None
        self.query_embedding = None if config.bevdet else nn.Embedding(config.cells**2, width)
        self.camera_embedding = nn.Parameter(0.1 * torch.randn(6, width))
        self.level_embedding = nn.Parameter(0.1 * torch.randn(self.backbone.levels, width))
        self.position_embedding, self.motion = GridPositions(config), motion_embedding(18, width)
        self.layers = nn.ModuleList(
            Layer(
                config, TemporalAttention(config), SpatialAttention(config, self.backbone.levels, config.image_points)
            )
            for _ in range(config.layers)
        )
        if config.latent_layer is not None:
            self.layers[config.latent_layer].between = LatentRendering(config)

    def see(self, shot: Shot) -> Seen:
        """The part of the work that does not depend on other frames."""
        device, side = self.camera_embedding.device, self.config.cells
        levels, (height, width), lifted = self.backbone(shot, device)
        pairs = zip(levels, self.level_embedding, strict=True)
        tokens = torch.cat([self.narrow(level.flatten(2).mT) + own for level, own in pairs], dim=1)
        tokens = tokens + self.camera_embedding[sent(shot.places, device), None]

        # On the host, while a GPU is busy with the backbone, since it could not say how many cells there are.
        ground = cell_centres(side, torch.device("cpu")).double() * SPAN[0] + LOW[0]
        heights = ground.new_tensor([(height, 1) for height in self.config.pillar])
        pillars = torch.cat(torch.broadcast_tensors(ground[:, None], heights), dim=-1)
        sights = []
        for matrix in ground.new_tensor(shot.pixel_from_bev / np.array([width, height, 1])[:, None]):
            points = pillars @ matrix.T
            places = points[..., :2] / points[..., 2:].clamp(min=_NEAR)
            cells = ((points[..., 2] > _NEAR) & ((places > 0) & (places < 1)).all(dim=-1)).any(dim=1).nonzero()[:, 0]
            sights.append((sent(cells, device), sent(places[cells].float(), device)))
        return Seen(shot.ego, tokens, [level.shape[2:] for level in levels], sights, lifted)

    def forward(self, seen: Seen, past: Past | None = None) -> Tensor:
        config, like = self.config, self.camera_embedding
        motion = Motion.of(seen.ego, past.ego if past else seen.ego, config.convention)
        earlier = None if past is None or past.bev is None else self.aligned(past.bev, motion)
        tokens = self.motion(sent(motion.vector, like))
        if self.query_embedding is not None:
            tokens = tokens + self.query_embedding.weight
        elif self.lifted is not None:
            blank = like.new_zeros(config.cells**2, config.width)
            tokens = 0.1 * tokens + self.lifted(seen.lifted, blank if earlier is None else earlier)

        # BEVFormer shifts the present map's references too, and without an earlier BEV as well.
        shifts = [motion.shift, motion.shift * (config.convention == "bevformer")]
        references = cell_centres(config.cells, like.device)[:, None] + sent(shifts, like)
        temporal: dict[str, Any] = {"references": references, "position": self.position_embedding()}
        present = tokens
        for number, layer in enumerate(self.layers):
            maps = (tokens, tokens) if earlier is None else (earlier, present)
            tokens = layer(tokens, temporal | {"maps": maps}, {"seen": seen})
            # In the published encoders the present map lags: it is the first layer's input, or the latent one's output.
            if config.convention == "magicbev" or number == config.latent_layer:
                present = tokens
        return tokens

    def aligned(self, bev: Tensor, motion: Motion) -> Tensor:
        """An earlier BEV on the present grid."""
        matrix = sent(motion.before_from_now, bev.device)
        places = (
            functional.pad(2 * cell_centres(self.config.cells, bev.device).double() - 1, (0, 1), value=1) @ matrix.T
        )
        return resampled(bev, places.float(), "bilinear" if self.config.convention == "magicbev" else "nearest")


def resampled(bev: Tensor, places: Tensor, mode: str = "bilinear") -> Tensor:
    """(N, C) readings of a BEV at places (N, 2) from -1 to 1."""
    return as_tokens(functional.grid_sample(as_image(bev.float()), places[None, None], mode, align_corners=False))
