import json
import logging
import pickle
import shutil

import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.map_expansion.map_api import NuScenesMap
from nuscenes.utils.geometry_utils import view_points

from magicbev import InputError
from magicbev.data.nuscenes import Dataset, index
from magicbev.generator.conventions import is_like_nuscenes
from magicbev.scene import frames, sensing


@pytest.fixture
def tables_only(excerpt, tmp_path):
    """A writable copy without images or sweeps."""
    for path in excerpt.rglob("*"):
        if path.suffix in (".json", ".png"):
            (copy := tmp_path / "root" / path.relative_to(excerpt)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return tmp_path / "root"


def edit(path, change):
    rows = json.loads(path.read_text())
    change(rows)
    path.write_text(json.dumps(rows))


def test_the_excerpt_with_its_gaps(excerpt):
    first, second = Dataset(excerpt).clips
    scenes = [*first, *second]
    assert (first.name, second.name) == ("scene-0061", "scene-0103")
    assert [len(scene.boxes) + len(scene.ignored) for scene in scenes] == [69, 23, 30]
    assert [scene.recording.lidar() is not None for scene in scenes] == [True, True, False]
    assert scenes[0].prompt.startswith("Parked truck") and scenes[0].location == "singapore-onenorth"
    assert [image.size for image in scenes[2].images()] == [(1600, 900)] * 6
    assert scenes[1].can_bus["vel"][0] == pytest.approx(8.56, abs=0.1)
    assert all(is_like_nuscenes(scene.rig) for scene in scenes)


def test_boxes_hold_their_recorded_points(excerpt):
    scene = Dataset(excerpt).clips[0][0]
    points = frames.transform(scene.rig.ego_from_lidar, scene.recording.lidar()[:, :3])
    assert sensing.count_points(scene.boxes, points).tolist() == scene.boxes.notes["lidar_points"].tolist()


def test_projection_equals_the_devkits_with_each_cameras_own_pose(excerpt):
    scene, tables = Dataset(excerpt).clips[1][1], NuScenes("v1.0-mini", str(excerpt), verbose=False)
    boxes, compared = scene.boxes + scene.ignored, 0
    for name, pixels in zip(scene.rig.names, scene.cameras.project(boxes.centers), strict=True):
        _, theirs, intrinsics = tables.get_sample_data(tables.get("sample", scene.token)["data"][name])
        for box in theirs:
            ours = pixels[boxes.notes["token"] == box.token][0]
            np.testing.assert_allclose(ours[:2] / ours[2], view_points(box.center[:, None], intrinsics, True)[:2, 0])
            compared += 1
    assert compared >= 30


def test_maps_equal_the_devkits(excerpt):
    scene, layers = Dataset(excerpt).clips[1][0], ["drivable_area", "ped_crossing", "walkway"]
    patch, angle = (*scene.world_from_ego[:2, 3], 100, 100), np.degrees(frames.heading(scene.world_from_ego))
    theirs = NuScenesMap(str(excerpt), scene.location).get_map_mask(patch, angle, layers, (200, 200))
    assert theirs.any(axis=(1, 2)).all()
    np.testing.assert_array_equal(scene.bev_map.rasterize()[:3], theirs.swapaxes(1, 2))


def test_tracks_and_velocities_without_images(minival):
    scenes = [scene for clip in Dataset(minival, "mini_val").clips for scene in clip]
    tables = NuScenes("v1.0-mini", str(minival), verbose=False)
    world = [(scene.boxes + scene.ignored).transformed(scene.world_from_ego) for scene in scenes]
    notes = np.concatenate([boxes.notes for boxes in world])
    assert (len(scenes), len(notes), len(set(notes["track"]))) == (81, 4514, 218)
    expected = [tables.box_velocity(token)[:2] for token in notes["token"]]
    np.testing.assert_allclose(np.concatenate([boxes.velocities for boxes in world]), expected, atol=1e-4)
    with pytest.raises(InputError, match="Cannot read the image"):
        scenes[0].images()


def test_lyft_has_seven_cameras_and_says_once_that_it_has_no_map(lyft, caplog):
    clip = Dataset(lyft).clips[0]
    with caplog.at_level(logging.WARNING):
        scene, _ = clip[0], clip[0]
    assert caplog.text.count("plain straight road") == 1
    assert scene.rig.names[6] == "CAM_FRONT_ZOOMED" and scene.boxes.names == ["car"] * 4
    assert scene.rig.neighbours.tolist() == [[5, 1], [0, 2], [1, 3], [2, 4], [3, 5], [4, 0], [1, 1]]


def test_splits(tables_only):
    assert [clip.name for clip in Dataset(tables_only, "mini_val").clips] == ["scene-0103"]
    with pytest.raises(InputError, match="No scene"):
        Dataset(tables_only, "test")
    with pytest.raises(InputError, match="Did you mean 'mini_val'"):
        Dataset(tables_only, "minival")
    shutil.copytree(tables_only / "v1.0-mini", tables_only / "v1.0-trainval")
    assert [Dataset(tables_only, split).version for split in ("train", "mini_train")] == ["v1.0-trainval", "v1.0-mini"]
    with pytest.raises(InputError, match="Say which with --split"):
        Dataset(tables_only)
    shutil.rmtree(tables_only / "v1.0-mini")
    with pytest.raises(InputError, match="--split train or --split val"):
        Dataset(tables_only)


def test_the_index_serves_without_the_devkit_until_a_table_changes(tables_only, monkeypatch):
    old = Dataset(tables_only).index.folder
    with monkeypatch.context() as patch:
        patch.setattr("magicbev.errors.find_spec", lambda name: None)
        patch.setattr(index, "_build", None)
        dataset = Dataset(tables_only)
        assert isinstance(dataset.index.boxes, np.memmap) and dataset.clips[1][0].bev_map.rasterize().any()
        edit(tables_only / "v1.0-mini/scene.json", lambda rows: rows[0].update(description="Changed"))
        with pytest.raises(InputError, match=r"pip install '\.\[nuscenes\]'"):
            Dataset(tables_only)
    assert Dataset(tables_only).clips[0][0].prompt == "Changed" and not old.exists()


def test_a_worker_maps_the_index_in_place_of_copying_it(minival):
    dataset = Dataset(minival)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < dataset.index.boxes.nbytes / 20
    assert np.array_equal(pickle.loads(pickled).clips[1][7].boxes.centers, dataset.clips[1][7].boxes.centers)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "v1.0-mini/ego_pose.json").unlink(), "not a whole nuScenes dataset.*ego_pose"),
        (lambda root: (root / "v1.0-mini/instance.json").write_text("[{"), "not a whole nuScenes dataset"),
        (lambda root: shutil.rmtree(root / "v1.0-mini"), "not a nuScenes dataroot"),
        (
            lambda root: edit(root / "v1.0-mini/sample_data.json", lambda rows: rows[1].update(filename="../x.jpg")),
            "outside the dataset",
        ),
    ],
)
def test_a_damaged_dataset_is_refused(tables_only, damage, message):
    damage(tables_only)
    with pytest.raises(InputError, match=message):
        Dataset(tables_only)
