"""Situations that have let users of other tools down, and that no feature's own tests cover whole."""

import numpy as np
import pytest
import torch

from magicbev import Clip, InputError, MagicBEVPipeline, Rig, Scene
from magicbev.data import simulator
from magicbev.data.sources import open_source
from magicbev.scene import frames
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from magicbev.workflows.train import train
from tests import tiny
from tests.test_edits import outline
from tests.test_forecasting import small
from tests.test_rig import rig_of
from tests.test_score import Oracle
from tests.test_training import SMOKE, logged


def test_sets_of_different_sizes_take_one_path_and_the_report_says_so(excerpt, tmp_path):
    pipe = tiny.pipeline(imagery="real")
    data = generate(excerpt, tmp_path / "data", pipe, split="mini_val", limit=1, native_size=True)
    result = score(data, tmp_path / "score", [Oracle()])
    assert list(result["protocol"]["image_sizes"].values()) == [[[48, 80]], [[900, 1600]]]
    assert {"reference", "reference_reduced"} <= result["heads"]["Oracle"]["mAP"].keys()


def test_a_derived_command_is_labelled(drives, tmp_path):
    result = score(open_source(drives).limited(2), tmp_path, [small("uniad")])
    assert "derived" in result["protocol"]["heads"]["UniAD"]["told_of_the_future"]


def test_a_turned_camera_moves_objects_as_projected_or_is_refused(tmp_path):
    usual = Rig.nuscenes()
    poses = usual.ego_from_camera.copy()
    poses[1, :3, :3] = frames.planar_pose(0, 0, np.radians(20))[:3, :3] @ poses[1, :3, :3]
    rig, car = Rig(usual.names, usual.intrinsics, poses, usual.image_sizes), [{"label": "car", "center": [14, 0]}]
    pipe, scenes = MagicBEVPipeline.from_pretrained("builtin"), [Scene("day", None, own, rig) for own in (car, [])]
    options = {"num_inference_steps": 3, "guidance_scale": 1, "output_type": "np"}
    full, empty = pipe(scene=scenes, generator=[torch.Generator().manual_seed(0) for _ in scenes], **options).images
    change = np.abs(full - empty).mean(axis=-1)[1]
    now, before = (outline(Scene(rig=each.cropped((224, 400))), scenes[0].boxes)[1] for each in (rig, usual))
    assert change[now].mean() > 5 * change[before].mean()
    scenes[0].to_file(tmp_path / "turned.yaml")
    with pytest.raises(InputError, match="would not match"):
        generate(tmp_path / "turned.yaml", tmp_path / "out", tiny.pipeline("magicdrive", False, rigs="nuscenes"))


@pytest.mark.parametrize("cameras", [3, 7])
def test_other_rigs_train(cameras, tmp_path):
    drive = simulator.Drive(3, rig_of(*np.arange(cameras) * 50).cropped(tiny.SIZE))
    data = tiny.write_dataset(tmp_path / "data", [Clip("drive", [drive.scene(0)])])
    train(SMOKE, tmp_path / "run", [f"data={data}", "steps=1", "views=null"])
    assert np.isfinite(logged(tmp_path / "run")).all()


def test_a_night_prompt_reaches_every_window(monkeypatch):
    pipe, prompts = tiny.video_pipeline(), []
    encode = pipe.encode_prompt
    monkeypatch.setattr(pipe, "encode_prompt", lambda texts: (prompts.extend(texts), encode(texts))[1])
    pipe([Scene("day")] * 5, prompt="night", window=2, guidance_scale=1, num_inference_steps=1)
    assert prompts == ["night"] * 4


def test_one_layout_differs_by_seed(pipe):
    generators = [torch.Generator().manual_seed(seed) for seed in range(8)]
    images = pipe("day", num_images_per_prompt=8, generator=generators, num_inference_steps=1, output_type="np").images
    assert len({each.tobytes() for each in images}) == 8
