"""Fewer, larger GPU launches: blocks fused by `torch.compile`, and a whole step replayed as one CUDA graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from magicbev.generator.attention import ViewBlock

# torch counts by function, and each width, level and batch size of these blocks is a variant of one function.
_VARIANTS = 256


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Compile block by block, so that blocks which are alike share their code. `options` are `torch.compile`'s."""
    for block in model.modules():
        if isinstance(block, ViewBlock | ResnetBlock2D):
            block.compile(**options)
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _VARIANTS)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _VARIANTS)


class Replayed:
    """A function of GPU tensors, which is run once, recorded the second time, and from then on replayed.

    A recording holds the addresses of the weights and the conditioning. So it lasts for one call of the pipeline, and
    can never be stale.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graph: Any = None
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        own, side = torch.cuda.current_stream(inputs[0].device), _side_stream(inputs[0].device)
        if not self._inputs:
            self._inputs = [each.clone() for each in inputs]
            side.wait_stream(own)
            with torch.cuda.stream(side):
                result = self._function(*self._inputs)
            own.wait_stream(side)
            return result
        for kept, new in zip(self._inputs, inputs, strict=True):
            kept.copy_(new)
        with torch.cuda.device(own.device):
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                    self._output = self._function(*self._inputs)
            self._graph.replay()
        return self._output.clone()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded, and the first run must set up the libraries for the one that is."""
    return torch.cuda.Stream(device)
