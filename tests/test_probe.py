"""`probe`: a weakness that is planted in a head is the one that it finds."""

import json

import numpy as np
import pytest

from magicbev import InputError, Scene, load_head
from magicbev.heads import Head
from magicbev.metrics import weaknesses
from magicbev.scene import Prediction, factors, sensing
from magicbev.storage import ASSETS
from magicbev.workflows.generate import generate
from magicbev.workflows.probe import probe
from tests.test_forecasting import small

SCENE = ASSETS / "scenes/straight.yaml"


class Impaired(Head):
    """The built-in detector, blind in the dark or to one class."""

    def __init__(self, blind_to):
        super().__init__()
        self.detector, self.blind_to = load_head("bevdet"), blind_to

    def predict(self, observations, states=None):
        (found,), _ = self.detector.predict(observations)
        is_dark = self.blind_to == "night" and np.mean(observations[0].images) < 45
        kept = (np.array(found.boxes.names) != self.blind_to) & (not is_dark)
        return [Prediction(found.boxes[kept], found.scores[kept])], [None]


@pytest.mark.parametrize(("blind_to", "setting"), [("night", "light night"), ("truck", "class truck")])
def test_the_top_weakness_is_the_planted_one(blind_to, setting, pipe, tmp_path, monkeypatch):
    monkeypatch.setitem(factors.FACTORS, "class", ("truck", "pedestrian"))
    options = {"judge": "bevdet", "images": "rendered", "factors": ["light", "class"]}
    result = probe(SCENE, tmp_path / "out", Impaired(blind_to), **options)
    top = result["weaknesses"][0]
    assert result == json.loads((tmp_path / "out/probe.json").read_text())
    assert top["setting"] == setting and top["weakness"] == 1 and top["confirmed"] > 0
    failure = tmp_path / "out" / result["trials"][top["examples"][0]]["file"]
    scene = Scene.from_file(failure)
    assert blind_to in (scene.boxes.names[-1], scene.prompt.lower().split(",")[0])
    assert (
        generate(failure, tmp_path / "drawn", pipe).exists() and setting in (tmp_path / "out/report.html").read_text()
    )


def test_what_the_judge_misses_too_is_not_the_heads_failure():
    def trial(setting, scene, found, there):
        named = {"trial": 0, "scene": scene, "setting": setting, "factor": "light", "level": setting}
        return named | weaknesses.counts(dict(enumerate(found)), dict(enumerate(there)))

    outcomes = {"baseline": ([1, 1], [1, 1]), "undrawn": ([0, 1], [0, 1]), "missed": ([0, 1], [1, 1])}
    rows = weaknesses.ranked([trial(name, scene, *own) for scene in range(4) for name, own in outcomes.items()])
    assert [(row["setting"], row["weakness"], row["missed"], row["confirmed"]) for row in rows] == [
        ("missed", 0.5, 4, 4),
        ("undrawn", 0, 4, 0),
    ]


def test_each_setting_changes_its_factor_alone():
    scene = Scene.from_file(SCENE)
    base = factors.Setting().trial(scene)
    for setting in list(factors.settings(list(factors.FACTORS)))[1:]:
        own = setting.trial(scene)
        changed = (
            own.prompt != base.prompt,
            not np.allclose(own.rig.ego_from_camera, base.rig.ego_from_camera),
            len(own.boxes) != len(base.boxes) or not np.allclose(own.boxes.corners, base.boxes.corners),
        )
        assert changed == tuple(
            setting.factor in each for each in (("light", "weather"), ("pitch", "height"), factors.OF_OBJECT)
        )
        if setting.factor == "occlusion":
            assert 1 - sensing.visible_shares(own.boxes, own.cameras)[-1] == pytest.approx(setting.level, abs=0.08)
        if setting.factor == "pitch":
            assert np.degrees(-own.rig.ego_from_camera[1, 2, 2]) == pytest.approx(setting.level, abs=1)


@pytest.mark.parametrize("variant", ["uniad", "thinktwice", "vidar"])
def test_any_head_can_be_probed_on_generated_images(variant, pipe, tmp_path):
    result = probe(SCENE, tmp_path, small(variant), judge=small("bevdet"), model=pipe, factors=["light"], steps=1)
    assert len(result["trials"]) == 3 and all(trial["all"]["objects"] for trial in result["trials"])


@pytest.mark.parametrize(
    ("options", "message"), [({"factors": ["wether"]}, "Did you mean 'weather'"), ({"scenes": 0}, "at least 1")]
)
def test_a_refusal_leaves_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        probe(SCENE, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())
