"""Targets and figures of tracking, motion, occupancy, planning and clouds, on nuScenes' real tracks and sweeps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nuscenes.eval.common.utils import center_distance
from nuscenes.eval.tracking.algo import TrackingEvaluation

from magicbev.data.sources import open_source
from magicbev.heads import Example
from magicbev.heads.uniad import targets
from magicbev.heads.vidar.rays import Volume
from magicbev.metrics import clouds, planning, tracking
from magicbev.metrics.detection import Labels
from magicbev.metrics.motion import PathMatches, constant_velocity
from magicbev.metrics.tallies import Tallies
from magicbev.scene import Prediction, frames, map_lines, outcomes, sensing
from magicbev.scene.perception import Tracks
from magicbev.workflows.timeline import CONSTANT_VELOCITY, Timeline
from tests.conftest import shared


@pytest.fixture(scope="module")
def timelines():
    return [Timeline(clip) for clip in open_source(shared("data/nuscenes-minival-tables"), "mini_val").clips]


class Truth:
    def __init__(self, timelines):
        steps = [(number, own, step) for number, own in enumerate(timelines) for step in own.steps.values()]
        self.scenes = [own.scenes[step] for _, own, step in steps]
        self.clips, self.times = np.array([each[0] for each in steps]), np.array([s.timestamp for s in self.scenes])
        self.labels = [Labels(scene.boxes, scene.ignored, scene.world_from_ego) for scene in self.scenes]
        self.paths = [outcomes.paths(own.scenes[step], own.after(step), 12) for _, own, step in steps]
        self.tracks = [
            Tracks(scene.boxes, np.full(len(paths), 0.5), np.nan_to_num(paths)[:, None])
            for scene, paths in zip(self.scenes, self.paths, strict=True)
        ]
        self.all = np.ones(len(steps), int)


@pytest.fixture(scope="module")
def truth(timelines):
    return Truth(timelines)


def pooled(timelines, predict):
    tallies = [own.tally(step, predict(own, step)) for own in timelines for step in range(0, len(own.steps), 3)]
    return Tallies(tallies).figures(np.ones(len(tallies)))


def test_every_keyframe_is_a_step(timelines):
    assert [len(each.steps) for each in timelines] == [40, 41]


def test_labels_track_themselves_perfectly(truth):
    figures = tracking.TrackMatches(truth.labels, truth.tracks, truth.clips, truth.times).figures(truth.all)
    assert figures == {"AMOTA": 1, "car AMOTA": 1, "identity switches": 0}


def test_noisy_tracks_score_as_in_the_devkit(truth):
    rng, noisy, scores = np.random.default_rng(0), [], {}
    for frame, tracks in enumerate(truth.tracks):
        boxes = tracks.boxes[(rng.random(len(tracks.boxes)) < 0.8) & (tracks.boxes.labels == 0)]
        notes = boxes.notes.copy()
        notes["track"] = [f"{track} {frame // 15}" for track in notes["track"]]
        boxes = replace(boxes, notes=notes, centers=boxes.centers + rng.normal(0, 0.8, boxes.centers.shape))
        noisy.append(Tracks(boxes, [scores.setdefault(track, rng.integers(1, 9) / 8) for track in notes["track"]]))
    ours = tracking.TrackMatches(truth.labels, noisy, truth.clips, truth.times).figures(truth.all)

    def by_clip(tracks):
        moments = [(labels, each.boxes, each.scores) for labels, each in zip(truth.labels, tracks, strict=True)]
        rows = {clip: np.flatnonzero(truth.clips == clip) for clip in (0, 1)}
        return {
            c: dict(enumerate(tracking._filled([moments[r] for r in own], truth.times[own]))) for c, own in rows.items()
        }

    settings = center_distance, 2.0, 0.1, 40, tracking.CONFIG.metric_worst
    theirs = TrackingEvaluation(by_clip(truth.tracks), by_clip(noisy), "car", *settings, verbose=False).accumulate()
    assert 0.3 < ours["car AMOTA"] == pytest.approx(np.nan_to_num(theirs.motar).mean())
    assert 20 < ours["identity switches"] == theirs.ids[np.nanargmax(theirs.mota)]


def test_paths_against_themselves_and_moved(truth):
    def figures(tracks):
        return PathMatches(truth.labels, truth.paths, tracks).figures(truth.all)

    assert figures(truth.tracks) == {"minADE": 0, "minFDE": 0, "miss rate": 0}
    # The nearer of two modes counts, and an object without a future counts as no error.
    with_future = [
        each.boxes[np.isfinite(paths[:, 0, 0])] for each, paths in zip(truth.tracks, truth.paths, strict=True)
    ]
    modes = np.array([[[3, 0]], [[0, 4]]])
    moved = [
        Tracks(
            boxes,
            np.ones(len(boxes)),
            np.nan_to_num(paths[np.isfinite(paths[:, 0, 0]), None]) + modes,
        )
        for boxes, paths in zip(with_future, truth.paths, strict=True)
    ]
    assert figures(moved) == pytest.approx({"minADE": 3, "minFDE": 3, "miss rate": 1})
    rng = np.random.default_rng(0)
    plain = figures([constant_velocity(replace(each, scores=rng.random(len(each.boxes)))) for each in truth.tracks])
    assert 0.05 < plain["minADE"] < plain["minFDE"] < 2
    assert np.isnan(figures([Tracks(each.boxes[:0], [], each.paths[:0]) for each in truth.tracks])["minADE"])


def test_grids_and_plans_against_themselves(timelines):
    def perfect(own, step):
        scene, future = own.scenes[step], own.after(step)
        grids = outcomes.occupancy(scene, [scene, *future, *[scene] * 4][:5])[0]
        return Prediction(
            map=map_lines.true_map(scene), occupancy=7 * grids, plan=np.nan_to_num(outcomes.ego_path(scene, future))
        )

    figures = pooled(timelines, perfect)
    assert 0 < figures.pop("steps past the end %") < 15
    assert figures == {name: float("IoU" in name or "VPQ" in name) for name in figures}


def test_a_plan_into_a_vehicle(timelines):
    own = timelines[0]
    scene, later = own.scenes[5], own.scenes[11]
    car = later.boxes[later.boxes.labels == 0].transformed(np.linalg.inv(scene.world_from_ego) @ later.world_from_ego)
    plan = outcomes.ego_path(scene, own.after(5))
    plan[-1] = car.centers[np.linalg.norm(car.centers, axis=1).argmin(), :2]
    tally = own.tally(5, Prediction(plan=plan))
    assert [tally[f"collision % at {seconds} s (UniAD)"][0] for seconds in (1, 2, 3)] == [0, 0, 100]
    assert own.baselines(5, Prediction(plan=plan))[CONSTANT_VELOCITY]["L2 at 1 s (UniAD)"][0] < 1


def test_the_two_protocols_and_masked_steps():
    vehicles, truth = np.zeros((6, 200, 200), int), np.zeros((6, 2))
    vehicles[1, 90:110, 90:110] = 1
    tally = planning.tally(planning.steps(np.column_stack([np.arange(1, 7), np.zeros(6)]), truth, vehicles))
    figures = {name: above / below for name, (above, below) in tally.items()}
    assert (figures["L2 at 3 s (UniAD)"], figures["L2 at 3 s (ST-P3)"]) == (6, 3.5)
    masked = [figures[name] for name in ("collision % (UniAD)", "collision %, unmasked (UniAD)", "steps masked %")]
    assert masked == pytest.approx([0, 100 / 3, 100 / 6])


def test_a_synthetic_can_bus_is_near_the_real_one(timelines):
    errors = []
    for own in timelines:
        for step, scene in enumerate(own.scenes):
            made = outcomes.with_can_bus(replace(scene, can_bus=None), own.scenes[:step][::-1], own.after(step)).can_bus
            errors.append(
                [made[name][axis] - scene.can_bus[name][axis] for name, axis in (("vel", 0), ("rotation_rate", 2))]
            )
    assert (np.abs(errors).mean(axis=0) < [0.25, 0.02]).all()


def test_commands_follow_the_turns(timelines):
    for own in timelines:
        for step, scene in enumerate(own.scenes[:-6]):
            turn = frames.heading(np.linalg.inv(scene.world_from_ego) @ own.scenes[step + 6].world_from_ego)
            if abs(turn) > 0.6:
                assert outcomes.command(scene, own.after(step)) == ("left" if turn > 0 else "right")
    assert {outcomes.command(s, own.after(i)) for own in timelines for i, s in enumerate(own.scenes)} > {"straight"}


def test_anchors_point_ahead(timelines):
    anchors = targets.anchors(Example(s, future=own.after(i)) for own in timelines for i, s in enumerate(own.scenes))
    for ends in anchors[[0, 2], :, -1]:
        assert ends[:, 1].max() > 1.5 * np.abs(ends[:, 0]).max() > 0
    assert np.linalg.norm(anchors[0, :, -1], axis=1).min() < 1 < 20 < anchors[0, :, -1, 1].max()


def test_rays_find_a_real_sweep_again(timelines):
    scene = timelines[0].scenes[3]
    points, is_synthetic = sensing.returns(scene)
    points = frames.transform(np.linalg.inv(scene.rig.ego_from_bev), points)
    points = points[(np.abs(points - [0, 0, -1]) < [51, 51, 3.9]).all(axis=1)]
    voxels = ((points + np.array([51.2, 51.2, 5])) / [0.512, 0.512, 0.5]).astype(int)
    logits = torch.zeros(16, 200, 200)
    logits[tuple(voxels.T[::-1])] = 10
    ranges = np.linalg.norm(points, axis=1, keepdims=True)
    cast = Volume(logits, 0.5, False).ranges(torch.zeros(3), torch.tensor(points / ranges).float()).numpy()
    assert not is_synthetic and np.median(np.abs(cast - ranges[:, 0])) < 0.5

    def figures(cloud):
        return {
            name: np.divide(*sums)
            for name, sums in clouds.errors(cloud, points, np.zeros(3), ranges[:, 0] > 20).items()
        }

    assert figures(points[::-1]) == pytest.approx(
        dict.fromkeys(("Chamfer", "L1", "AbsRel", "L1 on moving objects"), 0), abs=0.01
    )
    nearer = figures(0.9 * points)
    assert (nearer["AbsRel"], nearer["L1"]) == pytest.approx((0.1, 0.1 * ranges.mean()), rel=0.01)
    assert nearer["L1 on moving objects"] > 2 and nearer["Chamfer"] > 0.05


def test_a_raised_lidar_sees_over_a_low_wall():
    logits = torch.full((16, 200, 200), -5.0)
    logits[6:9, 110], logits[:, 150] = 9, 5
    ahead = torch.tensor([[0.0, 1, 0]])
    low, high = (Volume(logits, 0.5, False).ranges(torch.tensor([0, 0, z]), ahead) for z in (-1.2, 1.0))
    assert (low.item(), high.item()) == pytest.approx((5.4, 25.9), abs=0.3)
