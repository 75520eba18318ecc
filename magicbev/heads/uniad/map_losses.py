"""Teaching the mapper, as Panoptic SegFormer is taught."""

import numpy as np
import torch
from torch import Tensor
from torchvision import ops

from magicbev.heads.uniad.mapper import Mapper, MapQueries
from magicbev.heads.uniad.matching import assign, dice, focal_cost, focal_loss
from magicbev.heads.uniad.targets import MapLabels

_RIVALS = 3


def map_losses(mapper: Mapper, queries: MapQueries, labels: MapLabels, by_share: bool) -> dict[str, Tensor]:
    """The published training weighs lines and the drivable area `by_share` of the instances, which starves the area."""
    road, lines, boxes = (queries.boxes[0].new_tensor(each) for each in (labels.road[None], labels.lines, labels.boxes))
    pairs = zip(queries.logits, queries.boxes, strict=True)
    costs = [2 * focal_cost(logits, labels.kinds) + _box_costs(own, boxes) for logits, own in pairs]
    matches, count = [assign(each) for each in costs], max(len(lines), 1)

    # A few rivals for each line get masks, and the last layer is matched again with those.
    rivals = assign(costs[-1].repeat(1, _RIVALS))[0]
    on_masks = queries.boxes[0].new_zeros(())
    if len(rivals):
        misses = [dice(each, lines) for each in mapper.line_masks(queries.tokens[rivals], queries.memory)[0]]
        rows, columns = assign(costs[-1][rivals] + 2 * misses[-1])
        matches[-1], on_masks = (rivals[rows], columns), 2 * torch.stack(misses)[:, rows, columns].sum() / count
    on_lines = sum(
        2 * focal_loss(logits, rows, labels.kinds[columns]) + _box_costs(own, boxes)[rows, columns].sum() / count
        for logits, own, (rows, columns) in zip(queries.logits, queries.boxes, matches, strict=True)
    )

    (masks, states), present = mapper.road(queries), np.flatnonzero([labels.road.any()])
    classes = (layer(state).float() for layer, state in zip(mapper.road_classes, states, strict=True))
    on_road = 2 * dice(torch.cat(masks), road).sum() + sum(4 * focal_loss(each, present, present) for each in classes)
    shares = (len(lines) / (len(lines) + 1), 1 / (len(lines) + 1)) if by_share else (0.25, 1)
    return {"map_lines": shares[0] * on_lines, "map_masks": shares[0] * on_masks, "map_road": shares[1] * on_road}  # type: ignore[dict-item]


def _box_costs(boxes: Tensor, truths: Tensor) -> Tensor:
    corners = (ops.box_convert(each, "cxcywh", "xyxy") for each in (boxes, truths))
    return 5 * (boxes[:, None] - truths).abs().sum(dim=-1) + 2 * (1 - ops.generalized_box_iou(*corners))
