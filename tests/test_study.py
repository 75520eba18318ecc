"""`study`, with each head; and that every command of the data engine gives the same result on two processes."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from magicbev import InputError
from magicbev.heads.bevdet import BEVDet
from magicbev.metrics.comparison import compared
from magicbev.workflows import inspection
from magicbev.workflows.study import study
from tests import tiny
from tests.conftest import ROOT, files, run_on_two_processes
from tests.test_heads import SMALL, VARIANTS


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return tiny.write_drives(tmp_path_factory.mktemp("data") / "held out", (7,))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    torch.manual_seed(0)
    BEVDet(**SMALL).save_pretrained(folder := tmp_path_factory.mktemp("judge"))
    return f"bevdet={folder}"


@pytest.fixture(autouse=True)
def few_frames_calibrate(monkeypatch):
    monkeypatch.setattr(inspection, "_LEAST_FRAMES", 12)


def write_recipe(path, head, drives, held_out, **section):
    keys = {"task": "head", "head": head, "config": VARIANTS[head][1], "data": str(drives), "steps": 1}
    section = {"evaluation": str(held_out), "rare": ["car", "night"]} | section
    path.write_text(json.dumps(keys | {"learning_rate": 1e-3, "study": section}))
    return path


@pytest.mark.parametrize(
    ("head", "figure"),
    [("bevdet", "mAP"), ("uniad", "AMOTA"), ("thinktwice", "L2 (UniAD)"), ("vidar", "Chamfer at 1 s")],
)
def test_each_head_runs_through_a_study(head, figure, drives, drawn_drive, held_out, judge, tiny_model, tmp_path):
    data = {"generate": {"model": str(tiny_model), "limit": 2}} if head == "bevdet" else {"generated": str(drawn_drive)}
    result = study(write_recipe(tmp_path / "study.json", head, drives, held_out, judge=judge, **data), tmp_path / "out")
    assert result == json.loads((tmp_path / "out/study.json").read_text())
    own = result["figures"][figure]["overall"]
    assert [len(arm["seeds"]) for arm in own["arms"].values()] == [3] * 4
    assert list(own["differences"]) == ["generated", "verified"] and own["differences"]["verified"]["value"] is not None
    runs = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "out/runs").glob("*.json")}
    assert {run["steps"] for run in runs.values()} == {1} and len(runs) == 12
    assert [len(runs[f"{arm}-2"]["data"]) for arm in own["arms"]] == [1, 1, 2, 2]
    assert runs["resampled-0"]["favoured"] == runs["verified-0"]["favoured"] == ["car", "night"]
    assert not runs["real-0"]["favoured"] and figure in (tmp_path / "out/report.html").read_text()


def test_a_difference_is_from_the_better_control_and_allows_for_seeds_and_clips():
    seeds, clips = np.array([[-0.01], [0], [0.01]]), np.r_[0, np.random.default_rng(0).normal(0, 0.02, 2000)]
    arms = {"a": 0.3 + 0 * seeds + clips, "b": 0.4 + 0 * seeds + clips, "shared": 0.5 + seeds + clips}
    result = compared(arms | {"apart": 0.5 + 0 * seeds + 2 * clips}, ("a", "b"), lower_is_better=False)
    assert result["baseline"] == "b" and compared(arms, ("a", "b"), lower_is_better=True)["baseline"] == "a"
    margins = {arm: own["high"] - own["value"] for arm, own in result["differences"].items()}
    assert result["differences"]["shared"]["value"] == pytest.approx(0.1)
    assert margins == pytest.approx({"shared": 4.303 * 0.01 / 3**0.5, "apart": 1.96 * 0.02}, rel=0.05)


def test_an_evaluation_that_is_not_held_out_is_refused(drives, drawn_drive, tmp_path):
    for evaluation, message in ((drives, "needs held-out ones"), (drawn_drive, "true images")):
        with pytest.raises(InputError, match=message):
            study(write_recipe(tmp_path / "study.json", "bevdet", drives, evaluation), tmp_path / "out")
    with pytest.raises(InputError, match="no study"):
        study(ROOT / "perception/bevdet/builtin.yaml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_two_processes_give_the_same_results(drives, held_out, judge, tiny_model, tmp_path, monkeypatch):
    """A study generates and verifies too."""
    generation = {"model": str(tiny_model), "every": 4, "steps": 1}
    recipe = write_recipe(tmp_path / "study.json", "bevdet", drives, held_out, judge=judge, generate=generation)
    (tmp_path / "run.py").write_text(f"""
import torch
from magicbev.workflows import inspection
from magicbev.workflows.probe import probe
from magicbev.workflows.study import study
torch.set_num_threads(1)
inspection._LEAST_FRAMES = 12
study({str(recipe)!r}, "out/study", ["study.evaluation_every=4"])
probe({str(drives)!r}, "out/probe", {judge!r}, judge={judge!r}, model={str(tiny_model)!r}, factors=["light"], scenes=1)
""")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        if name == "two":
            run_on_two_processes(tmp_path / "run.py")
        else:
            subprocess.run([sys.executable, tmp_path / "run.py"], check=True)
    one, two = (
        {path: re.sub(rb'"(source|layouts)": ".*"', b"", content) for path, content in files(tmp_path / name).items()}
        for name in ("one", "two")
    )
    assert one.keys() == two.keys() and [path for path in one if one[path] != two[path] and "runs/" not in path] == []
    assert {"out/study/study.json", "out/study/verified/verify.json", "out/probe/probe.json"} < one.keys()
