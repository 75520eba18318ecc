"""The closed loop: the car, the frozen routes and score, and `drive`."""

import json

import av
import numpy as np
import pytest

from magicbev import Boxes, InputError
from magicbev.data.courses import open_courses
from magicbev.heads import Head
from magicbev.metrics import driving
from magicbev.scene import Prediction, vehicle
from magicbev.storage import ASSETS, digest
from magicbev.workflows.closed_loop import Trip, blind_driver, recorded_driver
from magicbev.workflows.drive import drive
from tests import tiny
from tests.conftest import files

HAZARDS = ("cut_in", "lead_brakes", "pedestrian", "blocked_lane")


class Follower(Head):
    """Keeps to the route, the faster the brighter the front camera's image is."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def predict(self, observations, states=None):
        (seen,) = observations
        self.seen.append(seen)
        metres = np.arange(1, 7) * (3 + np.mean(seen.images[1]) / 255)
        return [Prediction(plan=np.column_stack([np.interp(metres, range(41), own) for own in seen.route.T]))], [None]


def driven(course, driver):
    return Trip(course, driver(course)).finished()


def course_of(tmp_path, content):
    (path := tmp_path / "scene.yaml").write_text(content)
    return open_courses(path)[1][0]


def test_the_bicycle_drives_a_circle_and_does_not_reverse():
    car, radius = vehicle.Car(0, 0, 0, 5), vehicle.WHEELBASE / np.tan(0.2)
    for _ in range(10):
        car = car.driven([0, 0.2], np.pi * radius / 5 / 10)
    np.testing.assert_allclose([car.x, car.y, car.yaw], [0, 2 * radius, np.pi], atol=1e-9)
    assert vehicle.Car(0, 0, 0, 4).driven([-99, 0], 5) == vehicle.Car(1, 0, 0, 0)


def test_the_score_is_frozen():
    """If this fails, old figures no longer compare: raise VERSION and measure again."""
    log = driving.Log(length=50, progress=40, hit="car")
    for tick in [(3, True, 0, 0), (1, False, 0, 0), (0, True, -4.1, 0), (0, True, 0, 4.1)]:
        log.add(*tick)
    figures = [log.figures()[name] for name in driving.FIGURES]
    assert driving.VERSION == 1 and figures == pytest.approx([0.8 * 0.5 * 0.75 * 0.9, 0.8, 1, 0.25, 0.5])


@pytest.mark.parametrize(
    ("center", "velocity", "speed", "blamed"),
    [([5, 0], 0, 3, [True]), ([5, 0], -5, 0, [False]), ([-2.5, 0], 8, 3, [False]), ([1, 2.1], 0, 3, [])],
)
def test_who_is_to_blame(center, velocity, speed, blamed):
    boxes = Boxes.from_list([{"label": "car", "center": center, "velocity": velocity}])
    assert driving.contacts(boxes, speed)[1].tolist() == blamed


def test_the_routes_are_frozen():
    courses = open_courses("sim:20")[1][::7]
    assert digest([(each.name, round(each.length)) for each in courses]) == "7118255d3647b3bf093585b511fa9e8a"


@pytest.mark.slow
def test_the_routes_can_be_driven_but_not_blind():
    own, blind = zip(
        *([driven(course, each) for each in (recorded_driver, blind_driver)] for course in open_courses("sim:20")[1]),
        strict=True,
    )
    own, blind = (driving.overall(each)[0] for each in (own, blind))
    assert own["route_completion"] >= 0.95 and own["collisions"] == 0 and blind["collisions"] >= 10


@pytest.mark.parametrize("name", HAZARDS)
def test_each_shipped_hazard_catches_a_blind_driver(name):
    (course,) = open_courses(ASSETS / f"scenes/{name}.yaml")[1]
    assert driven(course, blind_driver)["ended"] == "collision"
    assert driven(course, recorded_driver)["ended"] == ("collision" if name == "blocked_lane" else "arrived")


def test_standing_and_straying_end_a_drive(tmp_path):
    course = course_of(tmp_path, "{ego: {velocity: 6}, duration: 6}")
    standing = Trip(course, lambda turn: np.zeros((6, 2))).finished()
    straying = Trip(course, lambda turn: np.arange(1, 7)[:, None] * [3, -1.5]).finished()
    assert (standing["ended"], standing["seconds"]) == ("time", 9) and standing["route_completion"] < 0.1
    assert straying["ended"] == "astray" and standing["comfort"] < 1


@pytest.fixture
def short(tmp_path):
    cameras = [{"name": f"C{yaw}", "position": [1, 0, 1.5], "yaw_deg": yaw} for yaw in (50, 0)]
    scene = {"ego": {"velocity": 6}, "duration": 1.5, "rig": cameras, "boxes": [{"label": "car", "center": [30, 4]}]}
    (path := tmp_path / "<b>short.json").write_text(json.dumps(scene))
    return path


def test_a_drive_on_generated_images_is_seeded_and_sees_from_where_it_is(short, tmp_path):
    heads, pipe = [Follower() for _ in range(3)], tiny.video_pipeline()
    first, again, other = (
        drive(short, tmp_path / str(number), head, model=pipe, seed=seed)
        for number, (head, seed) in enumerate(zip(heads, (0, 0, 1), strict=True))
    )
    assert first == again == json.loads((tmp_path / "0/drive.json").read_text())
    assert first["routes"][0]["trace"] != other["routes"][0]["trace"]
    (route,) = first["routes"]
    assert route["ended"] == "arrived" and first["overall"]["route_completion"] == 1
    places = [seen.world_from_ego[0, 3] for seen in heads[0].seen]
    np.testing.assert_allclose(places, [row[1] for row in route["trace"]], atol=1e-3)
    assert len(list(av.open(tmp_path / "0" / route["video"]).decode(video=0))) == len(places) > 2
    page = (tmp_path / "0/report.html").read_text()
    assert "&lt;b&gt;short" in page and "<b>" not in page and not (tmp_path / "0/.unfinished").exists()


def test_each_new_frame_is_drawn_after_the_one_before(short, tmp_path, monkeypatch):
    pipe, windows = tiny.video_pipeline(), []
    draw = pipe.draw_window
    monkeypatch.setattr(
        pipe,
        "draw_window",
        lambda *given, **rest: (windows.append(tuple(map(len, given[:2]))), draw(*given, **rest))[1],
    )
    drive(short, tmp_path / "out", Follower(), model=pipe)
    assert windows[0] == (1, 0) and set(windows[1:]) == {(2, 1)}


def test_a_stopped_drive_goes_on(drives, tmp_path):
    class Failing(Follower):
        fails = True

        def predict(self, observations, states=None):
            if self.fails and self.seen and observations[0].timestamp == 0:
                raise KeyboardInterrupt
            return super().predict(observations, states)

    source, head = tiny.write_drives(tmp_path / "data", (3, 5), frames=4), Failing()
    with pytest.raises(KeyboardInterrupt):
        drive(source, tmp_path / "stopped", head, model=tiny.video_pipeline(), steps=1)
    head.fails, head.seen = False, []
    result = drive(source, tmp_path / "stopped", head, model=tiny.video_pipeline(), steps=1)
    assert len(head.seen) == len(result["routes"][1]["trace"])
    drive(source, tmp_path / "whole", head, model=tiny.video_pipeline(), steps=1)
    assert files(tmp_path / "stopped") == files(tmp_path / "whole")


@pytest.mark.parametrize("head", ["thinktwice", "uniad"])
def test_the_built_in_planners_drive_on_rendered_images(head, tmp_path):
    (tmp_path / "scene.yaml").write_text("{prompt: day, ego: {velocity: 7}, duration: 2}")
    assert drive(tmp_path / "scene.yaml", tmp_path / "out", head, images="rendered")["overall"]["driving_score"] > 0.8


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ASSETS / "scenes/curve.yaml", {}, "never moves"),
        ("sim:21", {}, "sim:1 to sim:20"),
        (None, {"images": "renderd"}, "Did you mean 'rendered'"),
        (None, {"steps": 3}, "take no model"),
        (None, {"head": "bevdet"}, "gives no plan"),
    ],
)
def test_a_refusal_leaves_nothing(short, tmp_path, source, options, message):
    with pytest.raises(InputError, match=message):
        drive(source or short, tmp_path / "out", **{"head": Follower(), "images": "rendered"} | options)
    assert not (tmp_path / "out").exists()
