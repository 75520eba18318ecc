"""`predict`, and the inputs that are no dataset: a folder of images, and MagicDrive's demo samples."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml

from magicbev import InputError, Rig, Scene
from magicbev.data.folders import open_folder
from magicbev.data.nuscenes import Dataset
from magicbev.data.simulator.stage import Stage
from magicbev.data.sources import open_source
from magicbev.workflows.generate import generate
from magicbev.workflows.predict import predict
from tests import tiny
from tests.test_cli import run
from tests.test_forecasting import small


@pytest.fixture
def folder(tmp_path):
    """Two rendered moments, numbered 9 and 10, with a car 12 and then 20 m ahead."""
    rig, root = Rig.nuscenes().cropped((224, 400)), tmp_path / "images"
    for number, metres in ((9, 12), (10, 20)):
        scene = Scene("day", boxes=[{"label": "car", "center": [metres, 0]}], rig=rig)
        for name, image in zip(rig.names, Stage.of(scene).shot(scene).images(), strict=True):
            (root / name).mkdir(parents=True, exist_ok=True)
            image.save(root / name / f"{number}.PNG")
    cameras = [
        {"name": name, "width": 400, "height": 224, "intrinsics": lens.tolist(), "ego_from_camera": mount.tolist()}
        for name, lens, mount in zip(rig.names, rig.intrinsics, rig.ego_from_camera, strict=True)
    ]
    (root / "calibration.yaml").write_text(yaml.safe_dump({"cameras": cameras}))
    return root


def test_images_and_a_calibration_are_enough(folder, tmp_path):
    assert run("predict", folder, "--out", tmp_path / "out", "--head", "bevdet=builtin") == 0
    samples = json.loads((tmp_path / "out/predictions.json").read_text())["samples"]
    best = [max(sample["boxes"], key=lambda box: box["score"]) for sample in samples]
    assert [box["label"] for box in best] == ["car", "car"] and (tmp_path / "out" / samples[1]["picture"]).is_file()
    np.testing.assert_allclose([box["center"][:2] for box in best], [[12, 0], [20, 0]], atol=1)


def test_a_head_that_needs_more_names_it(folder, drives, tmp_path):
    assert predict(folder, tmp_path / "uniad", small("uniad"), limit=1)["samples"][0]["plan"] is None
    assert len(predict(drives, tmp_path / "drives", small("thinktwice"), limit=2)["samples"][1]["plan"]) == 6
    for head, message in ((small("thinktwice"), "the car's motion"), ("bevdet", "only the simulator")):
        with pytest.raises(InputError, match=message):
            predict(folder, tmp_path / "out", head)
    assert not (tmp_path / "out").exists()


def test_cameras_must_have_as_many_images_as_each_other(folder):
    for camera in (path for path in folder.iterdir() if path.is_dir()):
        (camera / "9.PNG").rename(camera.with_suffix(".png"))
        shutil.rmtree(camera)
    assert len(open_folder(folder).clips) == 1
    (folder / "CAM_BACK.png").unlink()
    with pytest.raises(InputError, match="0 for CAM_BACK,"):
        open_folder(folder)


def demo_sample(scene):
    """As MagicDrive's preprocessing makes it of nuScenes' records."""
    lidar_from_ego, intrinsics = np.linalg.inv(scene.rig.ego_from_lidar), np.tile(np.eye(4), (6, 1, 1))
    boxes, intrinsics[:, :3, :3] = scene.boxes.transformed(lidar_from_ego), scene.rig.intrinsics
    crops = zip(scene.rig.crops((224, 400)), scene.images(), strict=True)
    return {
        "img": torch.tensor(np.array([crop.apply(image) for crop, image in crops])).permute(0, 3, 1, 2) / 127.5 - 1,
        "gt_bboxes_3d": torch.tensor(np.c_[boxes.centers, boxes.sizes[:, [1, 0, 2]], -boxes.yaws - np.pi / 2]).float(),
        "gt_labels_3d": torch.tensor(boxes.labels),
        "gt_masks_bev": scene.bev_map.rasterize(50, 0.5, scene.rig.ego_from_lidar),
        "camera_intrinsics": torch.tensor(intrinsics).float(),
        "lidar2camera": torch.tensor(np.linalg.inv(lidar_from_ego @ scene.cameras.ego_from_camera)).float(),
        "metas": {"location": scene.location, "description": scene.prompt, "token": scene.token},
    }


def test_a_folder_of_demo_samples_is_a_source(excerpt, tmp_path):
    scenes, pipe = [clip[0] for clip in Dataset(excerpt).clips], tiny.pipeline("magicdrive", False, rigs="nuscenes")
    for number, scene in enumerate(scenes):
        torch.save(demo_sample(scene), tmp_path / f"{number}.pth")
    for scene, clip in zip(scenes, open_source(tmp_path).clips, strict=True):
        np.testing.assert_allclose(*(s.cameras.project(s.boxes.centers) for s in (clip[0], scene)), 1e-4, atol=0.05)
        assert np.abs(clip[0].boxes.centers - scene.boxes.centers)[:, 2].mean() < 0.3
        assert np.abs(np.array(clip[0].images(), float) - np.array(scene.images()))[:, 8:].mean() < 4
    out = Dataset(generate(tmp_path, tmp_path / "out", pipe))
    assert [(c[0].token, c[0].prompt) for c in out.clips] == [(s.token, s.prompt) for s in scenes]


def test_what_is_no_demo_sample(excerpt, tmp_path):
    sample = demo_sample(Dataset(excerpt).clips[0][0])
    for content, message in [
        ({"state_dict": {}}, "has no gt_bboxes_3d"),
        (sample | {"metas": shutil.rmtree}, "could run code"),
        (sample | {"gt_masks_bev": np.array([shutil.rmtree])}, "could run code"),
        (sample | {"gt_labels_3d": torch.zeros(1)}, "gt_labels_3d has 1"),
        (sample | {"lidar2camera": sample["lidar2camera"].mT}, "lidar2camera must be a rotation"),
    ]:
        torch.save(content, tmp_path / "odd.pth")
        with pytest.raises(InputError, match=rf"odd\.pth.*{message}"):
            open_source(tmp_path / "odd.pth").clips[0][0]
