import numpy as np
import pytest
import torch

from magicbev import Boxes, InputError, Rig
from magicbev.scene import frames

CAR = {"label": "car", "center": [12.0, 0.0, 0.8], "size": [4.5, 1.9, 1.6], "yaw": 0.0}


def test_corners_follow_the_heading():
    corners = Boxes.from_list([CAR | {"yaw": np.pi / 2}]).corners[0]
    np.testing.assert_allclose(corners[:4, 1], 2.25)
    np.testing.assert_allclose(corners[0], [12 - 0.95, 2.25, 1.6])


def test_size_and_height_default_by_class():
    boxes = Boxes.from_list([{"label": "Traffic cone", "center": [3, 4], "yaw_deg": 90}])
    assert boxes.names == ["traffic_cone"]
    assert boxes.corners[0, :, 2].min() == pytest.approx(0)
    assert boxes.yaws[0] == pytest.approx(np.pi / 2)


def test_arrays_and_tensors_may_stand_in_a_mapping():
    boxes = Boxes.from_list([{"label": np.int64(3), "center": torch.tensor([1.0, 2, 3]), "size": np.ones(3)}])
    assert boxes.names == ["bus"] and boxes.centers.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("convention", "row"),
    [
        ("ego", [10, 3, 0.8, 4.5, 1.9, 1.6, np.radians(30)]),
        ("mmdet3d", [-3, 10 - 0.986, -1.84, 4.5, 1.9, 1.6, np.radians(120)]),
        ("magicdrive", [-3, 10 - 0.986, 0.8 - 1.84, 1.9, 4.5, 1.6, np.radians(-210)]),
    ],
)
def test_an_oblong_box_has_the_same_corners_in_each_convention(convention, row):
    expected = Boxes.from_list([CAR | {"center": [10, 3, 0.8], "yaw": np.radians(30)}]).corners
    np.testing.assert_allclose(Boxes.from_array([row], ["car"], convention=convention).corners, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_a_change_of_frame_moves_the_corners_rigidly(seed):
    rng = np.random.default_rng(seed)
    boxes = Boxes(
        rng.normal(0, 20, (9, 3)), rng.uniform(0.3, 9, (9, 3)), rng.uniform(-3, 3, 9), rng.integers(10, size=9)
    )
    pose = frames.pose(rng.normal(0, 500, 3), frames.rotation_from_angles(rng.normal(0, [2, 0.1, 0.1])))
    np.testing.assert_allclose(boxes.transformed(pose).corners, frames.transform(pose, boxes.corners), atol=1e-9)


def test_no_boxes_is_length_zero():
    for boxes in (Boxes(), Boxes.from_list([]), Boxes.from_array([], [], convention="magicdrive")):
        assert boxes.corners.shape == (0, 8, 3)
        assert Rig.nuscenes().sees(boxes.corners).shape == (6, 0)


def test_boxes_are_immutable_and_own_their_arrays():
    centers = np.ones((1, 3))
    boxes = Boxes(centers, centers, [0], ["car"])
    centers[:] = 5
    assert boxes.centers.max() == 1
    with pytest.raises(ValueError, match="read-only"):
        boxes.centers[0] = 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "carr"}, r"boxes: \[0\]\.label: Unknown label 'carr'. Did you mean 'car'"),
        ({"label": 10}, "out of range"),
        ({"center": [1, float("nan"), 0]}, r"center\[1\].*finite"),
        ({"center": [1]}, "center.*at least 2"),
        ({"size": [4, -2, 1]}, r"size\[1\].*greater than or equal to 0.001, got -2"),
        ({"center": [411, 1180, 0]}, "less than or equal to 1000"),
        ({"yaw": 90}, "For degrees use yaw_deg"),
        ({"yaw_deg": 90}, "not both"),
        ({"centre": [1, 2]}, "Did you mean 'center'"),
    ],
)
def test_a_bad_box_is_named(change, message):
    with pytest.raises(InputError, match=message):
        Boxes.from_list([CAR | change])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Boxes.from_list(np.zeros((2, 7))), "from_array"),
        (lambda: Boxes.from_array(np.ones((2, 6)), [0, 0], convention="ego"), r"\(N, 7\)"),
        (lambda: Boxes.from_array(np.ones((2, 7)), [0], convention="ego"), "labels must have shape"),
        (lambda: Boxes.from_array(np.ones((1, 7)), [-1], convention="ego"), "out of range"),
        (lambda: Boxes.from_array(np.ones((1, 7)), [0], convention="kitti"), "Unknown box convention"),
        (lambda: Boxes.from_array(-np.ones((1, 7)), [0], convention="ego"), "above zero"),
        (lambda: Boxes.from_array(np.full((1, 7), np.nan), [0], convention="ego"), "NaN"),
        (lambda: Boxes.from_list([CAR] * 2001), "2000 boxes"),
    ],
)
def test_bad_arrays_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
