"""One trial of a probe: does a head notice each object? What that means depends on what the head gives."""

from dataclasses import replace

import numpy as np
import shapely

from magicbev.errors import InputError
from magicbev.metrics.sightings import Sightings
from magicbev.scene import Observation, Prediction, Scene, sensing, vehicle
from magicbev.scene.classes import VEHICLES
from magicbev.scene.perception import CONFIDENT, GRAVITY, SEGMENT_CELL, SEGMENT_REACH, Beams
from magicbev.workflows.judging import Follower, Judge

_SPEED, _NEAR, _RANGE_ERROR = 7.0, 30.0, 2.0


def noticed(judge: Judge, scene: Scene) -> tuple[dict[str, bool], Prediction]:
    """By track, for the last box and for each other that is in clear sight within 30 m; and the head's prediction.

    A head that finds boxes has to find one of the right class there. A planner, driving at 7 m/s, has to keep clear of
    the last box. Forecast LiDAR has to end within 2 m of it, and a segmentation has to cover a vehicle's centre.
    """
    head, boxes = judge.head, scene.boxes
    tracks, is_last = boxes.notes["track"], np.arange(len(boxes)) == len(boxes) - 1
    counted = is_last | ((boxes.notes["visibility"] >= 3) & (np.linalg.norm(boxes.centers, axis=1) < _NEAR))
    points = sensing.returns(replace(scene, recording=None))[0] if head.needs_beams else np.zeros((0, 3))
    points = points[sensing.within(boxes[counted], points)]
    can_bus = {"vel": np.array([_SPEED, 0, 0]), "accel": np.array([0, 0, GRAVITY])}
    beams = [Beams.towards(points, scene)] if head.needs_beams else []
    prediction = Follower(head, False).predict(
        Observation.of(replace(scene, can_bus=can_bus), head.needs_lidar, beams=beams)
    )

    if prediction.boxes is not None:
        scores = {each.track: each.score for each in Sightings.of(scene, prediction).labels}
        return {track: scores.get(track, 0) >= CONFIDENT for track in tracks[counted]}, prediction
    if prediction.plan is not None:
        path = shapely.LineString(np.r_[[[0, 0]], prediction.plan] + [vehicle.REAR_AXLE + vehicle.LENGTH / 2, 0])
        swept = path.buffer(vehicle.WIDTH / 2, cap_style="flat")
        return {tracks[-1]: not swept.intersects(shapely.Polygon(boxes.footprints[-1]))}, prediction
    if prediction.clouds:
        errors, inside = np.linalg.norm(prediction.clouds[0] - points, axis=1), boxes.contains(points)
        rows = np.flatnonzero(counted & inside.any(axis=1))
        return {tracks[row]: bool(np.median(errors[inside[row]]) < _RANGE_ERROR) for row in rows}, prediction
    if "vehicle" in (masks := prediction.segmentation or {}):
        cells = ((boxes.centers[:, :2] + SEGMENT_REACH) / SEGMENT_CELL).round().astype(int)
        rows = np.flatnonzero(counted & np.isin(boxes.labels, VEHICLES))
        return {tracks[row]: bool(masks["vehicle"][*cells[row]]) for row in rows}, prediction
    raise InputError(f"{judge.name} gives no boxes, plan, clouds or vehicle segmentation, so it cannot be probed.")
