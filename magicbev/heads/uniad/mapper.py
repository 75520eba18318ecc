"""MapFormer: a query for each line of the map, and one for the drivable area."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.layers.deformable import DeformableAttention, cell_centres
from magicbev.heads.layers.transformer import Attention, Layer, Scores, logit, mlp, sine_positions
from magicbev.heads.uniad.config import UniADConfig
from magicbev.scene.perception import CELLS, LINES

_CANDIDATES, _LEAST_SCORE, _MOST_TAKEN = 100, 0.1, 0.4


class MapAttention(DeformableAttention):
    """With several levels declared, it repeats an accident of the published weights.

    Their kernel counts one level, so it reads the table of places as if that were a quarter as wide. Each query then
    uses places that were worked out for one a quarter as far down the list.
    """

    def places(self, queries: Tensor, references: Tensor, side: int) -> tuple[Tensor, Tensor]:
        (heads, levels, _), count = self.layout, len(queries)
        used = math.ceil(count / levels)
        places, weights = super().places(queries[:used], references[:used], side)
        return places.reshape(-1, heads, 1, *places.shape[3:])[:count], weights.reshape(-1, heads, 1, 4)[:count]


@dataclass(frozen=True, eq=False)
class MapQueries:
    """The encoded BEV, and the Q queries as the decoder leaves them."""

    memory: Tensor
    tokens: Tensor
    position: Tensor
    logits: list[Tensor]
    """(Q, 3) of each layer."""
    boxes: list[Tensor]
    """(Q, 4) each line's centre and extent, from 0 to 1."""


class MaskDecoder(nn.Module):
    """Turns queries into masks: a small network reads how much each head of an attention likes each cell."""

    def __init__(self, config: UniADConfig, layers: int, attentions: int) -> None:
        super().__init__()
        self.are_shares = not config.accidents  # the published masks come out of a ReLU
        self.layers = nn.ModuleList(
            Layer(config, *(Attention(config) for _ in range(attentions)), expansion=4, like_bert=True)
            for _ in range(layers)
        )
        self.last = Scores(config)
        self.readers = nn.ModuleList(mlp(config.heads, config.heads, 1) for _ in range(layers + 1))
        for reader in self.readers:  # so that no unit starts dead, and a higher score means more of the mask
            for weight in reader.parameters():
                nn.init.uniform_(weight, 0.2, 1)
            nn.init.constant_(reader.get_parameter("2.bias"), -2 if self.are_shares else 0)

    def forward(
        self, tokens: Tensor, memory: Tensor, position: Tensor | float = 0
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Masks (Q, N), in training one for each layer before the last one; and each layer's tokens."""
        masks, states = [], []
        for layer, reader in zip(self.layers, self.readers, strict=False):
            attentions: list[Attention] = list(layer.attentions)  # type: ignore[arg-type]
            masks += [self._mask(reader, attentions[-1].scores(tokens + position, memory))] if self.training else []
            states.append(tokens := layer(tokens + position, *[{}] * (len(attentions) - 1), {"memory": memory}))
        return [*masks, self._mask(self.readers[-1], self.last.scores(tokens + position, memory))], states

    def _mask(self, reader: nn.Module, scores: Tensor) -> Tensor:
        values = reader(scores.permute(1, 2, 0))[..., 0].float()
        return values.sigmoid() if self.are_shares else values.relu()


class Mapper(nn.Module):
    """A Deformable DETR over the BEV, and two mask decoders."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        self.side, width, layers = config.cells, config.width, range(config.map_layers)
        self.level_embedding = nn.Parameter(torch.zeros(width))
        self.encoder = nn.ModuleList(Layer(config, MapAttention(config, config.map_levels)) for _ in layers)
        self.query_embedding, self.reference = nn.Embedding(config.map_queries, 2 * width), nn.Linear(width, 2)
        self.decoder = nn.ModuleList(
            Layer(config, Attention(config), MapAttention(config, config.map_levels)) for _ in layers
        )
        self.classes = nn.ModuleList(nn.Linear(width, len(LINES)) for _ in layers)
        self.boxes = nn.ModuleList(mlp(width, width, width, 4) for _ in layers)
        self.line_masks = MaskDecoder(config, config.mask_layers[0], 1)
        self.road_query_embedding = nn.Embedding(1, 2 * width)
        self.road_mask = MaskDecoder(config, config.mask_layers[1], 2)
        self.road_classes = nn.ModuleList(nn.Linear(width, 1) for _ in range(config.mask_layers[1]))

    def forward(self, bev: Tensor) -> MapQueries:
        centres = cell_centres(self.side, bev.device)
        own = {"references": centres, "position": sine_positions(centres, bev.shape[1]) + self.level_embedding}
        for layer in self.encoder:
            bev = layer(bev, own)
        position, tokens = self.query_embedding.weight.chunk(2, dim=1)
        references, logits, boxes = self.reference(position).float().sigmoid(), [], []
        for layer, classes, box in zip(self.decoder, self.classes, self.boxes, strict=True):
            own = {"position": position}
            tokens = layer(tokens, own, own | {"references": references, "memory": bev})
            logits.append(classes(tokens).float())
            boxes.append((box(tokens) + functional.pad(logit(references), (0, 4 - references.shape[1]))).sigmoid())
            references = boxes[-1].detach()
        return MapQueries(bev, tokens, position, logits, boxes)

    def road(self, queries: MapQueries) -> tuple[list[Tensor], list[Tensor]]:
        """The drivable area's masks and tokens, as `MaskDecoder` gives them."""
        position, tokens = self.road_query_embedding.weight.chunk(2, dim=1)
        return self.road_mask(tokens, queries.memory, position)

    def candidates(self, queries: MapQueries) -> tuple[Tensor, Tensor, Tensor]:
        """The likeliest pairs of query and kind, as flat indices; their scores times their masks' sureness; masks."""
        scores, pairs = queries.logits[-1].sigmoid().flatten().topk(min(_CANDIDATES, queries.logits[-1].numel()))
        masks = self._enlarged(self.line_masks(queries.tokens[pairs // len(LINES)], queries.memory)[0][-1])
        sureness = (masks * (masks > 0.5)).sum(dim=(1, 2)) / ((masks > 0.5).sum(dim=(1, 2)) + 1)
        return pairs, scores * sureness**2, masks

    def masks(self, queries: MapQueries) -> tuple[Tensor, Tensor]:
        """The drivable area (200, 200) and each kind of line (3, 200, 200)."""
        pairs, scores, masks = (each.cpu() for each in self.candidates(queries))
        lines, taken = (
            torch.zeros(len(LINES), CELLS, CELLS, dtype=torch.bool),
            torch.zeros(CELLS, CELLS, dtype=torch.bool),
        )
        for index in scores.argsort(descending=True)[: int((scores >= _LEAST_SCORE).sum())]:
            mask, kind = masks[index] > 0.5, int(pairs[index]) % len(LINES)
            if (mask & taken).sum() <= _MOST_TAKEN * mask.sum():
                lines[kind] |= mask & ~taken
                taken |= mask & (LINES[kind] != "divider")
        return self._enlarged(self.road(queries)[0][-1])[0].cpu() > 0.5, lines

    def _enlarged(self, masks: Tensor) -> Tensor:
        return functional.interpolate(masks.view(1, -1, self.side, self.side), (CELLS, CELLS), mode="bilinear")[0]
