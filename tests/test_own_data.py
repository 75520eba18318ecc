"""From a user's own recordings to a dataroot."""

import json
import runpy
import sys

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

from magicbev import InputError
from magicbev.data.nuscenes import Dataset
from magicbev.data.sources import open_source
from magicbev.scene import frames
from magicbev.workflows.ingest import ingest
from magicbev.workflows.train import train
from tests.conftest import ROOT
from tests.test_rig import rig_of
from tests.test_training import SMOKE, logged

INTRINSICS = np.array([[300.0, 0, 325], [0, 300, 178], [0, 0, 1]])
BENDS = {"pinhole": [], "radtan": [-0.25, 0.06, 0.002, -0.001, 0], "fisheye": [0.05, -0.01, 0, 0]}
MOUNT, CENTER = rig_of(0).ego_from_camera[0], np.array([12.0, 6, 0.8])
ORIGIN = np.array([512_000.0, 4_100_000])


def record(folder, lens="radtan", camera=None, box=None, **manifest):
    """A drive of two frames, with a white spot where the lens shows its one car's centre."""
    point, bend = frames.transform(np.linalg.inv(MOUNT), CENTER)[None, None], np.array(BENDS[lens])
    pixel = (cv2.fisheye if lens == "fisheye" else cv2).projectPoints(
        point, np.zeros(3), np.zeros(3), INTRINSICS, bend
    )[0]
    spot = np.exp(-np.square(np.indices((360, 640)).T - pixel.ravel()[::-1]).sum(axis=-1).T / 18)
    Image.fromarray((255 * spot).astype(np.uint8)).save(folder / "front.png")
    boxes = [
        {"label": "sedan", "center": CENTER.tolist(), "track": 7} | (box or {}),
        {"label": "dog", "center": [3, 3]},
    ]
    moments = [
        {"time": 100 + time, "world_from_ego": frames.planar_pose(*np.add(ORIGIN, [0, 4 * time]), np.pi / 2).tolist()}
        | {"images": {"front": "front.png"}, "boxes": boxes}
        for time in (0.5, 0)
    ]
    road = np.add(ORIGIN, [[-4, -60], [4, -60], [4, 60], [-4, 60]]).tolist()
    (folder / "drive.json").write_text(
        json.dumps({"prompt": "Dusk", "map": {"drivable_area": [road]}, "frames": moments})
    )
    own = {"name": "front", "width": 640, "height": 360, "lens": lens, "distortion": BENDS[lens]}
    own |= {"intrinsics": INTRINSICS.tolist(), "ego_from_camera": MOUNT.tolist()} | (camera or {})
    content = {"cameras": [own], "classes": {"sedan": "car", "dog": None}, "drives": ["drive.json"]} | manifest
    (folder / "manifest.yaml").write_text(yaml.safe_dump(content))
    return folder / "manifest.yaml"


@pytest.mark.parametrize("lens", BENDS)
def test_labels_fit_the_undistorted_images(lens, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_data.py", str(record(tmp_path, lens)), "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "train/own_data.py"), run_name="__main__")
    scene = Dataset(tmp_path / "out").clips[0][0]
    brightness = np.array(scene.images()[0].convert("L"), float).clip(min=20) - 20
    u, v, depth = scene.cameras.project(scene.boxes.centers)[0, 0]
    np.testing.assert_allclose(
        (np.indices(brightness.shape) * brightness).sum(axis=(1, 2)) / brightness.sum() + 0.5,
        [v / depth, u / depth],
        atol=0.3,
    )
    assert scene.boxes.names == ["car"] and scene.boxes.has_points.all() and scene.recording.lidar() is None
    np.testing.assert_allclose(scene.boxes.velocities, [[4, 0]], atol=1e-3)
    road = scene.bev_map.rasterize()[0]
    assert road[10:190, 100].all() and not road[100, 112:].any() and open_source(tmp_path / "out").imagery == "real"


def test_a_single_camera_without_a_map_trains(tmp_path):
    manifest = record(tmp_path)
    (tmp_path / "drive.json").write_text(json.dumps(json.loads((tmp_path / "drive.json").read_text()) | {"map": None}))
    root = ingest(manifest, tmp_path / "data")
    assert not Dataset(root).clips[0][0].bev_map.rasterize().any()
    train(SMOKE, tmp_path / "run", [f"data={root}", "steps=2"])
    assert np.isfinite(logged(tmp_path / "run")).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera": {"lens": "ftheta"}}, "Camera front: Unknown lens model 'ftheta'"),
        ({"camera": {"lens": "pinhole"}}, "takes 0 distortion"),
        ({"camera": {"width": 1280}}, r"front\.png is \(640, 360\)"),
        ({"camera": {"name": "rear"}}, "images must name each of rear"),
        ({"camera": {"ego_from_camera": MOUNT.T.tolist()}}, "transposed"),
        ({"classes": {"sedan": "car"}}, r"drive\.json, the frame at 100\.0 s: Unknown label 'dog'.*to null"),
        ({"box": {"yaw": 90}}, "yaw_deg"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        ingest(record(tmp_path, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()
