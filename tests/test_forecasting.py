"""UniAD and ViDAR through training and scoring, and what is their own."""

import json
import pickle
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
import yaml
from torch.utils.flop_counter import FlopCounterMode

from magicbev import Boxes, InputError, Scene, hub, load_head
from magicbev.data import simulator
from magicbev.data.sources import open_source
from magicbev.heads import Example
from magicbev.heads.bevdet import BEVDet
from magicbev.heads.bevformer.shots import Motion, Shot
from magicbev.heads.layers import deformable
from magicbev.heads.registry import head_class
from magicbev.heads.uniad import UniAD
from magicbev.heads.uniad.smoother import smoothed
from magicbev.heads.vidar import ViDAR
from magicbev.heads.vidar.movers import true_flow
from magicbev.scene import Clip, Observation, frames, sensing
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from magicbev.workflows.train import train
from tests import tiny
from tests.conftest import ROOT
from tests.test_heads import RESNET, SMALL, UNIAD, VARIANTS, VIDAR
from tests.tiny import RIG


def small(variant):
    torch.manual_seed(0)
    name, config = VARIANTS[variant]
    return head_class(name)(**config).eval()


def trained(recipe, out, data, **keys):
    overrides = [f"{key}={json.dumps(value)}" for key, value in ({"data": str(data), "steps": 2} | keys).items()]
    return train(ROOT / "perception" / recipe, out, overrides)


def test_a_score_has_every_figure_control_and_picture(drives, tmp_path):
    result = score(drives, tmp_path, [small("uniad"), small("vidar")], reference=drives)
    uniad, vidar = result["heads"]["UniAD"], result["heads"]["ViDAR"]
    for name in ("mAP", "AMOTA", "drivable IoU", "occupancy VPQ, far", "L2 at 3 s (ST-P3)", "collision % (UniAD)"):
        assert uniad[name]["low"] <= uniad[name]["value"] == uniad[name]["reference"] <= uniad[name]["high"], name
        assert uniad[name]["shuffled"] is not None
    assert "constant_velocity" in uniad["minADE"] and 0 < uniad["L2 (UniAD)"]["constant_velocity"] < 3
    chamfer = vidar["Chamfer at 3 s"]
    assert chamfer["truth_held_still"] < min(chamfer["value"], chamfer["held_still"], chamfer["shuffled"])
    told = result["protocol"]["heads"]
    assert told["UniAD"]["synthetic"] == "CAN bus of 16 samples" and "LiDAR of 2 samples" in told["ViDAR"]["synthetic"]
    page = (tmp_path / "report.html").read_text()
    assert page.count("Forecast scenes") == 2 and "Constant velocity" in page and "True cloud, held still" in page


def test_faster_video_is_scored_at_its_steps(drives, tmp_path):
    drive, source = simulator.Drive(3, RIG), open_source(drives)
    source = replace(source, clips=[Clip("fast", [drive.scene(step / 4) for step in range(5)])])
    result = score(source, tmp_path, [small("uniad"), BEVDet(**SMALL)])
    assert result["protocol"]["samples"] == 5 and result["protocol"]["heads"]["UniAD"]["synthetic"].endswith(
        " 3 samples"
    )


def test_frames_that_are_no_video_are_refused(drives, tmp_path):
    apart = generate(drives, tmp_path / "apart", tiny.pipeline(), steps=1, limit=2)
    with pytest.raises(InputError, match="--video"):
        score(apart, tmp_path / "score", [small("uniad")])
    with pytest.raises(InputError, match="--video"):
        trained("vidar/builtin-pretrain.yaml", tmp_path / "run", apart)
    for source, head, frames_needed in (
        (open_source(drives).thinned(4), "uniad", 2),
        (open_source(drives).limited(7), "vidar", 8),
    ):
        with pytest.raises(InputError, match=f"{frames_needed} frames half a second apart"):
            score(source, tmp_path / "score", [small(head)])


def test_the_built_in_recipes_train_on_generated_video(drawn_drive, tmp_path):
    cheap = {"config.cells": 16}
    BEVDet(**SMALL).save_pretrained(bevdet := tmp_path / "bevdet")
    vidar = trained(
        "vidar/builtin-pretrain.yaml",
        tmp_path / "vidar",
        drawn_drive,
        encoder_from=str(bevdet),
        picture_every=2,
        **cheap,
    )
    first = trained(
        "uniad/builtin.yaml", tmp_path / "first", drawn_drive, encoder_from=str(vidar), frozen="encoder.*", **cheap
    )
    second = trained(
        "uniad/builtin-forecasting.yaml",
        tmp_path / "second",
        drawn_drive,
        start_from=str(first),
        picture_every=2,
        **cheap,
    )
    moving = trained("vidar/builtin.yaml", tmp_path / "moving", drawn_drive, start_from=str(vidar), **cheap)
    assert load_head("vidar", moving).config.movers
    vidar, first, second = load_head("vidar", vidar), load_head("uniad", first), load_head("uniad", second)
    torch.testing.assert_close(first.encoder.state_dict(), vidar.encoder.state_dict())
    backbone = vidar.encoder.backbone.image_encoder
    torch.testing.assert_close(backbone.state_dict(), load_head("bevdet", bevdet).image_encoder.state_dict())
    assert second.config.forecasting and not first.config.forecasting and second.info.frame_interval == 0.5
    assert not torch.equal(*(each.tracker.classes[0][0].weight for each in (first, second)))


def test_the_published_recipes_train_on_real_data(excerpt, tmp_path, monkeypatch):
    imagenet = torchvision.models.get_model("resnet50").state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: imagenet)
    common = {"split": "mini_val", "steps": 1}
    vidar = trained("vidar/3future.yaml", tmp_path / "vidar", excerpt, config=RESNET | VIDAR, **common)
    config = yaml.safe_load((ROOT / "perception/uniad/stage1.yaml").read_text())["config"] | UNIAD
    first = trained("uniad/stage1.yaml", tmp_path / "first", excerpt, encoder_from=str(vidar), config=config, **common)
    second = trained("uniad/stage2.yaml", tmp_path / "second", excerpt, start_from=str(first), **common)
    first, second = (load_head("uniad", each) for each in (first, second))
    torch.testing.assert_close(first.encoder.state_dict(), second.encoder.state_dict())
    assert second.info.imagery == "real" and second.config.latent_layer == 0


def test_a_plan_alone_is_the_same_plan_for_less(drives):
    head, clip = small("uniad").requires_grad_(False), open_source(drives).clips[0]
    state = head.predict([Observation.of(clip[0])])[1][0]
    now = Observation.of(clip[1], command="left")
    with FlopCounterMode(display=False) as everything:
        (prediction,), _ = head.predict([now], [state])
    with FlopCounterMode(display=False) as alone:
        plan, _ = head.plan(now, state)
    np.testing.assert_allclose(plan, prediction.plan, atol=1e-5)
    assert alone.get_total_flops() < everything.get_total_flops()
    counted = (" ".join(each.get_flop_counts()) for each in (everything, alone))
    assert [bool(re.search("line_masks|road_mask|MaskDecoder", names)) for names in counted] == [True, False]
    assert np.abs(head.plan(replace(now, command="right"), state)[0] - plan).max() > 1e-3
    with pytest.raises(InputError, match="Did you mean 'left'"):
        replace(now, command="lef")


def test_our_encoder_aligns_the_frame_before():
    """What stands still in the world is found at its new place, whatever the turn and wherever north is."""
    head, images = UniAD(**VARIANTS["uniad"][1] | {"cells": 100}), simulator.Drive(3, RIG).scene(0).images()
    poses = frames.planar_pose(500, 30, -0.1), frames.planar_pose(506, 31, 0.3)
    before, now = (Shot.of(Observation(images, RIG, pose), head.config).ego for pose in poses)
    centres = 102.4 * deformable.cell_centres(100, torch.device("cpu")).numpy() - 51.2
    worlds = [frames.transform(ego.world_from_bev, centres) - [500, 30] for ego in (before, now)]
    aligned = head.encoder.aligned(torch.tensor(worlds[0]), Motion.of(now, before, "magicbev"))
    near = np.abs(centres).max(axis=1) < 25
    np.testing.assert_allclose(aligned[near], worlds[1][near], atol=1e-3)


@pytest.mark.parametrize("kept", [10**9, 0])
def test_deformable_readings_equal_grid_sample_forward_and_backward(kept, monkeypatch):
    monkeypatch.setattr(deformable, "_CPU_READINGS", 50)
    monkeypatch.setattr(deformable, "_KEPT_READINGS", kept)
    torch.manual_seed(0)
    shapes, values = [(5, 7), (2, 3)], torch.randn(41, 2, 3, requires_grad=True)
    places, weights = (
        (1.6 * torch.rand(9, 2, 2, 4, 2) - 0.3).requires_grad_(),
        torch.rand(9, 2, 2, 4, requires_grad=True),
    )
    maps = (
        each.permute(1, 2, 0).unflatten(2, shape) for each, shape in zip(values.split([35, 6]), shapes, strict=True)
    )
    grids = 2 * places.permute(2, 1, 0, 3, 4) - 1
    readings = [torch.nn.functional.grid_sample(*pair, align_corners=False) for pair in zip(maps, grids, strict=True)]
    expected = torch.einsum("lhcqp,qhlp->qhc", torch.stack(readings), weights)
    got, slope = deformable.weighted_readings(values, shapes, places, weights), torch.randn(9, 2, 3)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, (values, places, weights), slope) for each in (got, expected))
    )


@pytest.mark.parametrize("heading", [0.3, 3.1, -3.1])
def test_our_smoother_has_no_favourite_heading(heading):
    ahead = np.array([np.cos(heading), np.sin(heading)])
    offsets = 3 * np.arange(1, 13)[:, None] * ahead
    start = np.array([20, -9, heading])
    np.testing.assert_allclose(smoothed(start, np.r_[start, 6], start[:2] + offsets), offsets, atol=0.01)


def test_a_layout_teaches_only_the_rays_that_hit_it():
    """Whatever stands above the layout, such as a building that a generator drew, costs nothing."""
    scene = Scene(boxes=[{"label": "car", "center": [10, 0]}], rig=RIG).with_images(
        simulator.Drive(3, RIG).scene(0).images()
    )
    head = ViDAR(**VARIANTS["vidar"][1] | {"heights": 16, "cells": 40})
    (sweep,) = head.collate([Example(scene)])[0].sweeps
    assert sweep.is_synthetic and sensing.returns(scene)[0][:, 2].max() < 1.8
    volume = head.volume(logits := torch.zeros(1, 16, 40, 40, requires_grad=True))
    origin, points = torch.tensor(sweep.origin).float(), torch.tensor(sweep.points).float()
    (volume.ray_losses(origin, points).sum() + volume.dense_loss(origin, points, sweep.is_synthetic)).backward()
    assert logits.grad[0, :10].any() and not logits.grad[0, 11:].any()


def test_an_export_keeps_what_published_heads_read_of_a_pose(excerpt, tmp_path):
    """A quaternion and its negative are one pose, and yet two inputs."""
    flipped = shutil.copytree(excerpt, tmp_path / "flipped", copy_function=shutil.copyfile)
    poses = json.loads((path := flipped / "v1.0-mini/ego_pose.json").read_text())
    path.write_text(json.dumps([row | {"rotation": [-each for each in row["rotation"]]} for row in poses]))
    out = generate(flipped, tmp_path / "out", tiny.pipeline(), split="mini_val", steps=1, limit=1)
    usual, negative, exported = (open_source(each, "mini_val").clips[0][0] for each in (excerpt, flipped, out))
    signs = [Observation.of(each).can_bus["orientation"][0] for each in (usual, negative, exported)]
    assert -signs[0] == pytest.approx(signs[1]) == pytest.approx(signs[2])
    assert not sensing.returns(exported)[1] and sensing.returns(usual.move_ego(1, 0))[1]


def test_an_anchor_file_runs_no_code(tmp_path):
    for protocol in (2, 4, 5):
        (path := tmp_path / "anchors.pkl").write_bytes(pickle.dumps({"a": np.eye(2), "b": np.float32(1)}, protocol))
        assert hub.read_arrays(path)["a"].trace() == 2
    path.write_bytes(pickle.dumps(shutil.rmtree))
    with pytest.raises(InputError, match=r"shutil\.rmtree"):
        hub.read_arrays(path)


def test_what_moves_is_carried_to_where_it_will_be():
    """A car 10 m ahead at 4 m/s, seen 2 s later from 3 m further on, is 15 m ahead."""
    head = ViDAR(**VARIANTS["vidar"][1] | {"cells": 64}).requires_grad_(False)
    truth = torch.tensor(true_flow(Boxes.from_list([{"label": "car", "center": [10, 6], "velocity": [4, 0]}]), 64))
    head.movers.arrive = torch.nn.Identity()
    flow = torch.cat([truth[:, :1] * 40 - 20, truth[:, 1:]], dim=1).float()
    arrived = head.movers.carried(torch.zeros(64 * 64, 16), flow, frames.planar_pose(-3, 0, 0), 2)[:, -1]
    centres = 102.4 * deformable.cell_centres(64, torch.device("cpu")) - 51.2
    np.testing.assert_allclose(arrived @ centres / arrived.sum(), [15, 6], atol=0.6)
