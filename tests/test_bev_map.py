import numpy as np
import pytest

from magicbev import BevMap, InputError, Rig, Scene
from magicbev.scene import MAP_LAYERS, frames


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def layers_at(bev_map, x, y):
    cell = bev_map.rasterize()[:, round((x + 50) * 2), round((y + 50) * 2)]
    return {name for name, value in zip(MAP_LAYERS, cell, strict=True) if value}


def test_templates_put_the_ego_car_in_a_lane():
    straight, crossroads, curve = map(BevMap.template, ("straight", "crossroads", "curve"))
    assert layers_at(straight, 0, 0) == layers_at(curve, 0, 0) == {"drivable_area", "road_block"}
    assert layers_at(straight, 24, -7.5) == {"walkway"}
    assert "drivable_area" in layers_at(crossroads, 24, -30) and "ped_crossing" in layers_at(crossroads, 13, 0)
    assert "drivable_area" in layers_at(curve, 40, 16) and not layers_at(curve, 45, -3)


def test_a_bare_raster_is_magicdrives_and_reaches_the_model_unchanged():
    raster = np.random.default_rng(0).integers(2, size=(8, 200, 200))
    scene = Scene(bev_map=raster)
    np.testing.assert_array_equal(scene.bev_map.rasterize(ego_from_grid=scene.rig.ego_from_lidar), raster)
    ahead = np.zeros((8, 200, 200))
    ahead[0, 95:105, 135:145] = 1  # the LiDAR's y is forward
    assert layers_at(Scene(bev_map=ahead).bev_map, 21, 0) == {"drivable_area"}


@pytest.mark.parametrize("yaw", [0, 0.7, -2.5])
def test_raster_and_shapes_agree_in_any_frame(yaw):
    shapes, grid = BevMap.template("crossroads"), frames.planar_pose(4, -3, yaw)
    raster = BevMap.from_magicdrive(shapes.rasterize(50, 0.25, Rig.nuscenes().ego_from_lidar))
    expected = shapes.rasterize(30, 0.25, grid)
    for other in (raster, raster.vectors()):
        assert iou(other.rasterize(30, 0.25, grid)[0], expected[0]) > 0.97
        assert iou(other.rasterize(30, 0.25, grid)[2], expected[2]) > 0.85


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scene(bev_map=np.zeros((200, 200, 8))), r"shape \(8, n, n\).*got \(200, 200, 8\)"),
        (lambda: Scene(bev_map=np.zeros((8, 200, 100))), r"shape \(8, n, n\)"),
        (lambda: Scene(bev_map=np.full((8, 4, 4), np.nan)), "only 0 and 1"),
        (lambda: Scene(bev_map="crossroad"), "Did you mean 'crossroads'"),
        (lambda: BevMap.from_shapes({"road": [[(0, 0), (1, 1), (0, 1)]]}), "Unknown map layer"),
        (lambda: BevMap.from_shapes({"walkway": [[(0, 0), (1, 1)]]}), "at least 3 points"),
        (lambda: BevMap.from_shapes({"walkway": [[(0, 0), (1, 1), (1, 0), (0, 1)]]}), "Self-intersection"),
    ],
)
def test_a_bad_map_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
