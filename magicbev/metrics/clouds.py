"""A forecast point cloud against the true one, as ViDAR measures it. Points are in `Rig.ego_from_bev`'s frame."""

import numpy as np
from scipy.spatial import KDTree

from magicbev.metrics.tallies import Tally

_LOW, _HIGH = np.array([-51.2, -51.2, -5]), np.array([51.2, 51.2, 3])
_BOX, _SLACK = np.array([70, 70, 4.5]), 0.02


def errors(cloud: np.ndarray, truth: np.ndarray, origin: np.ndarray, moving: np.ndarray | None = None) -> Tally:
    """The Chamfer distance, and the errors of range along the true rays, of which some are marked as `moving`.

    Each ray is held against the forecast point that lies most nearly in its direction.
    """
    ours, theirs = (each[((each >= _LOW) & (each <= _HIGH)).all(axis=1)] for each in (cloud, truth))
    if not (len(ours) and len(theirs)):
        return {}
    chamfer = sum(np.mean(_tree(a).query(b, workers=-1)[0] ** 2) for a, b in ((ours, theirs), (theirs, ours))) / 2

    (own_ranges, own_rays), (ranges, rays) = (_polar(each - origin) for each in (cloud, truth))
    if own_rays.shape != rays.shape or not np.allclose(own_rays, rays, atol=1e-4):
        own_ranges = own_ranges[_tree(own_rays).query(rays, workers=-1)[1]]
    own_ranges, ranges = (_clamped(origin, rays, each) for each in (own_ranges, ranges))
    apart = np.abs(own_ranges - ranges)
    tally: Tally = {"Chamfer": (chamfer, 1), "L1": (apart.mean(), 1), "AbsRel": ((apart / ranges).mean(), 1)}
    return tally if moving is None else tally | {"L1 on moving objects": (apart[moving].sum(), moving.sum())}


def _tree(points: np.ndarray) -> KDTree:
    return KDTree(points, 32, compact_nodes=False, balanced_tree=False)


def _polar(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ranges = np.linalg.norm(offsets, axis=1).clip(min=0.01)
    return ranges, offsets / ranges[:, None]


def _clamped(origin: np.ndarray, rays: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Points well outside the box are pulled back to it."""
    exits = ((_BOX - np.sign(rays) * origin) / np.abs(rays).clip(min=1e-9)).min(axis=1)
    return np.where((np.abs(origin + rays * ranges[:, None]) > _BOX + _SLACK).any(axis=1), exits, ranges)
