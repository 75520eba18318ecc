"""Layouts in motion: interpolated between labelled frames, or as a scene file says."""

from dataclasses import replace

import numpy as np
import pytest

from magicbev import Boxes, Clip, InputError, Scene
from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset
from magicbev.scene import frames


def tracked(tracks, *boxes):
    boxes = Boxes.from_list([{"label": "car", **box} for box in boxes])
    notes = boxes.notes.copy()
    notes["track"] = list(tracks)
    return replace(boxes, notes=notes)


def clip_of(tmp_path, text, frame_rate=2):
    (tmp_path / "scene.yaml").write_text(text)
    return Clip.from_file(tmp_path / "scene.yaml", frame_rate)


def test_headings_go_the_short_way_and_tracks_appear_and_end():
    first = tracked("ab", {"center": [10, 0], "yaw_deg": 170}, {"center": [20, 5], "velocity": [4, 0]})
    second = tracked("ca", {"center": [30, -5]}, {"center": [14, 0], "yaw_deg": -170})
    clip = Clip("clip", [Scene(boxes=first), Scene(boxes=second, timestamp=1e6)]).at_rate(4)
    assert ["".join(sorted(scene.boxes.notes["track"])) for scene in clip] == ["ab", "ab", "ab", "ac", "ac"]
    np.testing.assert_allclose(clip[1].boxes.centers[:, 0], [11, 21])
    np.testing.assert_allclose(np.degrees([clip[1].boxes.yaws[0], clip[3].boxes.yaws[1]]), [175, -175])
    np.testing.assert_allclose([clip[1].boxes.velocities[0], clip[3].boxes.velocities[1]], [[4, 0]] * 2, atol=1e-9)


@pytest.mark.parametrize(("rate", "count"), [(12, 7), (5, 3), (2, 2), (1, 1)])
def test_interpolation_follows_the_simulators_own_motion(rate, count):
    drive = simulator.Drive(4)
    clip = Clip("clip", [drive.scene(6), drive.scene(6.5)]).at_rate(rate)
    assert len(clip) == count and len({scene.token for scene in clip}) == count
    for number, scene in enumerate(clip):
        true = drive.scene(6 + number / rate)
        own, theirs = np.intersect1d(scene.boxes.notes["track"], true.boxes.notes["track"], return_indices=True)[1:]
        assert scene.timestamp == pytest.approx(true.timestamp, abs=1) and len(own) > 0.9 * len(true.boxes)
        assert np.median(np.abs(scene.boxes.corners[own] - true.boxes.corners[theirs]).max(axis=(1, 2))) < 0.15
        assert (scene.bev_map.rasterize() != true.bev_map.rasterize()).mean() < 0.003


def test_real_keyframes_are_kept_as_they_are(minival):
    clip = Dataset(minival).clips[0]
    dense = clip.at_rate(12)
    assert [scene.token for scene in dense.frames[::6]] == [scene.token for scene in clip]
    assert dense[3].recording is None and not any(dense[3].boxes.notes["token"])
    assert (np.diff([scene.timestamp for scene in dense.frames[:13]]) > 6e4).all()


def test_velocities_are_over_the_ground(tmp_path):
    clip = clip_of(
        tmp_path,
        "ego: {velocity: 10}\nboxes: [{label: car, center: [20, 0], velocity: [0, 2]}, {label: bus, center: [30, 4]}]",
    )
    assert len(clip) == 5 and clip.interval == 0.5
    np.testing.assert_allclose(clip[2].boxes.centers[:, :2], [[10, 2], [20, 4]])
    np.testing.assert_allclose(clip[2].boxes.yaws, [np.pi / 2, 0])
    assert clip[0].boxes.corners.tolist() == Scene.from_file(tmp_path / "scene.yaml").boxes.corners.tolist()


def test_waypoints_are_passed_facing_the_way_and_then_it_stands(tmp_path):
    text = "duration: 5\nego: {waypoints: [[2, 12, 3], [3, 15, 9], [4, 15, 15]]}\nboxes: [{label: car, center: [9, 9]}]"
    clip = clip_of(tmp_path, text, 10)
    poses = np.stack([scene.world_from_ego for scene in clip])
    np.testing.assert_allclose(poses[[0, 20, 40, 50], :2, 3], [[0, 0], [12, 3], [15, 15], [15, 15]], atol=1e-9)
    steps = np.diff(poses[:40, :2, 3], axis=0)
    np.testing.assert_allclose(frames.heading(poses[:39]), np.arctan2(steps[:, 1], steps[:, 0]), atol=0.12)
    assert frames.heading(poses[[0, -1]]) == pytest.approx([0, np.pi / 2])
    np.testing.assert_allclose(clip[33].boxes.transformed(poses[33]).centers[0, :2], [9, 9])


@pytest.mark.parametrize(
    ("text", "rate", "message"),
    [
        ("ego: {velocity: 3, waypoints: [[1, 2, 3]]}", 2, "not both"),
        ("ego: {waypoints: [[2, 1, 1], [1, 2, 2]]}", 2, "times must rise"),
        ("ego: {waypoints: [[5, 0]]}", 2, r"waypoints\[0\]"),
        ("ego: {speed: 3}", 2, "Unknown key 'speed'"),
        ("duration: 100000", 2, "duration"),
        ("prompt: rain", 0, "frame rate"),
    ],
)
def test_bad_motion(tmp_path, text, rate, message):
    with pytest.raises(InputError, match=message):
        clip_of(tmp_path, text, rate)
