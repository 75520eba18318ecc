"""What holds for any scene, on seeded random ones."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from magicbev import Boxes, Clip, Rig, Scene
from magicbev.data.nuscenes import Dataset, DatasetWriter
from magicbev.scene import CLASSES, frames


def random_pose(rng):
    return frames.pose(rng.normal(0, 100, 3), frames.rotation_from_angles(rng.uniform(-1, 1, 3) * [np.pi, 0.3, 0.3]))


@pytest.fixture(params=range(8))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def scene(rng):
    count = rng.integers(1, 12)
    centers, sizes = rng.uniform(-1, 1, (count, 3)) * [40, 40, 2], rng.uniform(0.3, 9, (count, 3))
    boxes = Boxes(centers, sizes, rng.uniform(-7, 7, count), rng.choice(CLASSES, count), None, centers[:, 1::-1] / 5)
    cameras = [
        {"name": f"C{number}", "position": rng.uniform(0.5, 2, 3).tolist(), "fov_deg": rng.uniform(30, 120)}
        | dict(zip(("yaw_deg", "pitch_deg", "roll_deg"), rng.uniform(-1, 1, 3) * [180, 20, 10], strict=True))
        | dict(zip(("width", "height"), rng.integers(16, 90, 2).tolist(), strict=True))
        for number in range(rng.integers(1, 8))
    ]
    return Scene("<b>a: b</b>", str(rng.choice(["straight", "curve"])), boxes, Rig.from_cameras(cameras))


def assert_same(first, second, atol=1e-6):
    assert first.boxes.names == second.boxes.names and first.prompt == second.prompt
    np.testing.assert_allclose(first.boxes.corners, second.boxes.corners, atol=atol)
    np.testing.assert_allclose(first.rig.ego_from_camera, second.rig.ego_from_camera, atol=atol)
    np.testing.assert_allclose(first.rig.intrinsics, second.rig.intrinsics, atol=atol)
    assert (first.bev_map.rasterize(40, 0.43) != second.bev_map.rasterize(40, 0.43)).mean() < 2e-3


def test_changes_of_frame_compose_and_undo(rng, scene):
    first, second, boxes = random_pose(rng), random_pose(rng), scene.boxes
    moved = boxes.transformed(first).transformed(second)
    np.testing.assert_allclose(moved.corners, frames.transform(second @ first, boxes.corners), atol=1e-6)
    np.testing.assert_allclose(boxes.transformed(first).transformed(np.linalg.inv(first)).velocities, boxes.velocities)
    turn = first[:3, :3]
    np.testing.assert_allclose(frames.rotation_from_quaternion(frames.quaternion_from_rotation(turn)), turn, atol=1e-9)


def test_a_pixels_ray_projects_back_to_it_through_any_crop(rng, scene):
    rig, size = scene.rig, tuple(rng.integers(8, 60, 2).tolist())
    for view, crop in enumerate(rig.crops(size)):
        pixel = np.r_[rng.uniform(0, rig.image_sizes[view, ::-1]), 1] * rng.uniform(1, 50)
        point = frames.transform(rig.ego_from_camera[view], np.linalg.solve(rig.intrinsics[view], pixel))
        np.testing.assert_allclose(rig.project(point)[view], pixel)
        np.testing.assert_allclose(rig.cropped(size).project(point)[view], crop.matrix @ pixel)
        assert rig.sees(np.tile(point, (1, 8, 1)))[view, 0]


def test_each_edit_is_undone_by_its_opposite(rng, scene):
    index, move = int(rng.integers(len(scene.boxes))), rng.normal(0, 3, 3)
    assert_same(scene.move_box(index, *move).move_box(index, *-move), scene)
    assert_same(scene.turn_box(index, move[0]).turn_box(index, -move[0]), scene)
    assert_same(scene.add_box("bus", move).remove_box(-1), scene)
    assert_same(scene.move_ego(*move).seen_from(np.linalg.inv(frames.planar_pose(*move))), scene)


def test_a_scene_file_gives_the_scene_back(rng, scene, tmp_path):
    scene = scene.move_ego(*rng.normal(0, 2, 3))
    scene.to_file(tmp_path / "scene.yaml")
    assert_same(Scene.from_file(tmp_path / "scene.yaml"), scene, atol=2e-3)


def test_a_dataset_gives_the_scene_back(rng, scene, tmp_path):
    scene = replace(scene, world_from_ego=frames.level(random_pose(rng)))
    with DatasetWriter(tmp_path, [Clip("clip", [scene])], {}) as writer:
        writer.add((0, 0), scene, [Image.new("RGB", (w, h)) for h, w in scene.rig.image_sizes.tolist()], {})
    assert_same(Dataset(tmp_path).clips[0][0], scene, atol=1e-4)
