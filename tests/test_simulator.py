from collections import Counter

import numpy as np
import pytest
import shapely

from magicbev import InputError, Rig
from magicbev.data import simulator
from magicbev.data.simulator.town import footprints
from magicbev.scene import CLASSES, frames, sensing
from magicbev.scene.classes import CLASS_IDS
from magicbev.scene.raycast import Rays, Solids, cast
from magicbev.storage import digest


@pytest.fixture(scope="module")
def middles():
    return [clip[4] for clip in simulator.held_out()]


def test_the_held_out_set_is_frozen(middles):
    """If this fails, old figures no longer compare: raise the simulator's VERSION and measure again."""
    layouts = [(scene.prompt, scene.boxes.names, round(np.abs(scene.boxes.centers).sum())) for scene in middles]
    assert (simulator.VERSION, digest(layouts)) == (1, "899ac0b833bb44a43eb20c96729d263f")
    means = np.mean(middles[0].images(), axis=(1, 2, 3))
    np.testing.assert_allclose(means, [147.3, 164.9, 156.2, 140.5, 142.7, 66.8], atol=0.3)


def test_the_held_out_set_has_every_class_condition_and_layer(middles):
    counts = Counter(name for scene in middles for name in scene.boxes.names)
    words = {word for scene in middles for word in scene.prompt.lower().split(", ")}
    assert len(middles) >= 40 and 25 < counts.total() / len(middles) < 35
    assert min(counts[name] for name in CLASSES) >= 15
    assert words >= {"day", "dusk", "night", "rain", "fog"}
    assert sum(scene.bev_map.rasterize().any(axis=(1, 2)) for scene in middles).min() >= 10


def test_a_moment_depends_on_its_seed_alone():
    first, again = simulator.Drive(7), simulator.Drive(7)
    again.scene(9)
    assert np.array_equal(first.scene(1.5).images(), again.scene(1.5).images())
    assert not np.array_equal(first.scene(1.5).images(), simulator.Drive(8).scene(1.5).images())


@pytest.mark.parametrize("seed", range(4))
def test_vehicles_keep_to_the_road_and_do_not_collide(seed):
    drive = simulator.Drive(seed)
    road = shapely.union_all(drive.town.shapes.layers["drivable_area"]).buffer(0.1)
    for time in np.arange(0, 20, 0.5):
        things, velocities = drive.traffic.at(time)
        is_vehicle = things["kind"] != CLASS_IDS["pedestrian"]
        outlines = shapely.polygons(footprints(np.r_[things[is_vehicle], drive.town.parked]))
        first, second = shapely.STRtree(outlines).query(outlines[: is_vehicle.sum()], "intersects")
        assert (first == second).all()
        assert shapely.contains_xy(road, things["position"][is_vehicle]).all()
        later = drive.traffic.at(time + 0.25)[0]
        assert np.percentile(np.abs((later["position"] - things["position"]) / 0.25 - velocities), 95) < 0.5


def test_ego_cars_turn_and_stop():
    turns, slowest, fastest = [], [], []
    for seed in range(12, 18):
        states = [simulator.Drive(seed).traffic.at] * 20
        things, velocities = zip(*(at(step / 2) for step, at in enumerate(states)), strict=True)
        turns.append(np.ptp(np.unwrap([each["yaw"][0] for each in things])))
        speeds = [np.linalg.norm(each[0]) for each in velocities]
        slowest.append(min(speeds))
        fastest.append(max(speeds))
    assert max(turns) > 1.2 and min(slowest) < 0.5 and 6 < max(fastest) < 12


def test_objects_are_drawn_and_swept_inside_their_boxes():
    scene = simulator.held_out()[3][2]
    moment, rays = scene.recording, Rays.from_rig(scene.rig, simulator.IMAGE_SIZE)
    drawn = cast(rays, moment._solids(moment._parts(moment.objects))).solid >= 0
    boxed = cast(rays, Solids.cuboids(scene.boxes)).solid >= 0
    assert (drawn & ~boxed).sum() < 0.01 * drawn.sum() and drawn.sum() > 0.6 * boxed.sum()
    counts = sensing.count_points(scene.boxes, frames.transform(scene.rig.ego_from_lidar, moment.lidar()[:, :3]))
    assert counts[np.linalg.norm(scene.boxes.centers, axis=1).argmin()] > 20


def test_night_is_dark(middles):
    night, day = (next(s for s in middles if s.prompt.startswith(word)) for word in ("Night", "Day"))
    assert np.mean(night.images()) < np.mean(day.images()) / 2


def test_any_rig_can_be_rendered():
    cameras = [{"name": f"C{w}", "position": [0, 0, 3], "yaw_deg": w, "width": w, "height": 40} for w in (50, 70)]
    assert [image.size for image in simulator.Drive(0, Rig.from_cameras(cameras)).scene(0).images()] == [
        (50, 40),
        (70, 40),
    ]


@pytest.mark.parametrize("arguments", [(0, 1, 0), (1, 0, 0), (1, 81, 0), (1, 1, -1)])
def test_limits(arguments):
    with pytest.raises(InputError, match="Ask for"):
        simulator.simulate(*arguments)
