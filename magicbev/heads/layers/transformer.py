"""Attention and the post-norm layer. Tokens are (..., N, C), and belong to one scene."""

import math
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

_CPU_TOKENS = 4096  # at a time through a feed-forward network, so that they stay in the cache


class Sizes(Protocol):
    """What every layer of one model has in common."""

    width: int
    heads: int
    dropout: float


class Scores(nn.Module):
    """How well each query suits each key, by head."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.query, self.key = (nn.Linear(sizes.width, sizes.width) for _ in range(2))

    def scores(self, tokens: Tensor, memory: Tensor) -> Tensor:
        """(heads, Q, N) from (Q, C) and (N, C)."""
        queries = self._split(self.query(tokens))
        queries = queries / math.sqrt(queries.shape[-1])
        if not self._are_few(tokens):
            return queries @ self._split(self.key(memory)).mT
        weight, bias = self._by_head(self.key)
        return queries @ weight @ memory.T + queries @ bias.mT

    def _are_few(self, tokens: Tensor) -> bool:
        """Then it is cheaper to fold the projections into the queries than to apply them to the whole memory."""
        return 4 * self.heads * len(tokens) <= tokens.shape[-1]

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def _by_head(self, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        return linear.weight.unflatten(0, (self.heads, -1)), linear.bias.view(self.heads, 1, -1)


class Attention(Scores):
    """Multi-head attention, among the tokens or into a memory. A memory (N, C) serves every batch of tokens."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.value, self.output = (nn.Linear(sizes.width, sizes.width) for _ in range(2))

    def forward(
        self, tokens: Tensor, memory: Tensor | None = None, position: Tensor | float = 0, allowed: Tensor | None = None
    ) -> Tensor:
        queries = tokens + position
        keys, values = (queries, tokens) if memory is None else (memory, memory)
        queries = queries.flatten(0, -2) if keys.ndim == 2 else queries
        if keys.ndim == 2 and memory is not None and allowed is None and self._are_few(queries):
            weight, bias = self._by_head(self.value)
            mixed = self.scores(queries, memory).softmax(dim=-1) @ memory @ weight.mT + bias
        else:
            parts = (self._split(each) for each in (self.query(queries), self.key(keys), self.value(values)))
            query, key, value = (part if part.ndim == 4 else part[None] for part in parts)
            mixed = functional.scaled_dot_product_attention(query, key, value, allowed)
        return self.output(mixed.transpose(-2, -3).reshape(tokens.shape))


class Layer(nn.Module):
    """Some attentions and then a feed-forward network, each followed by its residual and a norm."""

    def __init__(self, sizes: Sizes, *attentions: nn.Module, expansion: int = 2, like_bert: bool = False) -> None:
        super().__init__()
        self.attentions, self.dropout = nn.ModuleList(attentions), nn.Dropout(sizes.dropout)
        self.between: nn.Module = nn.Identity()
        self.feed_forward = mlp(sizes.width, expansion * sizes.width, sizes.width)
        self.feed_forward[1] = nn.GELU() if like_bert else nn.ReLU(inplace=True)
        self.norms = nn.ModuleList(
            nn.LayerNorm(sizes.width, 1e-6 if like_bert else 1e-5) for _ in range(len(attentions) + 1)
        )

    def forward(self, tokens: Tensor, *arguments: dict[str, Any]) -> Tensor:
        """With the keyword arguments of each attention."""
        for attention, norm, given in zip(self.attentions, self.norms[:-1], arguments, strict=True):
            tokens = norm(tokens + self.dropout(attention(tokens, **given)))
        tokens = self.between(tokens)
        parts = tokens.split(_CPU_TOKENS) if tokens.is_cpu and not self.training else [tokens]
        results = [self.norms[-1](part + self.dropout(self.feed_forward(part))) for part in parts]
        return torch.cat(results) if len(results) > 1 else results[0]


def mlp(*widths: int, norms: bool = False, activate_last: bool = False) -> nn.Sequential:
    """Linear layers with a ReLU between them, each after a norm if asked."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), *([nn.LayerNorm(outputs)] if norms else []), nn.ReLU(inplace=True)]
    return nn.Sequential(*(layers if activate_last else layers[: -1 - norms]))


def sine_positions(places: Tensor, width: int) -> Tensor:
    """(..., width) of places (..., 2) between 0 and 1: the waves of y, and then those of x."""
    rates = 2 * math.pi / 10000 ** (torch.arange(0, width // 2, 2, device=places.device) / (width // 2))
    angles = places.float().flip(-1)[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


def logit(shares: Tensor) -> Tensor:
    """The inverse of the sigmoid, within about 11.5 of zero."""
    shares = shares.clamp(0, 1)
    return (shares.clamp(min=1e-5) / (1 - shares).clamp(min=1e-5)).log()
