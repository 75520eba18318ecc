"""What is ThinkTwice's own, and its way through training and scoring."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision

from magicbev import InputError, Scene, load_head
from magicbev.data import simulator
from magicbev.data.sources import open_source
from magicbev.heads import Example
from magicbev.heads.bevdet import BEVDet
from magicbev.heads.thinktwice import ThinkTwice, inputs, raster
from magicbev.scene import Observation, frames, outcomes, vehicle
from magicbev.workflows.score import score
from tests.test_forecasting import trained
from tests.test_heads import SMALL, THINKTWICE
from tests.tiny import RIG


@pytest.fixture
def head():
    torch.manual_seed(0)
    return ThinkTwice(**THINKTWICE).eval()


@pytest.fixture
def clip(drives):
    return open_source(drives).clips[0]


def plan_of(head, observation):
    return head.predict([observation])[0][0].plan


def test_every_input_and_part_has_an_effect(head, clip):
    now = Observation.of(clip[1])
    others = [
        Observation.of(clip[1], lidar=True),
        replace(now, images=clip[5].images()),
        replace(now, route=now.route[:, ::-1]),
        replace(now, command="left"),
        replace(now, can_bus={"vel": [5, 0, 0]}),
    ]
    assert all(np.abs(plan_of(head, each) - plan_of(head, now)).max() > 1e-6 for each in others)
    situation = [head.situation(now, None)[0]]
    whole = head.stages(situation)
    for part in ("look", "prediction"):
        stages = head.stages(situation, **{part: False})
        assert [torch.equal(a.waypoints, b.waypoints) for a, b in zip(whole, stages, strict=True)] == [1, 0, 0]


def test_controls_are_ones_that_the_car_has(head, clip):
    controls = head.predict([Observation.of(clip[0])])[0][0].controls
    assert (controls > vehicle.LEAST_CONTROL).all() and (controls < vehicle.MOST_CONTROL).all()


def test_control_labels_drive_the_bicycle_along_the_path():
    control, cars = np.array([1.0, 0.1]), [vehicle.Car(3, 4, 1, 5)]
    for _ in range(7):
        cars.append(cars[-1].driven(control, 0.5))
    before, now, *future = (Scene(world_from_ego=car.pose) for car in cars)
    np.testing.assert_allclose(outcomes.controls(now, [before], future), [control] * 6, rtol=0.03)
    bus = {"vel": [10, 0, 0], "accel": [-2, 0, 9.8], "rotation_rate": [0, 0, 0]}
    labels = outcomes.controls(replace(now, can_bus=bus), [before], future[:2])
    assert labels[0].tolist() == [-2, 0] and np.isnan(labels[2:]).all()


def test_a_lapse_is_not_imitated(head, clip):
    future = [clip[1], replace(clip[2], in_lapse=True), clip[3]]
    (sample,) = head.collate([Example(clip[0], future=future)])
    assert np.isfinite(sample.labels.waypoints[:, 0]).tolist() == [True] + [False] * 5


def test_the_teachers_raster_the_voxels_and_a_mirrored_sample_agree():
    """A car to the left is in the same cells of each, and mirroring takes it to the right."""
    config = ThinkTwice(**THINKTWICE | {"cells": 64, "cell": 0.8}).config
    scene = Scene(boxes=[{"label": "car", "center": [12, 6], "velocity": [0, 5]}], rig=RIG)
    drawn, shot = raster.raster(scene, config), simulator.stage.Stage.of(scene).shot(scene)
    sweep = inputs.Sweep.of(shot.recording.lidar(), RIG, np.eye(4))
    high = inputs.voxels([sweep._replace(points=sweep.points[sweep.points[:, 2] > 0.3])], config)[:2].sum(axis=0)

    def place(weights):
        cells = (np.indices(weights.shape) * weights).sum(axis=(1, 2))[::-1] / weights.sum(dtype=float)
        return frames.transform(config.ego_from_grid, (cells + 0.5) * config.cell - config.reach)

    np.testing.assert_allclose(place(drawn[3]), [12, 6], atol=0.3)
    np.testing.assert_allclose(place(high), [11, 5.5], atol=1)
    np.testing.assert_allclose(place(raster.mirrored(drawn)[3]), [12, -6], atol=0.3)
    assert drawn[6].max() == 1 == -raster.mirrored(drawn)[6].min()


def test_the_built_in_recipes_train_on_generated_video(drawn_drive, tmp_path):
    BEVDet(**SMALL).save_pretrained(bevdet := tmp_path / "bevdet")
    cheap = {"config.cells": 16, "batch_size": 2}
    first = trained("thinktwice/builtin-teacher.yaml", tmp_path / "1", drawn_drive, encoder_from=str(bevdet), **cheap)
    second = trained(
        "thinktwice/builtin.yaml", tmp_path / "2", drawn_drive, start_from=str(first), picture_every=2, **cheap
    )
    third = trained("thinktwice/builtin-layers.yaml", tmp_path / "3", drawn_drive, start_from=str(second), **cheap)
    first, second, third = (load_head("thinktwice", each) for each in (first, second, third))
    torch.testing.assert_close(second.coarse.state_dict(), third.coarse.state_dict())
    torch.testing.assert_close(first.teacher.state_dict(), second.teacher.state_dict())
    encoders = (second.encoder.camera, load_head("bevdet", bevdet))
    torch.testing.assert_close(*(each.image_encoder.state_dict() for each in encoders))
    assert not torch.equal(first.layers[1].action.weight, second.layers[1].action.weight)


def test_the_full_recipe_trains_on_real_data(excerpt, tmp_path, monkeypatch):
    imagenet = torchvision.models.get_model("resnet18").state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: imagenet)
    config = THINKTWICE | {"bevdet": SMALL | {"backbone": "resnet18", "depth_weight": 1, "depth_net": "camera_aware"}}
    keys = {"split": "mini_val", "steps": 1, "batch_size": 2, "config": config}
    weights = trained("thinktwice/nuscenes.yaml", tmp_path / "run", excerpt, **keys)
    logged = (tmp_path / "run/metrics.jsonl").read_text()
    assert all(name in logged for name in ("depth", "segmentation", "teacher waypoints", "distillation", "futures"))
    result = score(excerpt, tmp_path / "score", [f"thinktwice={weights}"], split="mini_val")
    assert result["protocol"]["heads"]["thinktwice"]["lidar"].startswith("given")


def test_real_images_without_weights_are_refused_with_the_recipe(excerpt, tmp_path):
    with pytest.raises(InputError, match=r"perception/thinktwice/nuscenes\.yaml"):
        score(excerpt, tmp_path, ["thinktwice"])


def test_lidar_does_not_answer_for_generated_images(head, drives, drawn_drive, tmp_path):
    default, without, given = (
        score(drawn_drive, tmp_path / str(lidar), [head], lidar=lidar)["heads"]["ThinkTwice"]["L2 (UniAD)"]
        for lidar in (None, False, True)
    )
    assert default == without and default["value"] != given["value"] and default["constant_velocity"] > 0
