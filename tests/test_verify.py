"""`verify`, and `generate --retries`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from magicbev import Boxes, Clip, InputError, Scene
from magicbev.data.simulator.stage import Stage
from magicbev.data.sources import open_source
from magicbev.heads import Head
from magicbev.metrics.sightings import Calibration, Sightings
from magicbev.scene import Prediction
from magicbev.scene.scene import Pictures
from magicbev.workflows import inspection
from magicbev.workflows.generate import generate
from magicbev.workflows.verify import verify
from tests import tiny
from tests.conftest import files
from tests.test_generate import devkit, record

CAR, CONE, OTHER = (
    {"label": "car", "center": [10, 0]},
    {"label": "traffic_cone", "center": [25, 8]},
    {"label": "car", "center": [-9, 0]},
)


def sightings(labels, found):
    return Sightings.of(Scene(boxes=labels), Prediction(Boxes.from_list(found), [0.9] * len(found)))


@pytest.fixture
def calibration():
    """Of a judge that always finds near cars, and never cones."""
    return Calibration.of([sightings([CAR, CONE], [CAR])] * 20)


@pytest.mark.parametrize(
    ("labels", "found", "faults"),
    [
        ([CAR, CONE], [CAR], []),
        ([CAR], [], ["asked for and not drawn"]),
        ([CAR], [CAR, OTHER], ["drawn and not asked for"]),
        ([CAR], [CAR | {"label": "bus"}], ["asked for and not drawn"]),
        ([CAR | {"center": [40, 0]}], [], []),
        ([], [], []),
    ],
)
def test_only_what_the_judge_is_good_at_is_held_against_a_sample(calibration, labels, found, faults):
    verdict = calibration.verdict(sightings(labels, found))
    assert [reason["fault"] for reason in verdict["reasons"]] == faults and verdict["accepted"] == (not faults)
    assert verdict["objects"].get("traffic_cone", {"unverifiable": 1})["unverifiable"] == 1


def test_what_the_judge_gets_wrong_on_the_source_too_is_unverifiable(calibration):
    boxes = Boxes.from_list([CAR])
    boxes = replace(boxes, notes=np.array([(*row,) for row in boxes.notes], boxes.notes.dtype))
    boxes.notes.setflags(write=True)
    boxes.notes["track"] = "one"
    wrong = sightings(boxes, [OTHER])
    assert len(calibration.verdict(wrong)["reasons"]) == 2
    verdict = calibration.verdict(wrong, source=wrong)
    assert verdict["accepted"] and verdict["objects"]["car"]["unverifiable"] == 1


class Looker(Head):
    """Finds the car ahead wherever the front camera's middle differs from the empty road's."""

    def __init__(self):
        super().__init__()
        self.empty = self.middle(shot([]).images())

    def middle(self, images):
        return np.array(images[1], float)[22:32, 36:44]

    def predict(self, observations, states=None):
        found = [CAR] * bool(np.abs(self.middle(observations[0].images) - self.empty).mean() > 8)
        return [Prediction(Boxes.from_list(found), [0.9] * len(found))], [None]


def shot(boxes):
    scene = Scene("day", boxes=boxes, rig=tiny.RIG)
    return Stage.of(scene).shot(scene)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """True images to calibrate on. And, between clean samples, a car that is not drawn and one without a label."""
    full, empty, folder = shot([CAR]), shot([]), tmp_path_factory.mktemp("data")
    full, empty = (replace(each, recording=Pictures(each.images(), each.recording)) for each in (full, empty))
    faulty = [full, replace(full, recording=empty.recording), replace(empty, recording=full.recording), empty]

    def write(name, scenes):
        timed = [replace(scene, timestamp=5e5 * number) for number, scene in enumerate(scenes)]
        return tiny.write_dataset(folder / name, [Clip(name, timed)])

    return write("true", [full] * 12), write("faulty", faulty)


@pytest.fixture(autouse=True)
def few_frames_calibrate(monkeypatch):
    monkeypatch.setattr(inspection, "_LEAST_FRAMES", 12)


def test_planted_faults_are_left_out_of_a_copy(data, tmp_path):
    before = files(data[1])
    result = verify(data[1], tmp_path / "out", Looker(), reference=data[0])
    assert result == json.loads((tmp_path / "out/verify.json").read_text()) and files(data[1]) == before
    faults = [[reason["fault"] for reason in sample["reasons"]] for sample in result["samples"]]
    assert faults == [[], ["asked for and not drawn"], ["drawn and not asked for"], []]
    assert result["classes"]["car"]["acceptance"] == 0.5
    kept = [sample["token"] for sample in result["samples"] if sample["accepted"]]
    assert [row["token"] for row in devkit(tmp_path / "out").sample] == kept
    copies = {name: content for name, content in files(tmp_path / "out").items() if name.endswith(".jpg")}
    assert (
        len(copies) == 12 and copies.items() < before.items() and open_source(tmp_path / "out").imagery == "simulator"
    )


def test_it_never_writes_into_its_input(data):
    with pytest.raises(InputError, match="is to stay as it is"):
        verify(data[1], data[1] / "verified", Looker())


def test_a_rejected_sample_is_drawn_again_with_a_new_seed(data, pipe, tmp_path):
    class Fussy(Looker):
        """On generated images, it finds the car only at the fifth look."""

        looks = 0

        def predict(self, observations, states=None):
            if np.abs(np.array(observations[0].images[0], float) - self.sky).mean() > 10:
                self.looks += 1
                if self.looks < 5:
                    return [Prediction(Boxes())], [None]
            return super().predict(observations, states)

    judge = Fussy()
    judge.sky = np.array(shot([]).images()[0])
    plain = record(generate(data[0], tmp_path / "plain", pipe, limit=1))["samples"][0]
    (retried,) = record(generate(data[0], tmp_path / "retried", pipe, limit=1, retries=6, judge=judge))["samples"]
    assert retried["attempts"] == 5 and retried["accepted"] and retried["seed"] != plain["seed"]


def test_a_judge_that_is_right_about_most_objects_does_not_reject_most_crowded_samples():
    """It misses 3% of the cones, and a sample has twenty. Its cars are still checked."""
    rng, cones = np.random.default_rng(0), [CONE | {"center": [25, 4 * side - 38]} for side in range(20)]

    def sample():
        found = [CAR, *(cone for cone in cones if rng.random() > 0.03)]
        scores = [0.9] + [0.6] * (len(found) - 1)
        return Sightings.of(Scene(boxes=[CAR, *cones]), Prediction(Boxes.from_list(found), scores))

    calibration = Calibration.of(sample() for _ in range(100))
    assert sum(not calibration.verdict(sample())["accepted"] for _ in range(50)) <= 5
    assert not calibration.verdict(sightings([CAR], []))["accepted"]
