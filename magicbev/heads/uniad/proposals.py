"""A dense layer over the BEV, whose peaks start the track queries. It is not part of the published UniAD."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.bevformer.config import SPAN
from magicbev.heads.bevformer.encoder import resampled
from magicbev.heads.layers.deformable import as_image, as_tokens, cell_centres
from magicbev.heads.layers.transformer import mlp, sine_positions
from magicbev.heads.uniad.config import UniADConfig
from magicbev.scene import CLASSES

DENSE = {"heatmap": len(CLASSES), "code": 10, "map": 4}
"""Its channels. The code's x and y are metres from the cell's centre. The map's serve only to teach the encoder."""

_TAKEN = 1.0  # metres around a carried track


class Proposer(nn.Module):
    """Says of each cell whether an object's centre is in it, and if so what that is like."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        self.count, self.side, width, channels = config.track_queries, config.cells, config.width, sum(DENSE.values())
        self.hidden, self.output = nn.Conv2d(width, width, 3, padding=1), nn.Linear(width, channels)
        self.where, self.what = mlp(width, width, width), nn.Linear(channels + 2, width)
        nn.init.constant_(self.output.bias[: len(CLASSES)], -4)

    def forward(self, bev: Tensor) -> Tensor:
        return self.output(as_tokens(self.hidden(as_image(bev))).relu()).float()

    @torch.no_grad()
    def peaks(self, dense: Tensor, taken: Tensor | None) -> Tensor:
        """(count, 2) the likeliest centres, from 0 to 1, but for those that a carried track is on."""
        heat = dense[:, : len(CLASSES)].amax(dim=1)
        is_peak = heat == functional.max_pool2d(heat.view(1, self.side, -1), 3, 1, 1).flatten()
        offsets = dense[:, len(CLASSES) : len(CLASSES) + 2]
        places = (cell_centres(self.side, dense.device) + offsets / SPAN[0]).clamp(0.001, 0.999)
        if taken is not None:
            is_peak &= (places[:, None] - taken).norm(dim=-1).amin(dim=1) > _TAKEN / SPAN[0]
        return places[(heat - 100 * ~is_peak).topk(self.count).indices]

    def describe(self, bev: Tensor, dense: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to the position and the content of queries at these places (K, 2)."""
        cells = (places.detach() * self.side).long().clamp(0, self.side - 1)
        heat, rest = dense.detach()[cells[:, 1] * self.side + cells[:, 0]].tensor_split([len(CLASSES)], dim=1)
        facts = torch.cat([4 * heat.sigmoid(), rest.clamp(-15, 15) / 2, places * self.side - cells - 0.5], dim=1)
        return self.where(sine_positions(places, bev.shape[1])), resampled(bev, 2 * places - 1) + self.what(facts)
