"""One sample's way through UniAD in training: tracking on every frame, and the other parts on the last."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from magicbev.heads.uniad import forecast_losses, track_losses
from magicbev.heads.uniad.map_losses import map_losses
from magicbev.heads.uniad.mapper import MapQueries
from magicbev.heads.uniad.occupancy import vehicle_rows
from magicbev.heads.uniad.targets import Sample
from magicbev.heads.uniad.track_losses import NOTHING
from magicbev.heads.uniad.tracker import EGO, NEAR_STEPS, Detections, State
from magicbev.scene.perception import PLAN_STEPS

if TYPE_CHECKING:
    from magicbev.heads.uniad.model import UniAD


def sample_losses(head: "UniAD", sample: Sample) -> Iterator[dict[str, Tensor]]:
    """Parts of the loss. Those of one name add up."""
    names: list[str] = []
    config, tracker, past = head.config, head.tracker, None
    for shot, objects in zip(sample.shots, sample.objects, strict=True):
        bev, is_last = head.encoder(head.encoder.see(shot), past), shot is sample.shots[-1]
        slots, dense = tracker.slots(bev, shot.ego, past)
        tracks, ids = objects.boxes.notes["track"], slots.ids.cpu().numpy()
        rows = {track: row for row, track in enumerate(tracks) if track}
        held = np.array([NOTHING] * (len(ids) - len(names)) + [rows.get(name, NOTHING) for name in names])
        for found in tracker(bev, slots):
            owners = track_losses.matched(found, ids, held, objects, config)
            losses = track_losses.layer_losses(found, owners, objects, config)
            yield {name: loss / len(sample.shots) for name, loss in losses.items()}
        if dense is not None:
            losses = track_losses.dense_losses(dense, objects, config.cells, sample.map.dense if is_last else None)
            yield {name: loss / (1 if name == "dense_map" else len(sample.shots)) for name, loss in losses.items()}
        overlaps = track_losses.overlaps(found, owners, objects) * (ids != EGO)
        if not is_last:
            kept = track_losses.to_carry(overlaps > config.least_overlaps[0], owners == NOTHING, found.scores)
            names = ["" if owner == NOTHING else tracks[owner] for owner in owners[kept]]
            chosen = torch.from_numpy(kept)
            carried = tracker.carry(replace(slots, ids=slots.ids.clamp(min=0))[chosen], found[chosen])
            past = State(shot.ego, bev.detach(), carried)

    yield map_losses(head.mapper, lines := head.mapper(bev), sample.map, config.accidents)
    if config.forecasting:
        kept = np.r_[np.flatnonzero(overlaps > config.least_overlaps[1]), np.flatnonzero(ids == EGO)]
        yield _forecast_losses(head, sample, bev, found[torch.from_numpy(kept)], owners[kept], lines)


def _forecast_losses(
    head: "UniAD", sample: Sample, bev: Tensor, agents: Detections, owners: np.ndarray, lines: MapQueries
) -> dict[str, Tensor]:
    objects = sample.objects[-1]
    forecast, plan = head.forecast(bev, agents, lines, sample.command, sample.shots[-1].ego)
    losses = forecast_losses.plan_losses(plan, objects.paths[-1, NEAR_STEPS:][:PLAN_STEPS], sample.obstacles)
    truth = forecast_losses.true_paths(agents.codes, owners, objects, head.config)
    losses |= {"motion": forecast_losses.motion_loss(forecast, truth), "occupancy": plan.new_zeros(())}
    if len(rows := vehicle_rows(torch.from_numpy(objects.boxes.labels[owners]))):
        tracks = objects.boxes.notes["track"][owners[rows.numpy()]]
        truth = plan.new_tensor(sample.occupied(list(tracks), head.config.occupancy_cells))
        both = head.occupancy(bev, agents, forecast, rows)
        losses["occupancy"] = torch.stack([forecast_losses.occupancy_loss(each, truth) for each in both]).sum()
    return losses
