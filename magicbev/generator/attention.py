"""Attention within a view, to the layout's tokens, to neighbouring views, and across frames."""

from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin, FeedForward
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from magicbev.errors import unknown
from magicbev.generator.context import Context, attention_bias

_CPU_TOKENS = 1100


class SelfAttnProcessor:
    """Each view attends to itself."""

    _attention_backend = None

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        return attn.to_out[0](self.attend(attn, attn.to_q(hidden), attn.to_k(hidden), attn.to_v(hidden)))

    def attend(
        self, attn: "Attention", query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Attention over (R, tokens, C) tensors."""
        heads = (tensor.unflatten(-1, (attn.heads, -1)) for tensor in (query, key, value))
        return dispatch_attention_fn(*heads, attn_mask=bias, backend=self._attention_backend, **options).flatten(2)


class KeyframeAttnProcessor(SelfAttnProcessor):
    """Each view attends to the same view in its keyframes, under one softmax. It has no weights of its own."""

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        if context.keyframes is None:
            return super().__call__(attn, hidden, context)
        whole = context.whole(attn, hidden)
        key, value = (layer(whole)[context.keyframes].flatten(1, 2) for layer in (attn.to_k, attn.to_v))
        return attn.to_out[0](self.attend(attn, attn.to_q(hidden), key, value))


class TemporalAttnProcessor(SelfAttnProcessor):
    """Each position of a view attends to the same position in all frames, or in those up to its own if `causal`."""

    def __init__(self, causal: bool) -> None:
        self.causal = causal

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        tracks = hidden.reshape(-1, context.frames, context.views * hidden.shape[1], hidden.shape[2]).transpose(1, 2)
        query, key, value = (layer(tracks).flatten(0, 1) for layer in (attn.to_q, attn.to_k, attn.to_v))
        result = attn.to_out[0](self.attend(attn, query, key, value, is_causal=self.causal))
        return result.view(tracks.shape).transpose(1, 2).reshape(hidden.shape)


class ContextAttnProcessor(SelfAttnProcessor):
    """Each view attends to its context, whose keys and values are projected once for all steps."""

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        # Compiled code that looked itself up in `projected` could not be shared between blocks.
        kept = {} if torch.is_grad_enabled() or torch.compiler.is_compiling() else context.projected
        key, value = kept[attn] = kept.get(attn) or (attn.to_k(context.tokens), attn.to_v(context.tokens))
        return attn.to_out[0](self.attend(attn, attn.to_q(hidden), key, value, context.token_bias))


class AddNeighboursAttnProcessor(SelfAttnProcessor):
    """Each view attends to its left and its right neighbour apart, and the results are added."""

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        query, key, value = attn.to_q(hidden), attn.to_k(hidden), attn.to_v(hidden)
        left, right = (self.attend(attn, query, key[rows], value[rows]) for rows in context.neighbours.unbind(dim=1))
        if context.neighbour_mask is not None:
            left, right = left * context.neighbour_mask[:, :1, None], right * context.neighbour_mask[:, 1:, None]
        # Projecting each side apart, as MagicDrive does, counts the bias twice. So does this, in half the work.
        return 2 * attn.to_out[0]((left + right) / 2)


class ConcatNeighboursAttnProcessor(SelfAttnProcessor):
    """Each view attends to both neighbours under one softmax."""

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        key, value = (layer(hidden)[context.neighbours].flatten(1, 2) for layer in (attn.to_k, attn.to_v))
        if context.neighbour_mask is None:
            return attn.to_out[0](self.attend(attn, attn.to_q(hidden), key, value))
        # A softmax over nothing is NaN, so a view without neighbours attends to anything and drops the result.
        alone = ~context.neighbour_mask.any(dim=1, keepdim=True)
        bias = attention_bias((context.neighbour_mask | alone).repeat_interleave(hidden.shape[1], dim=1), key)
        return attn.to_out[0](self.attend(attn, attn.to_q(hidden), key, value, bias) * ~alone[..., None])


class AllViewsAttnProcessor(SelfAttnProcessor):
    """All views of a scene attend to each other."""

    def __call__(self, attn: "Attention", hidden: Tensor, context: Context) -> Tensor:
        scenes = hidden.unflatten(0, (-1, context.views)).flatten(1, 2)
        return super().__call__(attn, scenes, context).reshape(hidden.shape)


class Attention(nn.Module, AttentionModuleMixin):
    """One attention layer's projections, under Stable Diffusion's names. The processor says who attends to whom."""

    _supports_qkv_fusion = False

    def __init__(self, width: int, heads: int, processor: SelfAttnProcessor, source_width: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(source_width or width, width, bias=False)
        self.to_v = nn.Linear(source_width or width, width, bias=False)
        self.to_out = nn.ModuleList([nn.Linear(width, width)])
        self.processor = processor

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        return self.processor(self, hidden, context)


class _Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.alpha.tanh()


def zeroed(layer: nn.Module) -> nn.Module:
    """The layer with all weights zero, so that adding it to a trained model changes nothing at first."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


NEIGHBOUR_PROCESSORS = {
    "add": AddNeighboursAttnProcessor,
    "concat": ConcatNeighboursAttnProcessor,
    "self": AllViewsAttnProcessor,
}
CONNECTORS = {"zero_linear": lambda width: zeroed(nn.Linear(width, width)), "gated": _Gate, "none": nn.Identity}


class TemporalLayer(nn.Module):
    """Attention along a window of at most `frames` frames, each with a learned position. It starts at zero."""

    def __init__(self, width: int, heads: int, frames: int, causal: bool) -> None:
        super().__init__()
        self.position_embedding = nn.Parameter(0.1 * torch.randn(1, frames, width))
        self.norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads, TemporalAttnProcessor(causal))
        zeroed(self.attn.to_out)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        clips = context.whole(self, hidden).unflatten(0, (-1, context.frames, context.views))
        placed = clips + self.position_embedding[:, : context.frames, None, None]
        result = self.attn(self.norm(placed.flatten(0, 2)), context)
        return context.past.later(result) if context.past and len(result) > len(hidden) else result


class ViewBlock(nn.Module):
    """Stable Diffusion's transformer block, with optional attention across views and, at its end, across frames."""

    def __init__(
        self,
        width: int,
        heads: int,
        context_width: int,
        neighbours: str | None = None,
        connector: str = "none",
        frames: int | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, heads, KeyframeAttnProcessor())
        self.attn2 = Attention(width, heads, ContextAttnProcessor(), context_width)
        self.ff = FeedForward(width, activation_fn="geglu")
        self.neighbour_attn = None
        if neighbours is not None:
            if neighbours not in NEIGHBOUR_PROCESSORS:
                raise unknown("neighbour attention", neighbours, NEIGHBOUR_PROCESSORS)
            if connector not in CONNECTORS:
                raise unknown("connector", connector, CONNECTORS)
            self.neighbour_norm = nn.LayerNorm(width)
            self.neighbour_attn = Attention(width, heads, NEIGHBOUR_PROCESSORS[neighbours]())
            self.connector = CONNECTORS[connector](width)
        self.temporal = TemporalLayer(width, heads, frames, causal) if frames else None

    def forward(
        self, hidden: Tensor, attention_mask: None, encoder_hidden_states: Context, *_: Any, **__: Any
    ) -> Tensor:
        """Called by diffusers' `Transformer2DModel`, which hands the context through untouched."""
        context = encoder_hidden_states
        hidden = hidden + self.attn1(self.norm1(hidden), context)
        hidden = hidden + self.attn2(self.norm2(hidden), context)
        if self.neighbour_attn is not None:
            hidden = hidden + self.connector(self.neighbour_attn(self.neighbour_norm(hidden), context))
        hidden = hidden + self._feed_forward(hidden)
        return hidden if self.temporal is None else hidden + self.temporal(hidden, context)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        """It is eight times as wide inside, so a CPU takes as many tokens at a time as stay in its cache."""
        if not hidden.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.ff(self.norm3(hidden))
        parts = hidden.flatten(0, 1).split(_CPU_TOKENS)
        return torch.cat([self.ff(self.norm3(part)) for part in parts]).view(hidden.shape)
