from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from magicbev import Boxes, InputError, Rig
from magicbev.generator.conventions import is_like_nuscenes
from magicbev.scene import Crop


def rig_of(*yaws, **lens):
    return Rig.from_cameras(
        [{"name": f"C{i}", "position": [0, 0, 1.5], "yaw_deg": y, **lens} for i, y in enumerate(yaws)]
    )


def test_nuscenes_cameras_form_a_ring():
    assert Rig.nuscenes().neighbours.tolist() == [[(view - 1) % 6, (view + 1) % 6] for view in range(6)]


@pytest.mark.parametrize(
    ("yaws", "expected"),
    [
        ((0,), [[-1, -1]]),
        ((0, -55, 55), [[2, 1], [0, -1], [-1, 0]]),
        ((0, 180), [[-1, -1], [-1, -1]]),
        ((150, -150), [[1, -1], [-1, 0]]),
    ],
)
def test_an_open_rig_does_not_wrap_around(yaws, expected):
    assert rig_of(*yaws).neighbours.tolist() == expected


def test_a_camera_looks_where_it_is_told():
    u, v, depth = rig_of(90, pitch_deg=45, fov_deg=90).project(np.array([[0, 1.5, 0], [-0.1, 1.5, 0]]))[0].T
    np.testing.assert_allclose([u[0] / depth[0], v[0] / depth[0]], [800, 450])
    assert u[1] / depth[1] < 800


def test_a_box_is_seen_by_the_cameras_that_face_it():
    boxes = Boxes.from_list([{"label": "car", "center": center} for center in ([20, 0], [-20, 0], [20, 10.5])])
    assert [np.flatnonzero(views).tolist() for views in Rig.nuscenes().sees(boxes.corners).T] == [[1], [4], [0, 1]]


@pytest.mark.parametrize(
    ("size", "keep", "region"),
    [((224, 400), 1, (0, 4, 1600, 900)), ((272, 736), 0.92, (64, 356, 1536, 900)), ((424, 800), 1, (0, 52, 1600, 900))],
)
def test_a_crop_moves_pixels_as_its_matrix_says_and_can_be_undone(size, keep, region):
    crop, image = Crop((900, 1600), size, keep), Image.new("RGB", (1600, 900))
    image.paste("white", (1000, 600, 1016, 616))

    def centre(picture):
        return np.argwhere(np.array(picture)[..., 0] > 127).mean(axis=0)[::-1] + 0.5

    assert crop.valid_region == region
    np.testing.assert_allclose(centre(crop.apply(image)), (crop.matrix @ [1008, 608, 1])[:2], atol=0.05)
    np.testing.assert_allclose(centre(crop.undo(crop.apply(image))), [1008, 608], atol=0.05)


def test_only_nuscenes_own_cameras_are_like_it():
    rig = Rig.nuscenes()
    turned = rig.ego_from_camera.copy()
    turned[1, :3, :3] = rig_of(20).ego_from_camera[0, :3, :3]
    assert is_like_nuscenes(rig) and is_like_nuscenes(rig.cropped((224, 400)))
    assert not is_like_nuscenes(replace(rig, ego_from_camera=turned))
    assert not is_like_nuscenes(replace(rig, intrinsics=rig.intrinsics * [[2, 1, 1], [1, 2, 1], [1, 1, 1]]))
    assert not is_like_nuscenes(rig_of(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": ["a"] * 6}, "must differ"),
        ({"names": [*"abcde", "../f"]}, "only letters"),
        ({"names": []}, "1 to 32 cameras"),
        ({"intrinsics": np.zeros((6, 3, 3))}, "fx and fy above 0"),
        ({"ego_from_camera": Rig.nuscenes().ego_from_camera.swapaxes(1, 2)}, "transposed"),
        ({"image_sizes": (900, 10**6)}, "1 to 8192"),
    ],
)
def test_a_bad_rig_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        replace(Rig.nuscenes(), **change)
