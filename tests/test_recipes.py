"""Every shipped recipe, the models that recipes assemble, and the samples that they train on."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from magicbev import InputError, MagicBEVPipeline, MagicBEVVideoPipeline, load_head
from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset
from magicbev.generator import latents
from magicbev.generator.checkpoints import load_autoencoder
from magicbev.generator.layout import Layout, Slot
from magicbev.scene import CLASSES
from magicbev.training.frames import DatasetFrames
from magicbev.training.generator import captions, stored
from magicbev.training.generator.assembly import assemble
from magicbev.training.generator.task import GeneratorTask, min_snr
from magicbev.training.recipe import load_recipe
from magicbev.workflows.simulate import simulate
from magicbev.workflows.train import train
from tests import tiny
from tests.conftest import ROOT
from tests.test_training import SMOKE, logged, weights

RECIPES = ROOT / "train/recipes"
ONE_STEP = ["steps=1", "batch_size=1", "accumulation=1", "warmup_steps=0"]
SMALL_UNET = {
    "block_out_channels": [8, 16],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}
SMALL = ["image_size=[48, 80]", "controlnet.map_pooled_size=[6, 10]", "controlnet.map_channels=[4, 4, 4, 4]"]


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("data") / "rendered", clips=1, frames=3)


@pytest.fixture(scope="module")
def published_like(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    tiny.pipeline("magicdrive", geometry=False, imagery="real", rigs="nuscenes").save_pretrained(folder)
    return folder


def changed(before, after):
    return {key for key, tensor in after.items() if key not in before or not tensor.equal(before[key])}


@pytest.mark.parametrize("name", ["builtin", "builtin-video", "ablation", "overfit", "builtin-autoencoder-finish"])
def test_small_recipes_take_a_step(name, rendered, tmp_path):
    own = {"ablation": [f"data={rendered}"], "overfit": [f"data={rendered}", "vae=builtin"]}.get(name, ["scenes=1"])
    model = train(RECIPES / f"{name}.yaml", tmp_path, [*ONE_STEP, *own])
    assert np.isfinite(logged(tmp_path)).all() and load_autoencoder(model)


@pytest.mark.parametrize("size", ["224x400", "272x736", "424x800"])
def test_published_recipes_start_from_stable_diffusion_and_train_only_new_layers(size, excerpt, tmp_path):
    base = tiny.write_base_model(tmp_path / "base", 16, **SMALL_UNET)
    path, settings = RECIPES / f"magicdrive-{size}.yaml", [f"base={base}", f"data={excerpt}", "split=mini_val"]
    pipe = GeneratorTask(load_recipe(path, [*settings, "controlnet.map_channels=[4, 4, 4, 4]"])).pipe
    assert "{}x{}".format(*pipe.info.image_size) == size and pipe.info.rigs == "nuscenes"
    assert torch.equal(pipe.controlnet.conv_in.weight, pipe.unet.conv_in.weight)
    bus = pipe.text_encoder(pipe.tokenizer("bus", return_tensors="pt").input_ids).pooler_output[0]
    torch.testing.assert_close(pipe.controlnet.box_encoder.class_tokens[CLASSES.index("bus")], bus)

    model = train(path, tmp_path / "run", [*settings, *SMALL, *ONE_STEP, "steps=2"])
    before, after = weights(base), weights(model)
    new = {key for key in changed(before, after) if not key.startswith("controlnet.")}
    assert new and all(".neighbour_" in key or ".connector." in key for key in new)
    assert all(after[key].any() for key in after if ".connector.weight" in key or "output_convs.0.weight" in key)
    assert torch.equal(after["controlnet.box_encoder.class_tokens"][CLASSES.index("bus")], bus)
    assert all(text in (model / "README.md").read_text() for text in ("CC BY-NC-SA", "OpenRAIL"))


@pytest.mark.slow
def test_the_full_size_recipe_takes_a_step(excerpt, tmp_path):
    base = tiny.write_base_model(tmp_path / "base", 768, attention_head_dim=8)
    settings = [f"base={base}", f"data={excerpt}", "split=mini_val", "gradient_checkpointing=true", *ONE_STEP]
    try:
        run = train(RECIPES / "magicdrive-224x400.yaml", tmp_path / "run", settings).parent
        state = torch.load(run / "checkpoint-000001/state.pt", mmap=True)
        assert np.isfinite(logged(run)).all() and logged(run, "skipped") == [0]
        assert sum(each["exp_avg"].numel() for each in state["moments"].values()) == pytest.approx(425e6, rel=2e-3)
    finally:
        shutil.rmtree(tmp_path)


def test_a_published_model_gains_the_geometry_input_for_another_rig(published_like, rendered, tmp_path):
    root = shutil.copytree(rendered, tmp_path / "own")
    (root / "magicbev.json").unlink()
    mounts = json.loads((table := next(root.glob("*/calibrated_sensor.json"))).read_text())
    table.write_text(json.dumps([mount | {"translation": [1, 0, 3]} for mount in mounts]))
    settings = [f"start_from={published_like}", f"data={root}", *ONE_STEP]
    with pytest.raises(InputError, match="own-rig"):
        train(RECIPES / "lora.yaml", tmp_path / "refused", settings)
    pipe = MagicBEVPipeline.from_pretrained(train(RECIPES / "own-rig.yaml", tmp_path / "run", settings))
    assert pipe.info.rigs == "any" and pipe.controlnet.geometry_encoder[-1].weight.any()
    with pytest.raises(InputError, match="would spoil"):
        train(RECIPES / "own-rig.yaml", tmp_path / "spoiled", [*settings, f"data={rendered}"])
    with pytest.raises(InputError, match="may add layers"):
        train(RECIPES / "own-rig.yaml", tmp_path / "other", [*settings, "unet.block_out_channels=[8, 8]"])


def test_a_lora_is_exported_both_merged_and_alone(published_like, excerpt, tmp_path):
    settings = [f"start_from={published_like}", f"data={excerpt}", *ONE_STEP, "learning_rate=0.05", "save_every=1"]
    for steps in (1, 2):
        model = train(RECIPES / "lora.yaml", tmp_path, [*settings, f"steps={steps}"])
    before, after = (
        weights(published_like),
        {key: t for key, t in weights(model).items() if not key.startswith("lora.")},
    )
    assert changed(before, after) and all(key.startswith("unet.") and ".to_" in key for key in changed(before, after))
    merged, apart = (MagicBEVPipeline.from_pretrained(folder) for folder in (model, published_like))
    apart.unet.load_lora_adapter(model / "lora", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    images = [pipe(generator=torch.Generator().manual_seed(0), output_type="np").images for pipe in (merged, apart)]
    np.testing.assert_allclose(*images, atol=1e-3)


def test_the_published_video_recipe_adds_temporal_layers(tiny_model, rendered, tmp_path):
    settings = [f"start_from={tiny_model}", f"data={rendered}", "split=", *ONE_STEP]
    with pytest.raises(InputError, match="the 16 frames of a window"):
        train(RECIPES / "magicdrive-video.yaml", tmp_path, settings)
    pipe = MagicBEVVideoPipeline.from_pretrained(
        train(RECIPES / "magicdrive-video.yaml", tmp_path, [*settings, "video.window=3"])
    )
    assert (
        pipe.info.video.frame_rate == 2
        and pipe.unet.mid_block.get_submodule("attentions.0.transformer_blocks.0.temporal.attn.to_out.0").weight.any()
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("perception/bevdet/*.yaml")), ids=lambda path: path.stem)
def test_every_bevdet_recipe_trains_on_a_dataset(path, excerpt, tmp_path, monkeypatch):
    small = ["config.input_size=[32, 64]", "config.cell=6.4", "imagenet=false", "batch_size=1", "steps=2"]
    program = [ROOT / "train/head.py", path, "--out", tmp_path, f"data={excerpt}", "split=mini_val", *small]
    monkeypatch.setattr(sys, "argv", [*map(str, program), "picture_every=2"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    head = load_head("bevdet", tmp_path)
    assert np.isfinite(logged(tmp_path)).all() and head.info.imagery == "real" and any(tmp_path.glob("pictures/*"))
    assert head.info.frame_interval == (0.5 if head.history else None)


@pytest.mark.parametrize("path", sorted(ROOT.glob("train/launchers/*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_every_launcher(path):
    assert load_config_from_file(str(path)).num_processes >= 8


def test_the_generator_learns(tmp_path):
    train(SMOKE, tmp_path)
    assert np.mean(logged(tmp_path)[-15:]) < 0.7 * np.mean(logged(tmp_path)[:15])


def test_the_autoencoder_learns(tmp_path):
    train(
        RECIPES / "builtin-autoencoder.yaml", tmp_path, ["steps=30", "scenes=1", "warmup_steps=0", "picture_every=30"]
    )
    assert np.mean(logged(tmp_path, "psnr")[-10:]) > np.mean(logged(tmp_path, "psnr")[:10]) + 3


def test_with_the_cache_no_step_runs_an_encoder_and_the_losses_are_the_same(
    tiny_model, rendered, tmp_path, monkeypatch
):
    settings = [f"start_from={tiny_model}", f"data={rendered}", "split=", *ONE_STEP, "steps=4", "condition_dropout=0.5"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    recipe, counts = RECIPES / "own-rig.yaml", []
    settings.append("controlnet.geometry_channels=[8]")
    train(recipe, tmp_path / "plain", [*settings, "cache=false"])
    for owner, name in ((latents, "encode"), (MagicBEVPipeline, "encode_prompt")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: (counts.append(1), real(*given))[1])
    for run, overrides, calls in (("first", [], 3 + 2), ("again", [], 0), ("other", ["reduced_decoding=true"], 3)):
        counts.clear()
        train(recipe, tmp_path / run, [*settings, *overrides])
        assert len(counts) == calls
    np.testing.assert_allclose(logged(tmp_path / "again"), logged(tmp_path / "plain"), rtol=1e-3)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_reported_with_its_path(rendered, tmp_path, workers):
    root = shutil.copytree(rendered, tmp_path / "data")
    image = sorted(root.glob("samples/CAM_BACK/*"))[1]
    image.write_bytes(image.read_bytes()[:3000])
    with pytest.raises(InputError, match=f"^Cannot read the image {image}.*truncated"):
        train(SMOKE, tmp_path / "run", [f"data={root}", f"workers={workers}"])


def test_reduced_decoding_gives_nearly_the_same_pixels(excerpt):
    recipes = (
        load_recipe(RECIPES / "builtin.yaml", [f"data={excerpt}", f"reduced_decoding={each}"]) for each in (False, True)
    )
    exact, reduced = (GeneratorTask(recipe).samples.read((0, 0))["images"].float() for recipe in recipes)
    assert 0 < (exact - reduced).abs().mean() < 1.5


def test_a_packed_layout_comes_back(pipe):
    scene, layers = simulator.training_clip(1, tiny.SIZE)[0], torch.tensor([[True] * 7 + [False]])
    whole, tensors = pipe.layout_format.layout(scene), stored.packed(scene, None, pipe.layout_format, True)
    assert 0 < tensors.pop("foreground").float().mean() < 0.5
    back = stored.unpacked(Layout(**tensors), torch.tensor([True]), layers)
    torch.testing.assert_close(back.projections[:, :, :-1], whole.projections[:, :, :-1], atol=0.004, rtol=0)
    assert (
        back.maps[:, :-1].equal(whole.maps[:, :-1])
        and not back.maps[:, -1].any()
        and not back.projections[:, :, -1].any()
    )
    dropped = stored.unpacked(Layout(**tensors), torch.tensor([False]), torch.ones_like(layers))
    assert dropped.projections.equal(whole.unconditional().projections)


@pytest.mark.parametrize("drop_boxes", [False, True])
def test_dropout_takes_text_and_cameras_and_boxes_only_if_asked(drop_boxes):
    samples = GeneratorTask(load_recipe(SMOKE, ["condition_dropout=1", f"drop_boxes={drop_boxes}"])).samples
    batch = samples.batch(0, [np.random.default_rng(0)])
    assert batch.text == [""] and batch.layout["null_cameras"].all()
    assert (batch.layout["slots"] == Slot.BOX).any() != drop_boxes


def test_class_balance_picks_a_class_and_then_a_frame(minival, monkeypatch):
    dataset = Dataset(minival)
    names = [scene.boxes.names for clip in dataset.clips for scene in clip]
    assert dataset.classes_present().tolist() == [[name in own for name in CLASSES] for own in names]
    present = np.zeros((len(names), len(CLASSES)), bool)
    present[:, 0] = present[5, 1] = True
    monkeypatch.setattr(Dataset, "classes_present", lambda _: present)
    for balance in (0, 0.5, 1):
        frames = DatasetFrames(load_recipe(SMOKE, [f"data={minival}", f"class_balance={balance}"]))
        share = np.mean([frames.draw(np.random.default_rng(seed), 0) == (0, 5) for seed in range(2000)])
        assert share == pytest.approx(balance / 2, abs=0.035)


def test_min_snr_caps_the_cost_of_the_same_mistake():
    signal = torch.tensor([0.1, 0.5, 0.99])
    snr = signal / (1 - signal)
    torch.testing.assert_close(min_snr(signal, 5, "epsilon") * snr, snr.clamp(max=5))
    torch.testing.assert_close(min_snr(signal, 5, "v_prediction") * (snr + 1), snr.clamp(max=5))
    assert min_snr(torch.tensor([0.0, 0.99]), 5, "sample").tolist() == [1, 5]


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
        ("data=sim:3", "held-out"),
        ("trained=unet.*.attn9.*", "No weight matches"),
        ("trained=[]", "no weights to train"),
        ("trackers=tensorbord", "Did you mean 'tensorboard'"),
        ("image_size=[64, 80]", r"map_pooled_size=\[8, 10\]"),
        ("unet.temporal_frames=4", "video.window must be set"),
    ],
)
def test_a_bad_recipe_starts_nothing(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(SMOKE, tmp_path / "run", [override])
    assert not (tmp_path / "run").exists()


def test_a_recipe_cannot_extend_itself(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: a.yaml")
    with pytest.raises(InputError, match="extends itself"):
        load_recipe(tmp_path / "a.yaml")


def test_numbers_that_yaml_leaves_as_text_reach_the_models_as_numbers():
    overrides = ["scheduler.beta_start=1e-4", "unet.layers_per_block='1'", "unet.attention_levels=['1']"]
    pipe = assemble(load_recipe(SMOKE, overrides))
    assert (pipe.scheduler.config.beta_start, list(pipe.unet.config.attention_levels)) == (1e-4, [1])
