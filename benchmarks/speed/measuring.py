"""Clocks and counters. The original's interpreter imports this too, so it needs nothing but torch."""

import json
import statistics
import sys
import time
from itertools import pairwise
from unittest import mock

import torch
from torch.utils import flop_counter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.float16 if ON_GPU else torch.float32


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(action):
    start = now()
    action()
    return now() - start


def timed(action, repeats=3):
    """The first call apart, and the median of the next few."""
    first, *rest = (seconds(action) for _ in range(1 + repeats))
    return {"seconds": statistics.median(rest), "first": first}


def timed_drawing(draw, steps):
    """`draw(callback)` denoises, calls back after each step, and decodes. A CPU does that once, and a GPU six times."""
    if ON_GPU:
        return timed(lambda: draw(lambda *_: {}), 5)
    marks = [now()]
    draw(lambda *_: marks.append(now()) or {})
    _, *later, decoding = (after - before for before, after in pairwise([*marks, now()]))
    assert len(later) == steps - 1
    return {"seconds": now() - marks[0], "step": statistics.median(later), "decoding": decoding}


def timed_training(loss, weights, dtype):
    """Forward, backward and AdamW, on a GPU under autocast."""
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=dtype == torch.bfloat16)
    scaler = torch.amp.GradScaler(enabled=ON_GPU and dtype == torch.float16)

    def step():
        with torch.autocast(DEVICE.type, dtype, enabled=ON_GPU):
            value = loss()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return timed(step, 5 if ON_GPU else 1)


def drift(predict):
    """Of `predict(dtype)` in half precision from float32, as a share of its spread."""
    torch.backends.cudnn.allow_tf32 = False
    single, half = predict(torch.float32), predict(torch.float16)
    return {"drift": float((half - single).std() / single.std()), "spread": float(single.std())}


def gflop(action):
    """By torch's counter, which takes a multiply-add as two. A CPU's fused attention, which it misses, is added.

    Convolutions count as plain ones, whatever Winograd's method saves.
    """
    unseen = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v)
        ),
        torch.ops.torchvision.deform_conv2d: (
            lambda _, weight, *rest, out_shape: 2 * out_shape.numel() * weight[1:].numel()
        ),
    }
    plain = mock.patch("magicbev.convolution.WideConv._conv_forward", torch.nn.Conv2d._conv_forward)
    with plain, flop_counter.FlopCounterMode(display=False, custom_mapping=unseen) as counter:
        action()
    return counter.get_total_flops() / 1e9


def matrix_rate():
    """GFLOP a second of one large product, in the type that the generator runs in."""
    side = 8192 if ON_GPU else 3072
    matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    result = torch.empty_like(matrix)
    row = timed(lambda: torch.mm(matrix, matrix, out=result), 9) | {"gflop": 2 * side**3 / 1e9}
    return row | {"device": torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"}


def serve(cases):
    """Run the case that the command line names, and print its row."""
    row = cases[sys.argv[1]](*sys.argv[2:])
    print("\n" + json.dumps(row | ({"gpu_gb": torch.cuda.max_memory_allocated() / 1e9} if ON_GPU else {})))


if __name__ == "__main__":
    serve(globals())
