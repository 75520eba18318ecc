"""The loop: what it writes, and that nothing is lost or changed by how a run is divided or broken."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from magicbev import InputError, MagicBEVPipeline, load_head
from magicbev.training.generator.task import GeneratorTask
from magicbev.training.muon import Muon
from magicbev.training.recipe import load_recipe
from magicbev.training.run_folder import RunFolder
from magicbev.training.trainer import learning_rate
from magicbev.workflows.train import train
from tests.conftest import ROOT, run_on_two_processes

SMOKE = ROOT / "train/recipes/smoke.yaml"
SHORT = ["steps=8", "save_every=2", "ema=0.9", "batch_size=2"]
PROGRAMS = ROOT / "tests/programs"


def logged(run, figure="loss"):
    return [json.loads(line)[figure] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return {
        f"{path.parent.name}.{key}": t for path in folder.glob("*/*.safetensors") for key, t in load_file(path).items()
    }


def checkpoints(run):
    return [int(path.name[-6:]) for path in sorted(run.glob("checkpoint-*"))]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(SMOKE, tmp_path_factory.mktemp("unbroken"), [*SHORT, "picture_every=8", "trackers=tensorboard"]).parent


def assert_unbroken(run, unbroken):
    assert logged(run, "step") == list(range(1, 9)) and logged(run) == logged(unbroken)
    torch.testing.assert_close(weights(run / "final"), weights(unbroken / "final"), atol=0, rtol=0)
    assert checkpoints(run) == [6, 8] and not list(run.glob(".*-*"))


def test_what_a_run_leaves(unbroken):
    for folder in (unbroken, unbroken / "checkpoint-000006"):
        assert MagicBEVPipeline.from_pretrained(folder)("night", output_type="np").images.shape == (1, 6, 48, 80, 3)
    assert not (unbroken / "final/state.pt").exists() and Image.open(unbroken / "pictures/000008.jpg").width > 1000
    events = EventAccumulator(str(unbroken / "trackers/magicbev")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(logged(unbroken))
    assert [event.step for event in events.Images("picture")] == [8]


def test_the_average_is_what_is_exported(unbroken):
    state, exported = torch.load(unbroken / "checkpoint-000008/state.pt"), weights(unbroken / "final")
    name = "unet.conv_in.weight"
    assert torch.equal(exported[name], state["averages"][name]) and not torch.equal(
        exported[name], state["weights"][name]
    )


def test_a_run_killed_in_a_save_and_then_in_a_step_ends_as_an_unbroken_one(unbroken, tmp_path):
    command = [sys.executable, PROGRAMS / "killed.py", tmp_path / "run", *SHORT]
    for when, left in (("save", [2]), ("step", [2, 4])):
        assert subprocess.run([*command[:2], when, *command[2:]]).returncode == -signal.SIGKILL
        assert checkpoints(tmp_path / "run") == left and len(logged(tmp_path / "run")) > left[-1]
        assert bool(list(tmp_path.glob("run/.*-checkpoint-000004/state.pt"))) == (when == "save")
    train(SMOKE, tmp_path / "run", SHORT)
    assert_unbroken(tmp_path / "run", unbroken)


def test_sigterm_to_the_whole_job_saves_first(tmp_path):
    command = [sys.executable, "-m", "magicbev", "train", SMOKE, "--out", tmp_path, "steps=100000", "workers=1"]
    with subprocess.Popen(command, start_new_session=True) as process:
        while process.poll() is None and not (list(tmp_path.glob("*.jsonl")) and logged(tmp_path)):
            time.sleep(0.05)
        with pytest.raises(InputError, match="Another run is using"):
            train(SMOKE, tmp_path)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 143 and checkpoints(tmp_path) == [len(logged(tmp_path))]


def test_workers_and_accumulation_do_not_change_the_losses(unbroken, tmp_path):
    train(SMOKE, tmp_path, [*SHORT, "batch_size=1", "accumulation=2", "workers=2", "gradient_checkpointing=true"])
    np.testing.assert_allclose(logged(tmp_path), logged(unbroken), rtol=1e-3)


def test_a_changed_recipe_is_named_and_a_changed_batch_announced(tmp_path, caplog):
    train(SMOKE, tmp_path, ["steps=2"])
    before = weights(tmp_path / "final")
    with pytest.raises(InputError, match=r"learning_rate was 0\.01, and is now 1\.0"):
        train(SMOKE, tmp_path, ["steps=2", "learning_rate=1"])
    with pytest.raises(InputError, match="already at step 2"):
        train(SMOKE, tmp_path, ["steps=1"])
    torch.testing.assert_close(weights(train(SMOKE, tmp_path, ["steps=2"])), before, atol=0, rtol=0)
    train(SMOKE, tmp_path, ["steps=3", "batch_size=2"])
    assert "had 1 samples and now has 2" in caplog.text and logged(tmp_path, "step") == [1, 2, 3]
    assert MagicBEVPipeline.from_pretrained(tmp_path).info.provenance.step == 3


def test_a_failed_save_prunes_nothing(tmp_path):
    run = RunFolder(tmp_path, load_recipe(SMOKE))
    run.begin(0)
    run.save({"step": 1}, lambda folder: folder.mkdir(), keep=1)
    with pytest.raises(OSError, match="No such file"):
        run.save({"step": 2}, lambda folder: (folder / "unet").mkdir(), keep=1)
    assert checkpoints(tmp_path) == [1]


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    """Every run that needs two processes, from one launch."""
    home = tmp_path_factory.mktemp("two")
    train(SMOKE, home / "resumed", [*SHORT, "steps=4"])
    run_on_two_processes(PROGRAMS / "two_processes.py", home, *SHORT, "batch_size=1")
    assert [(home / f"process-{index}").read_text() for index in range(2)] == ["of 2", "of 2"]
    return home


@pytest.mark.parametrize("run", ["plain", "resumed"])
def test_two_processes_equal_one_with_twice_the_batch(on_two, unbroken, run):
    np.testing.assert_allclose(logged(on_two / run), logged(unbroken), rtol=1e-3)
    assert logged(on_two / run, "learning_rate") == logged(unbroken, "learning_rate")


def test_sharded_processes_resume_and_equal_whole_ones(on_two):
    np.testing.assert_allclose(logged(on_two / "sharded"), logged(on_two / "whole"), rtol=1e-4)
    torch.testing.assert_close(*(weights(on_two / run / "final") for run in ("sharded", "whole")), atol=2e-3, rtol=0)


@pytest.mark.parametrize("run", ["generator-no-boxes", "head-no-boxes"])
def test_no_boxes_on_one_process_neither_hangs_nor_poisons_the_other(on_two, run):
    assert np.isfinite(logged(on_two / run)).all() and logged(on_two / run, "skipped") == [0, 0, 0]
    assert all(
        tensor.isfinite().all()
        for tensor in torch.load(on_two / run / "checkpoint-000003/state.pt")["weights"].values()
    )


def test_a_nan_on_one_process_is_skipped_by_both(on_two):
    assert logged(on_two / "nan", "skipped") == [0, 1, 1] and logged(on_two / "nan")[1] is None
    assert all(tensor.isfinite().all() for tensor in load_head("bevdet", on_two / "nan").state_dict().values())


def test_gradients_that_stay_infinite_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(GeneratorTask, "forward", lambda self, _: {"loss": self.unet.conv_in.bias.sum() * torch.nan})
    with pytest.raises(InputError, match="finite for 20 steps"):
        train(SMOKE, tmp_path, ["save_every=10"])
    with pytest.raises(InputError, match="has not finished"):
        MagicBEVPipeline.from_pretrained(tmp_path)
    assert MagicBEVPipeline.from_pretrained(tmp_path / "checkpoint-000010").unet.conv_in.bias.isfinite().all()


def test_the_hub_gets_a_card_with_the_recipe_licences_and_figures(unbroken, tmp_path, fake_hub):
    heads = {"bevdet": {"mAP": {"value": 0.25}}}
    (tmp_path / "score.json").write_text(
        json.dumps({"heads": heads, "protocol": {"samples": 9, "imagery": "simulator"}})
    )
    MagicBEVPipeline.from_pretrained(unbroken).push_to_hub("me/smoke", score=tmp_path)
    card = (fake_hub / "me/smoke/README.md").read_text()
    for text in (
        "learning_rate: 0.01",
        "After 8 steps",
        "licence: Apache-2.0",
        "9 samples of simulator imagery | 0.25",
    ):
        assert text in card
    assert MagicBEVPipeline.from_pretrained("me/smoke").info.provenance.step == 8


def test_muon_updates_are_near_orthogonal():
    torch.manual_seed(0)
    weight = torch.zeros(8, 4, 3, 3, requires_grad=True)
    weight.grad = torch.randn(8, 4, 3, 3) * torch.logspace(-1, 1, 8)[:, None, None, None]
    Muon([weight], lr=1, weight_decay=0).step()
    spectrum = torch.linalg.svdvals(weight.detach().flatten(1)) / (0.2 * 36**0.5)
    assert 0.6 < spectrum.min() < spectrum.max() < 1.25 and (weight * weight.grad).sum() < 0


def test_the_rate_warms_up_and_falls():
    recipe = load_recipe(SMOKE, ["steps=10", "warmup_steps=1", "decay_share=0.4", "learning_rate=1"])
    assert [learning_rate(recipe, step) for step in (0, 1, 6, 8)] == [0.5, 1, 1, 0.5]
