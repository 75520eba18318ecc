"""Training on several datasets: their shares, and the mixes that are refused."""

from collections import Counter

import numpy as np
import pytest

from magicbev import InputError
from magicbev.data.sources import open_source
from magicbev.scene.captions import conditions
from magicbev.training.frames import DatasetFrames
from magicbev.training.recipe import HeadRecipe
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from tests import tiny
from tests.test_score import Oracle


def frames_of(*data, **keys):
    required = {"task": "head", "head": "bevdet", "steps": 1, "learning_rate": 1}
    return DatasetFrames(HeadRecipe(**required, data=list(map(str, data)), **keys))


def clip_shares(frames):
    rng = np.random.default_rng(0)
    counts = Counter(frames.draw(rng, 0)[0] for _ in range(3000))
    return [counts[clip] / 3000 for clip in range(len(frames.clips))]


def test_weights_are_each_datasets_share(drives, drawn_drive):
    assert clip_shares(frames_of(drives, drawn_drive)) == pytest.approx([1 / 3] * 3, abs=0.03)
    assert clip_shares(frames_of(drives, drawn_drive, weights=[1, 4])) == pytest.approx([0.1, 0.1, 0.8], abs=0.03)


def test_a_favoured_condition_gets_half_of_the_samples(drives, pipe, tmp_path):
    dark = generate(drives, tmp_path / "dark", pipe, prompt="Night", limit=1, steps=1)
    assert not any("night" in conditions(clip[0].prompt) for clip in open_source(drives).clips)
    assert clip_shares(frames_of(drives, dark, favoured="Night"))[2] == pytest.approx(0.5 + 0.5 / 17, abs=0.03)


def test_data_made_from_validation_scenes_is_refused(excerpt, tmp_path):
    pipe = tiny.pipeline(imagery="real")
    for name, source, split in (("val", excerpt, "mini_val"), ("sim", "sim:1", None)):
        data = generate(source, tmp_path / name, pipe, split=split, limit=1, steps=1, native_size=True)
        again = generate(data, tmp_path / f"{name} again", pipe, variants=1, steps=1)
        for each in (data, again):
            with pytest.raises(InputError, match="validation scenes"):
                frames_of(each)
        assert len(frames_of(data, allow="held_out_scenes").keys) == 1


def test_the_simulators_look_is_refused_among_real_images(excerpt, drives):
    with pytest.raises(InputError, match="allow: mixed_imagery"):
        frames_of(excerpt, drives, split="mini_train")
    assert len(frames_of(excerpt, drives, split="mini_train", allow="mixed_imagery").clips) == 3


def test_a_report_says_when_the_generator_was_trained_on_its_scenes(drives, drawn_drive, tmp_path):
    pipe = tiny.pipeline(scenes=[open_source(drives).clips[0].origin])
    score(generate(drives, tmp_path / "seen", pipe, limit=1, steps=1), tmp_path / "leaky", [Oracle()])
    score(open_source(drawn_drive).limited(1), tmp_path / "fair", [Oracle()])
    pages = ((tmp_path / name / "report.html").read_text() for name in ("leaky", "fair"))
    assert ["generator was trained on 1 of" in page for page in pages] == [True, False]
