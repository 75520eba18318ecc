import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from PIL import Image

from magicbev import Boxes, InputError, Rig
from magicbev.data import simulator
from magicbev.data.simulator.weather import Weather
from magicbev.metrics import resampling
from magicbev.metrics.consistency import consistency, overlap_errors
from magicbev.metrics.detection import Labels, Matches
from magicbev.metrics.frechet import frechet_distance
from magicbev.metrics.submission import Submission, write_submission
from magicbev.scene import Prediction, frames

POSE = frames.pose([400, 1100, 0], frames.rotation_from_angles(np.array([1, 0.02, -0.03])))


def cars(*centers):
    return replace(
        Boxes.from_list([{"label": "car", "center": c} for c in centers]), velocities=np.ones((len(centers), 2))
    )


def test_perfect_predictions_of_three_hand_made_scenes():
    truths = [cars([10, 0]), cars([20, 3], [-8, 1]), cars([5, -5], [70, 0])]
    matches = Matches(
        [Labels(each, Boxes(), POSE) for each in truths], [Prediction(t, np.full(len(t), 0.9)) for t in truths]
    )
    figures = matches.figures(np.ones(3, int))
    assert list(matches.by_class(np.ones(3, int))) == ["car"] and matches.label_counts()["car"] == 4
    assert [figures[name] for name in ("mAP", "official mAP", "mATE", "mAVE")] == pytest.approx(
        [1, 0.1, 0, 0], abs=1e-6
    )
    assert matches.frame_quality(0.5).tolist() == [1, 1, 1]


def test_weights_equal_repeating_frames():
    rng = np.random.default_rng(0)
    labels = [Labels(cars(*rng.uniform(-30, 30, (6, 2))), Boxes(), POSE) for _ in range(4)]
    found = [Prediction(cars(*each.boxes.centers + rng.normal(0, 1, (6, 3))), rng.random(6)) for each in labels]
    chosen = [0, 0, 0, 2, 3]
    repeated = Matches([labels[i] for i in chosen], [found[i] for i in chosen]).figures(np.ones(5, int))
    assert 0.1 < repeated["mAP"] < 0.9
    assert Matches(labels, found).figures(np.array([3, 0, 1, 1])) == pytest.approx(repeated)


def test_nothing_to_find_is_absent_and_nothing_found_is_zero():
    nothing = Prediction(Boxes())
    assert np.isnan(Matches([Labels(Boxes(), Boxes(), POSE)], [nothing]).figures(np.ones(1, int))["mAP"])
    assert Matches([Labels(cars([9, 0]), Boxes(), POSE)], [nothing]).figures(np.ones(1, int))["NDS"] == 0


def test_a_submission_round_trip(tmp_path):
    written = Prediction(cars([10, 2], [-4, 7]), [0.9, 0.2])
    write_submission(tmp_path / "file.json", [(written, "a", POSE), (Prediction(Boxes()), "b", POSE)], used_lidar=False)
    submission = Submission(tmp_path / "file.json")
    read = submission.prediction("a", POSE)
    np.testing.assert_allclose(read.boxes.corners, written.boxes.corners, atol=1e-9)
    np.testing.assert_allclose(read.boxes.velocities, 1)
    assert len(submission.prediction("b", POSE).boxes) == 0
    with pytest.raises(InputError, match="no results for sample c"):
        submission.prediction("c", POSE)
    (tmp_path / "file.json").write_text(json.dumps({"results": {"a": [{"translation": [1, 2, 3]}]}}))
    with pytest.raises(InputError, match="sample a: A box lacks 'size'"):
        Submission(tmp_path / "file.json").prediction("a", POSE)


def test_intervals_are_over_clips_not_frames():
    values = np.repeat(np.random.default_rng(0).normal(size=25), 40)

    def width(clips):
        return np.ptp(
            resampling.intervals(lambda weights: {"mean": np.average(values, weights=weights)}, clips)["mean"]
        )

    assert width(np.repeat(np.arange(25), 40)) == pytest.approx(4 * values.std() / 5, rel=0.2)
    assert resampling.intervals(None, np.zeros(9, int)) == {}


def test_shuffling_leaves_no_frame_in_its_clip():
    clips = np.repeat([0, 1, 2, 3], [5, 3, 4, 1])
    partners = resampling.shuffled(clips)
    assert sorted(partners) == list(range(13)) and (clips[partners] != clips).all()
    assert (resampling.shuffled(np.zeros(4, int)) != np.arange(4)).all()


def test_consistency_falls_when_a_view_is_from_another_world():
    drive, other = simulator.Drive(3), simulator.Drive(3)
    # The same layout, with another town's buildings and trees, and another sun.
    other.town = replace(other.town, scenery=simulator.Drive(9).town.scenery)
    other.weather = Weather("day", "clear", 2.0, 1)
    scene = drive.scene(1)
    images, strange = scene.images(), other.scene(1).images()
    whole, swapped = (
        consistency(overlap_errors(each, scene.rig)[None]) for each in (images, [images[0], strange[1], *images[2:]])
    )
    assert whole > 0.85 and swapped < whole - 0.05
    assert np.isnan(consistency(overlap_errors([Image.new("RGB", (40, 20), "grey")] * 6, Rig.nuscenes())[None]))


@pytest.mark.parametrize("count", [5, 300])
def test_frechet_distance_follows_its_definition(count):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(count, 8)), rng.normal(1, 2, (count, 8)) @ rng.normal(size=(8, 8))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(first, second) == pytest.approx(expected, rel=1e-5)
    assert frechet_distance(second, second) == pytest.approx(0, abs=1e-9)
