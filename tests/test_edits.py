"""Edits of a scene, and of its images."""

import json

import numpy as np
import pytest
import torch

from magicbev import BevMap, Clip, InputError, Rig, Scene
from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset, DatasetWriter
from magicbev.scene import frames, sensing
from magicbev.scene.raycast import Rays, Solids, cast
from tests import tiny
from tests.test_rig import rig_of

CARS = [{"label": "car", "center": [12, 0], "velocity": 5}, {"label": "truck", "center": [-15, 3.5]}]


def test_each_edit_changes_its_own_label_and_leaves_the_original():
    scene = Scene("rain", "crossroads", CARS)
    assert scene.add_box("traffic cone", [5, 2]).boxes.names == ["car", "truck", "traffic_cone"]
    assert scene.remove_box(0).boxes.names == ["truck"]
    assert (scene.move_box(-1, forward=2, left=-1).boxes.centers - scene.boxes.centers).tolist() == [
        [0, 0, 0],
        [2, -1, 0],
    ]
    turned = scene.turn_box(0, np.pi / 2).boxes
    assert turned.yaws.tolist() == [np.pi / 2, 0] and turned.velocities[0] == pytest.approx([0, 5])
    bus, same = (scene.relabel_box(0, "bus", resize=resize).boxes for resize in (True, False))
    assert bus.names == same.names == ["bus", "truck"] and bus.sizes[0, 0] > 9 > same.sizes[0, 0]
    assert bus.corners[..., 2].min(axis=1) == pytest.approx([0, 0])
    assert scene.with_prompt("fog").prompt == "fog" and len(scene.with_rig(rig_of(0, 50)).rig) == 2
    first, again, other = (scene.jitter(seed).boxes.centers for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist() and np.abs(first - scene.boxes.centers).max() < 1.5
    assert scene.boxes.corners.tolist() == Scene(boxes=CARS).boxes.corners.tolist() and scene.prompt == "rain"
    with pytest.raises(InputError, match="no box 2"):
        scene.move_box(2, forward=1)


@pytest.mark.parametrize("seed", range(4))
def test_when_the_ego_moves_the_map_and_boxes_stay_in_the_world(seed):
    scene, move = simulator.Drive(seed).scene(2), np.random.default_rng(seed).uniform(-3.5, 3.5, 3)
    if seed % 2:
        scene = Scene(bev_map=BevMap.from_raster(scene.bev_map.rasterize(), 0.5), boxes=scene.boxes)
    moved, pose = scene.move_ego(*move), frames.planar_pose(*move)
    np.testing.assert_allclose(
        *(frames.transform(s.world_from_ego, s.boxes.corners) for s in (moved, scene)), atol=1e-6
    )
    assert (moved.bev_map.rasterize(30) != scene.bev_map.rasterize(30, 0.5, pose)).mean() < 1e-3
    assert (moved.bev_map.rasterize(30) != scene.bev_map.rasterize(30)).mean() > 1e-2


def test_odd_boxes_are_flagged():
    scene = Scene(boxes=CARS, rig=rig_of(0, 180))
    assert scene.doubts() == []
    for label, center, said in [
        ("car", [0, 20], "Box 2 (car) is seen by no camera."),
        ("traffic_cone", [-25, 5.6], "Box 2 (traffic_cone) is seen by no camera: it is hidden"),
        ("car", [13, 1], "Box 0 (car) overlaps box 2 (car)."),
        ("pedestrian", [8, -2, 2.9], "Box 2 (pedestrian) floats 2.0 m above"),
        ("bus", [30, -6, 0], "Box 2 (bus) is sunk"),
    ]:
        (doubt,) = scene.add_box(label, center).doubts()
        assert doubt.startswith(said)


def test_an_edited_scene_never_exports_the_old_lidar(excerpt, tmp_path):
    source = Dataset(excerpt)
    clip = max(source.clips, key=len)
    scenes = [clip[0].add_box("bus", [12, 0]), clip[1].with_prompt("night")]
    with DatasetWriter(tmp_path / "out", [Clip(clip.name, scenes, clip.token, clip.log)], {}, source) as writer:
        for frame, scene in enumerate(scenes):
            writer.add((0, frame), scene, clip[frame].images(), {})
    edited, kept = Dataset(tmp_path / "out").clips[0]
    details = json.loads((tmp_path / "out/magicbev.json").read_text())["samples"]
    assert [each.get("synthetic_lidar") for each in details] == [True, None] and edited.token != clip[0].token
    assert np.array_equal(kept.recording.lidar(), clip[1].recording.lidar())
    points = frames.transform(edited.rig.ego_from_lidar, edited.recording.lidar()[:, :3])
    bus = edited.boxes[len(clip[0].boxes)]
    assert bus.names == ["bus"] and bus.notes["lidar_points"][0] == pytest.approx(
        sensing.count_points(bus, points)[0], rel=0.05
    )
    assert bus.notes["lidar_points"][0] > 100


def edit(pipe, scene, edited):
    images = pipe.edit(scene, edited, generator=torch.Generator().manual_seed(0)).images[0]
    return (np.array(images) != np.array(scene.images())).any(axis=-1)


def outline(scene, boxes):
    height, width = scene.rig.image_sizes[0]
    return (cast(Rays.from_rig(scene.cameras, (height, width)), Solids.cuboids(boxes)).solid >= 0).numpy()


def test_only_what_an_edit_touches_is_drawn_again_in_every_view_that_sees_it(pipe):
    scene = Scene(boxes=CARS)
    scene = scene.with_images(pipe(scene=scene).images[0])
    moved = scene.move_box(0, left=6)
    changed, touched = edit(pipe, scene, moved), outline(scene, scene.boxes[0] + moved.boxes[0])
    assert changed.any(axis=(1, 2)).tolist() == touched.any(axis=(1, 2)).tolist() == [True, True] + [False] * 4
    assert changed[touched].mean() > 0.9 and changed[:2].mean() < 0.5
    assert not edit(pipe, scene, scene).any() and edit(pipe, scene, scene.move_ego(left=3.5)).mean() > 0.9
    with pytest.raises(InputError, match="no images to keep"):
        pipe.edit(scene, scene.with_rig(Rig.nuscenes()))
    with pytest.raises(InputError, match="only a layout"):
        pipe.edit(moved, scene)


def test_an_object_goes_into_a_real_drive_at_its_full_size(excerpt, caplog):
    scene = Dataset(excerpt).clips[0][0]
    edited = scene.add_box("construction_vehicle", [14, -1, 4])
    changed = edit(tiny.pipeline("magicdrive", geometry=False), scene, edited)
    assert changed.shape == (6, 900, 1600) and changed.any(axis=(1, 2)).tolist() == [False, True] + [False] * 4
    assert changed[outline(scene, edited.boxes[-1])].mean() > 0.9 and "floats" in caplog.text
