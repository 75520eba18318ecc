"""From the head's maps to boxes, through Scale-NMS."""

from dataclasses import replace

import numpy as np
import shapely
import torch
from torch import Tensor

from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.networks import CODE
from magicbev.heads.layers.detection import decoded
from magicbev.scene import Boxes

_CANDIDATES, _MAX_OVERLAP = 500, 0.2
# Small objects never overlap their duplicates, and large ones overlap their neighbours. So each class is scaled first.
_NMS_SCALES = np.array([1.0, 0.7, 0.7, 0.4, 0.55, 1.1, 1.0, 1.0, 1.5, 3.5])


def decode(maps: dict[str, Tensor], config: BEVDetConfig) -> tuple[Boxes, np.ndarray]:
    """One scene's boxes and their scores, the best first, from maps (C, y, x)."""
    cells = config.frustum.cells
    best, where = maps["heatmap"].sigmoid().flatten().topk(min(_CANDIDATES, maps["heatmap"].numel()))
    code = torch.cat([maps[name] for name in CODE]).flatten(1)[:, where % cells**2].T.double().cpu().numpy()
    scores, (labels, rows, columns) = best.cpu().numpy(), np.unravel_index(where.cpu().numpy(), maps["heatmap"].shape)
    offset, height, size, heading, velocity = np.split(code, np.cumsum(list(CODE.values()))[:-1], axis=1)
    centers = np.column_stack([(np.column_stack([columns, rows]) + offset) * config.cell - config.reach, height])
    boxes = decoded(np.column_stack([centers, size, heading, velocity]), labels)

    kept = np.flatnonzero(
        (scores > config.min_score) & (np.abs(centers) <= np.add([config.reach] * 2 + [0], 10)).all(axis=1)
    )
    kept = kept[_survivors(boxes[kept])]
    return boxes[kept], scores[kept]


def _survivors(boxes: Boxes) -> np.ndarray:
    """Greedy suppression across all classes, of boxes that come best first."""
    outlines = shapely.polygons(replace(boxes, sizes=boxes.sizes * _NMS_SCALES[boxes.labels, None]).footprints)
    tree, areas, alive = shapely.STRtree(outlines), shapely.area(outlines), np.ones(len(boxes), bool)
    for index, outline in enumerate(outlines):
        if alive[index]:
            rivals = tree.query(outline)
            rivals = rivals[(rivals > index) & alive[rivals]]
            shared = shapely.area(shapely.intersection(outline, outlines[rivals]))
            alive[rivals[shared > _MAX_OVERLAP * (areas[index] + areas[rivals] - shared)]] = False
    return alive
