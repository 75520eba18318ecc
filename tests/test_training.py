import json
import runpy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from magicbev import InputError, MagicBEVPipeline, load_head
from magicbev.generator.checkpoints import load_autoencoder
from magicbev.training import captions
from magicbev.training.generator import GeneratorTask
from magicbev.training.loop import learning_rate
from magicbev.training.muon import Muon
from magicbev.training.recipe import load_recipe
from magicbev.workflows.train import train
from tests.conftest import ROOT, run_on_two_processes

RECIPES = ROOT / "train/recipes"
SMOKE = RECIPES / "smoke.yaml"


def logged(run, figure="loss"):
    return [json.loads(line)[figure] for line in (run / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_takes_a_step(path, tmp_path):
    train(path, tmp_path, ["steps=1", "scenes=1", "batch_size=1"])
    assert np.isfinite(logged(tmp_path)).all() and load_autoencoder(tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("perception/*/*.yaml")), ids=lambda path: path.stem)
def test_every_head_recipe_trains_on_a_dataset(path, excerpt, tmp_path, monkeypatch):
    small = ["config.input_size=[32, 64]", "config.cell=6.4", "imagenet=false", "batch_size=1", "steps=2"]
    program = [ROOT / "train/head.py", path, "--out", tmp_path, f"data={excerpt}", "split=mini_val", *small]
    monkeypatch.setattr(sys, "argv", list(map(str, program)))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    head = load_head("bevdet", tmp_path)
    assert np.isfinite(logged(tmp_path)).all() and head.info.imagery == "real"
    assert head.info.frame_interval == (0.5 if head.history else None)


def test_a_head_never_trains_on_the_held_out_set(tmp_path):
    with pytest.raises(InputError, match="held-out"):
        train(ROOT / "perception/bevdet/builtin.yaml", tmp_path, ["data=sim:3"])


def test_the_generator_learns_and_its_run_generates(tmp_path):
    train(SMOKE, tmp_path)
    assert logged(tmp_path)[-1] < 0.7 * logged(tmp_path)[0]
    pipe = MagicBEVPipeline.from_pretrained(tmp_path)
    assert pipe.info.imagery == "simulator" and pipe("night", output_type="np").images.shape == (1, 6, 48, 80, 3)


def test_the_autoencoder_learns(tmp_path):
    train(RECIPES / "builtin-autoencoder.yaml", tmp_path, ["steps=30", "scenes=1", "log_every=10", "warmup_steps=0"])
    assert logged(tmp_path, "psnr")[-1] > logged(tmp_path, "psnr")[0] + 3


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    settings, batch, calls = ["steps=6", "save_every=3"], GeneratorTask.batch, iter(range(5))
    train(SMOKE, tmp_path / "whole", settings)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(GeneratorTask, "batch", lambda self, rngs: (next(calls), batch(self, rngs))[1])
        train(SMOKE, tmp_path / "stopped", settings)
    with pytest.raises(InputError, match="another learning_rate"):
        train(SMOKE, tmp_path / "stopped", [*settings, "learning_rate=1"])
    train(SMOKE, tmp_path / "stopped", settings)
    whole, stopped = (load_file(next(tmp_path.glob(f"{run}/unet/*.safetensors"))) for run in ("whole", "stopped"))
    torch.testing.assert_close(stopped, whole, atol=0, rtol=0)


def test_two_processes_equal_one_with_twice_the_batch(tmp_path):
    settings = ["steps=4", "log_every=1"]
    train(SMOKE, tmp_path / "one", [*settings, "batch_size=2"])
    run_on_two_processes(ROOT / "train/generator.py", SMOKE, "--out", tmp_path / "two", *settings, "batch_size=1")
    np.testing.assert_allclose(logged(tmp_path / "two"), logged(tmp_path / "one"), rtol=1e-3)


def test_gradients_that_stay_infinite_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(GeneratorTask, "forward", lambda self, _: {"loss": self.unet.conv_in.bias.sum() * torch.nan})
    with pytest.raises(InputError, match="not finite for 20 steps"):
        train(SMOKE, tmp_path, ["save_every=10"])
    assert MagicBEVPipeline.from_pretrained(tmp_path).unet.conv_in.bias.isfinite().all()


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


def test_reworded_captions_keep_their_conditions():
    tokenizer, rng = captions.new_tokenizer(), np.random.default_rng(0)
    night = set(tokenizer.convert_tokens_to_ids(["night", "nighttime", "dark", "midnight"]))
    for _ in range(50):
        ids = tokenizer(captions.reworded("Night, rain, park", rng)).input_ids
        assert len(ids) <= captions.MAX_TOKENS and len(night.intersection(ids)) == 1
    assert tokenizer("NIGHT. Wait!").input_ids == tokenizer("night, zebra").input_ids


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lerning_rate=1", "Did you mean 'learning_rate'"),
        ("unet.layer_per_block=1", "Did you mean 'layers_per_block'"),
        ("steps=-1", "steps.*greater than 0"),
        ("steps", "key=value"),
        ("steps.more=1", "key=value"),
        ("task=detector", "Unknown task"),
    ],
)
def test_a_bad_recipe_starts_nothing(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(SMOKE, tmp_path / "run", [override])
    assert not (tmp_path / "run").exists()
