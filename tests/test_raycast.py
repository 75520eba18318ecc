import numpy as np
import pytest
import shapely
import torch

from magicbev import BevMap, Boxes, Rig, Scene
from magicbev.scene import frames, projection, sensing
from magicbev.scene.raycast import Rays, Shape, Solids, cast, local_points, normals

SIZE = (30, 50)  # not a multiple of the tile


def boxes_at(*centers, label="car"):
    return Boxes.from_list([{"label": label, "center": center} for center in centers])


def marched(rays, solids, steps):
    """The nearest solid along each ray, by testing points one after another."""
    points = rays.origins[:, None, None, None] + rays.directions.permute(1, 2, 3, 0)[..., None, :] * steps[:, None]
    first = torch.full(points.shape[:3], torch.inf)
    for center, inverse, shape in zip(solids.centers, solids.inverse_axes, solids.shapes, strict=True):
        local = (points - center) @ inverse.T
        radius = local[..., : {Shape.BOX: 0, Shape.BALL: 3, Shape.CYLINDER: 2}[int(shape)]].square().sum(-1)
        inside = (local.abs().amax(-1) <= 1) & (radius <= 1)
        if not inside[..., 0].any():
            first = torch.minimum(first, torch.where(inside, steps, torch.inf).amin(-1))
    return first


@pytest.mark.parametrize("seed", range(2))
def test_casting_agrees_with_marching(seed):
    rng = np.random.default_rng(seed)
    axes = frames.rotation_from_angles(rng.uniform(-3, 3, (9, 3))) * rng.uniform(0.5, 3.5, (9, 1, 3))
    solids = Solids.of(rng.uniform(-8, 8, (9, 3)) * [1, 1, 0.3], axes, np.arange(9) % 3, "cpu")
    rays = Rays.from_rig(Rig.nuscenes(), (11, 19))
    expected, got = marched(rays, solids, torch.arange(0, 16, 0.02)), cast(rays, solids).distance
    assert 0.1 < expected.isfinite().float().mean() < 0.9
    assert (got <= expected + 1e-3).all()  # nothing was culled that marching meets
    assert torch.isclose(got, expected, atol=0.03).float().mean() > 0.995  # marching steps over slivers


def test_normals_face_the_ray():
    solids = Solids.of(np.array([[8.0, y, 1.5] for y in (-3, 0, 3)]), np.stack([np.eye(3)] * 3), np.arange(3), "cpu")
    rays = Rays.from_rig(Rig.nuscenes(), SIZE)
    hits = cast(rays, solids)
    hit = hits.solid >= 0
    solid, points = hits.solid[hit], rays.points(hits.distance)[:, hit]
    normal = normals(solids, solid, local_points(solids, solid, points))
    assert solid.unique().tolist() == [0, 1, 2] and ((normal * rays.directions[:, hit]).sum(0) < 0).all()
    torch.testing.assert_close(
        normal[:, solid == 1], points[:, solid == 1] - solids.centers[1, :, None], atol=1e-3, rtol=0
    )


def test_a_projected_box_fills_its_corners_outline():
    rig, boxes = Rig.nuscenes().cropped((112, 200)), boxes_at([14, 1], label="bus")
    picture = projection.project_boxes(boxes, Rays.from_rig(rig, (112, 200)))
    pixels, corners = picture[1, 3].nonzero().flip(1).numpy() + 0.5, rig.project(boxes.corners)[1, 0]
    outline = corners[:, :2] / corners[:, 2:]
    np.testing.assert_allclose([pixels.min(0), pixels.max(0)], [outline.min(0), outline.max(0)], atol=1)
    assert not picture[[0, 2, 3, 4, 5]].any() and picture.abs().max() <= 1


def test_the_projected_map_lies_on_the_ground():
    rig = Rig.nuscenes().cropped((112, 200))
    patch = BevMap.from_shapes({"walkway": [[(9, 1), (12, 1), (12, 3), (9, 3)]]})
    picture = projection.project_map(patch, Rays.from_rig(rig, (112, 200)))
    corners = rig.project(np.array([(9, 1, 0), (12, 1, 0), (12, 3, 0), (9, 3, 0)]))[1]
    middle = shapely.Polygon(corners[:, :2] / corners[:, 2:]).centroid
    np.testing.assert_allclose(picture[1, 2].nonzero().float().mean(0) + 0.5, [middle.y, middle.x], atol=1)
    assert picture.sum() == picture[1, 2].sum()


def test_measuring_counts_points_and_sees_occlusion():
    boxes = boxes_at([10, 0], label="bus") + boxes_at([25, 0], [0, 9]) + boxes_at([-95, 0], label="pedestrian")
    notes = sensing.measured(Scene(boxes=boxes), None).notes
    assert notes["visibility"].tolist() == [4, 1, 4, 4]
    assert notes["lidar_points"][0] > 100 and notes["lidar_points"][1] == 0
    assert notes["lidar_points"][3] >= 1  # or the devkit would drop a box that the picture shows


def test_an_empty_sweep_is_the_ground():
    rig = Rig.nuscenes()
    points = frames.transform(rig.ego_from_lidar, sensing.sweep(rig, Solids.cuboids(Boxes()))[:, :3])
    assert len(points) > 20_000 and np.abs(points[:, 2]).max() < 1e-3
