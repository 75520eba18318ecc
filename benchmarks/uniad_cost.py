"""One frame of UniAD at its published size on the CPU, with random weights: python benchmarks/uniad_cost.py

The frame is a clip's second, with 20 vehicles tracked. GFLOP are by torch's counter, which takes a multiply-add as two.
Deformable convolutions and a CPU's fused attention, which it misses, are added. Bilinear readings are left out.
"""

import resource
import time
from dataclasses import replace

import torch
from PIL import Image
from torch.utils import flop_counter

from magicbev import Rig
from magicbev.heads.bevformer.shots import Ego
from magicbev.heads.uniad import UniAD
from magicbev.heads.uniad.tracker import State
from magicbev.scene import Observation

TRACKS = 20
UNSEEN = {
    torch.ops.torchvision.deform_conv2d: lambda _, weight, *rest, out_shape: 2 * out_shape.numel() * weight[1:].numel(),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(
        q, k, v
    ),
}

head = UniAD(convention="bevformer", accidents=True, map_levels=4, keep_score=0).eval().requires_grad_(False)
head.tracker.classes[-1][-1].bias[0] += 3  # everything is a car


def follow(slots, scores, next_id):
    return replace(slots, ids=slots.ids.index_copy(0, torch.arange(TRACKS), torch.arange(TRACKS))), TRACKS


head.tracker.follow = follow
now = Observation([Image.effect_noise((1600, 900), 60).convert("RGB")] * 6, Rig.nuscenes())
start = time.perf_counter()
with flop_counter.FlopCounterMode(display=False, custom_mapping=UNSEEN) as counter:
    (prediction,), _ = head.predict([now], [State(Ego.of(now), torch.randn(200 * 200, 256))])
assert len(prediction.tracks.boxes) == TRACKS and not prediction.tracks.boxes.labels.any()
print(f"{counter.get_total_flops() / 1e9:,.0f} GFLOP in {time.perf_counter() - start:.0f} s")
print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
