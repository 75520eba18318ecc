"""BEV pooling against Lift-Splat-Shoot's sort and cumulative sum: python benchmarks/pooling.py

Six 640x1760 images at stride 16, 118 depths and 80 channels. Each method runs in a process of its own, and its extra
memory is the rise of that process's peak.
"""

import multiprocessing
import resource
import statistics
import time

import numpy as np
import torch

from magicbev import Rig
from magicbev.heads.layers.pooling import Frustum, pool

FRUSTUM = Frustum((640, 1760), (40, 110), (1, 60, 0.5), 51.2, 0.8, (-5, 3))


def sort_and_cumsum(depth, context, cells):
    """Build every point's feature, sort the points by cell, and take differences of the running sum."""
    features = (depth[..., None] * context.permute(0, 2, 3, 1)[:, None]).flatten(0, 3)[cells >= 0]
    cells, order = cells[cells >= 0].sort()
    is_last = torch.cat([cells[1:] != cells[:-1], torch.tensor([True])])
    sums = features[order].cumsum(dim=0)[is_last]
    bev = torch.zeros(FRUSTUM.cells**2, context.shape[1])
    bev[cells[is_last]] = sums.diff(dim=0, prepend=torch.zeros(1, context.shape[1]))
    return bev.T.unflatten(1, (FRUSTUM.cells, -1))[None]


def measure(method):
    torch.manual_seed(0)
    rig = Rig.nuscenes().cropped(FRUSTUM.input_size)
    poses = rig.ego_from_camera[:, :3]
    matrices = np.concatenate([poses[..., :3] @ np.linalg.inv(rig.intrinsics), poses[..., 3:]], axis=2)
    depth, context = torch.randn(6, FRUSTUM.bins, 40, 110).softmax(dim=1), torch.randn(6, 80, 40, 110)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Both know each point's cell beforehand. Working that out counts in both memories, and in neither time.
    indices = FRUSTUM.indices(matrices, depth.device)
    if method is not pool:
        counts = indices.starts.diff(append=torch.tensor([len(indices.depth)]))
        indices = torch.full((depth.numel(),), -1).index_put_((indices.depth,), torch.repeat_interleave(counts))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        bev = method(depth, context, indices)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, bev.numpy()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as workers:
        ours, theirs = workers.map(measure, [pool, sort_and_cumsum], chunksize=1)
    np.testing.assert_allclose(ours[2], theirs[2], atol=1e-2)
    for name, (seconds, memory, _) in (("BEVPoolv2", ours), ("sort and cumsum", theirs)):
        print(f"{name:16} {1000 * seconds:7.1f} ms {memory:7.0f} MiB")
    print(f"{theirs[0] / ours[0]:.1f} times as fast, in {ours[1] / theirs[1]:.3f} of the extra memory")
