"""TrackFormer: queries find objects, and those that have found one are carried on to the next frame."""

from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor, nn

from magicbev.heads.bevformer.config import LOW, SPAN
from magicbev.heads.bevformer.encoder import Past
from magicbev.heads.bevformer.shots import Ego
from magicbev.heads.layers.deformable import DeformableAttention
from magicbev.heads.layers.transfer import sent
from magicbev.heads.layers.transformer import Attention, Layer, logit, mlp
from magicbev.heads.uniad.config import UniADConfig
from magicbev.heads.uniad.proposals import Proposer
from magicbev.scene import CLASSES

FREE, EGO = -1, -2
NEAR_STEPS = 4
"""Each query also says where its object was, and will be, for so many steps."""
_MEMORY, _PATIENCE = 4, 5
_RARE = -4.6  # the logit of 0.01, at which scores start


@dataclass(frozen=True, eq=False)
class Slots:
    """K queries. A frame's are the fresh ones, the ego car's last among them, and then those carried on."""

    ids: Tensor
    """A track's number, `FREE` or `EGO`."""
    position: Tensor
    content: Tensor
    references: Tensor
    """(K, 3) from 0 to 1."""
    velocities: Tensor
    memory: Tensor
    """(K, 4, C), the newest last."""
    remembered: Tensor
    """(K,) how many of those are filled."""
    ages: Tensor
    misses: Tensor

    @classmethod
    def fresh(cls, position: Tensor, content: Tensor, references: Tensor) -> "Slots":
        """That follow nothing yet."""
        zeros = torch.zeros(len(content), dtype=torch.long, device=content.device)
        ids = torch.cat([zeros[1:] + FREE, zeros[:1] + EGO])
        blank = position.new_zeros(len(ids), 2), position.new_zeros(len(ids), _MEMORY, content.shape[1])
        return cls(ids, position, content, references, *blank, zeros, zeros, zeros)

    def __getitem__(self, rows: Tensor) -> "Slots":
        return Slots(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Slots") -> "Slots":
        return Slots(*(torch.cat([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))


@dataclass(frozen=True, eq=False)
class Detections:
    """What one layer says of each slot."""

    embeddings: Tensor
    logits: Tensor
    codes: Tensor
    """(K, 10) as `layers.detection.encoded` in the BEV's frame, but with the height of the box's bottom."""
    near_paths: Tensor
    """(K, 8, 2) the last four steps, the latest first, and then the next four."""

    @property
    def scores(self) -> Tensor:
        """Of the likeliest class."""
        return self.logits.detach().amax(dim=1).sigmoid()

    def __getitem__(self, rows: Tensor) -> "Detections":
        return Detections(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True, eq=False)
class State(Past):
    """The frame before, its tracks, and the number of the next new one."""

    carried: Slots | None = None
    next_id: int = 0


class Tracker(nn.Module):
    """The decoder, and what turns a slot of one frame into one of the next."""

    def __init__(self, config: UniADConfig) -> None:
        super().__init__()
        self.config, width, layers = config, config.width, range(config.track_layers)
        self.proposer = Proposer(config) if config.proposals else None
        self.query_embedding = nn.Embedding(1 if config.proposals else config.track_queries + 1, 2 * width)
        self.reference = nn.Linear(width, 3)
        self.layers = nn.ModuleList(Layer(config, Attention(config), DeformableAttention(config)) for _ in layers)
        self.classes = nn.ModuleList(mlp(width, width, width, len(CLASSES), norms=True) for _ in layers)
        self.boxes = nn.ModuleList(mlp(width, width, width, 10) for _ in layers)
        self.near_paths = nn.ModuleList(mlp(width, width, width, 4 * NEAR_STEPS) for _ in layers)
        for branch in self.classes:
            nn.init.constant_(branch.get_parameter("6.bias"), -2 if config.proposals else _RARE)
        self.recall, self.remember = Layer(config, Attention(config), expansion=1), nn.Linear(width, width)
        self.interaction = Layer(config, Attention(config), expansion=1)
        self.updates = nn.ModuleList(mlp(width, width, width) for _ in range(2))
        self.update_norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def slots(self, bev: Tensor, ego: Ego, state: State | None) -> tuple[Slots, Tensor | None]:
        """This frame's, and the dense maps that proposed them, if any did."""
        carried = self._moved(state.carried, state.ego, ego) if state and state.carried else None
        position, content = self.query_embedding.weight.chunk(2, dim=1)
        fresh = Slots.fresh(position, content, self.reference(position).float().sigmoid())
        if self.proposer is None:
            return fresh if carried is None else fresh + carried, None
        dense = self.proposer(bev)
        places = self.proposer.peaks(dense, None if carried is None else carried.references[:, :2])
        references = torch.cat([places, places.new_full((1, 2), 0.5)])
        references = torch.cat([references, fresh.references[:, 2:].expand(len(references), 1)], dim=1)
        blank = position.new_zeros(len(places), position.shape[1])
        slots = Slots.fresh(torch.cat([blank, position]), torch.cat([blank, content]), references)
        slots = slots if carried is None else slots + carried
        where, what = self.proposer.describe(bev, dense, slots.references[:, :2])
        return replace(slots, position=slots.position + where, content=slots.content + what), dense

    def forward(self, bev: Tensor, slots: Slots) -> list[Detections]:
        """Every layer's in training, and otherwise the last one's."""
        tokens, references, results = slots.content, slots.references, []
        # A proposal is already within a cell or so, and a step of 1 in the logit would be 25 m.
        scale, low, span = 0.04 if self.proposer else 1, sent(LOW, references), sent(SPAN, references)
        steps = sent([scale, scale, 1], references)
        for number, layer in enumerate(self.layers):
            own = {"position": slots.position}
            tokens = layer(tokens, own, own | {"references": references[:, :2], "memory": bev})
            codes = self.boxes[number](tokens).float()
            refined = (logit(references) + steps * codes[:, :3]).sigmoid()
            if self.training or layer is self.layers[-1]:
                codes = torch.cat([refined * span + low, codes[:, 3:]], dim=1)
                paths = self.near_paths[number](tokens).float().unflatten(1, (-1, 2))
                results.append(Detections(tokens, self.classes[number](tokens).float(), codes, paths))
            references = refined.detach()
        return results

    def follow(self, slots: Slots, scores: Tensor, next_id: int) -> tuple[Slots, int]:
        """After births and deaths, and the number that the next track will get."""
        is_sure = scores >= self.config.birth_score
        born, missed = is_sure & (slots.ids == FREE), (slots.ids >= 0) & (scores < self.config.keep_score)
        misses = (slots.misses + missed) * ~is_sure
        ids = torch.where(born, next_id + born.cumsum(0) - 1, slots.ids).masked_fill(misses >= _PATIENCE, FREE)
        return replace(slots, ids=ids, misses=misses), next_id + int(born.sum())

    def carry(self, slots: Slots, found: Detections) -> Slots | None:
        """These slots, as the next frame will want them."""
        if not len(slots.ids):
            return None
        filled = torch.arange(_MEMORY, 0, -1, device=slots.ids.device) <= slots.remembered.clamp(min=1)[:, None]
        recalled = self.recall(found.embeddings[:, None], {"memory": slots.memory, "allowed": filled[:, None, None]})
        tokens = torch.where(slots.remembered[:, None] > 0, recalled[:, 0], found.embeddings)
        saves = (slots.ages % _MEMORY == 0) | self.training
        pushed = torch.cat([slots.memory[:, 1:], self.remember(tokens)[:, None]], dim=1)

        news = self.interaction(tokens, {"position": slots.position})
        parts = zip((slots.position, slots.content), self.updates, self.update_norms, strict=True)
        position, content = (norm(part + update(news)).float() for part, update, norm in parts)
        codes = found.codes.detach()
        references = (codes[:, :3] - sent(LOW, codes)) / sent(SPAN, codes)
        memory, remembered = torch.where(saves[:, None, None], pushed, slots.memory), slots.remembered + saves
        return Slots(
            slots.ids, position, content, references, codes[:, 8:], memory, remembered, slots.ages + 1, slots.misses
        )

    def _moved(self, slots: Slots, before: Ego, now: Ego) -> Slots:
        """With each reference where its object should be by now."""
        low, span = sent(LOW, slots.references), sent(SPAN, slots.references)
        now_from_before = sent(np.linalg.inv(now.world_from_bev) @ before.world_from_bev, low)
        centres = (
            slots.references * span + low + nn.functional.pad(slots.velocities, (0, 1)) * (now.seconds - before.seconds)
        )
        places = ((centres[:, None] * now_from_before[:3, :3]).sum(dim=-1) + now_from_before[:3, 3] - low) / span
        heights = self.reference(slots.position).float()[:, 2:]
        return replace(slots, references=torch.cat([logit(places[:, :2]), heights], dim=1).sigmoid())
