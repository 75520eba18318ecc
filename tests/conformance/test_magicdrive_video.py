"""Our video pipeline against MagicDrive's own outputs, loaded from checkpoints in the published layout."""

import json
import shutil
from functools import cache

import pytest
import torch
import yaml
from accelerate import init_empty_weights

from magicbev import InputError, MagicBEVPipeline, MagicBEVVideoPipeline, Scene
from magicbev.generator import magicdrive
from magicbev.generator.context import Context
from magicbev.generator.keyframes import keyframe_table
from magicbev.workflows.convert import convert
from tests import tiny
from tests.conformance.cases import Cases
from tests.conformance.test_magicdrive import HOME, RING, layout_of
from tests.conftest import DEVICE

SUITE = Cases(HOME / "video")
MODELS = sorted(path.parent.parent.name for path in SUITE.folder.glob("*/unet/config.json"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Writes a video model as its run folder, which has no ControlNet, and the image model's beside it."""
    root = tmp_path_factory.mktemp("video")

    @cache
    def write(unet, controlnet="controlnet"):
        home = root / str(len(list(root.iterdir())))
        SUITE.write_model(SUITE.folder / unet, home / "video/weight-E4-S77040/unet")
        SUITE.write_model(SUITE.folder / controlnet, home / "image/controlnet")
        shutil.copytree((SUITE.folder / unet).parent / "hydra", home / "video/hydra", copy_function=shutil.copyfile)
        width = json.loads((SUITE.folder / unet / "config.json").read_text())["cross_attention_dim"]
        base = tiny.write_base_model(home / "base", width)
        shutil.copyfile(HOME / "tiny/scheduler/scheduler_config.json", base / "scheduler/scheduler_config.json")
        return home

    return write


def load(home):
    options = {"base_model": home / "base", "device_map": DEVICE, "dtype": torch.float32}
    return MagicBEVVideoPipeline.from_pretrained(home / "video", controlnet=home / "image", **options)


def run_unet(pipe, inputs, timestep):
    video, (sample, tokens) = pipe.info.video, (inputs[name].to(DEVICE) for name in ("sample", "context"))
    context = Context.of(tokens, RING.expand(len(sample) // 6, -1, -1))
    table = keyframe_table(video.keyframes, video.window, video.window)
    return {"noise": pipe.unet(sample, torch.tensor(timestep, device=DEVICE), context.in_clips(table))}


def run_pipeline(pipe, inputs, init_noise, double_cfg_inference, **options):
    frames = range(len(inputs["map"]))
    layouts = [layout_of({k: t[[frame]] for k, t in inputs.items() if len(t) == len(frames)}) for frame in frames]
    noise = inputs["latents"].expand(len(frames), *inputs["latents"].shape[1:])
    texts = {name: inputs[name] for name in ("prompt_embeds", "negative_prompt_embeds")}
    return {"latents": pipe.draw_window(layouts, [], pipe.video_settings(), latents=noise, **texts, **options)}


@pytest.mark.parametrize("case", SUITE.cases)
@torch.no_grad()
def test_case(published, case):
    listed, run = SUITE.cases[case], {"unet": run_unet, "pipeline": run_pipeline}[case.split(".")[1]]
    SUITE.check(case, run(load(published(**listed["models"])), SUITE.inputs(case), **listed["options"]))


@pytest.mark.parametrize("name", MODELS)
def test_our_table_is_the_published_one(name):
    model = yaml.safe_load((SUITE.folder / name / "hydra/config.yaml").read_text())["model"]
    frames = model["video_length"]
    assert keyframe_table("magicdrive", frames, frames).tolist() == model["sc_attn_index"]
    assert magicdrive.read_info(SUITE.folder / name).video.keyframes == model["sc_attn_index"]


@pytest.mark.parametrize("name", MODELS)
def test_every_published_tensor_has_its_place(name, monkeypatch):
    rows = [line.split("\t") for line in SUITE.manifest(SUITE.folder / name / "unet")]
    weights = {key: torch.empty(list(map(int, shape.split("x"))), device="meta") for key, shape, *_ in rows}
    monkeypatch.setattr(magicdrive, "_read_weights", lambda _: weights)
    with init_empty_weights():
        assert len(magicdrive.load_unet(SUITE.folder / name / "unet").state_dict()) == len(rows)


def test_what_is_missing_or_mismatched_is_named(published, tmp_path):
    home = published("tiny-16f/unet")
    with pytest.raises(InputError, match=r"no ControlNet.*224x400 image model.*--controlnet"):
        MagicBEVVideoPipeline.from_pretrained(home / "video", base_model=home / "base")
    with pytest.raises(InputError, match="is a video model"):
        MagicBEVPipeline.from_pretrained(home / "video", base_model=home / "base", controlnet=home / "image")
    unet = shutil.copytree(next(home.glob("video/*/unet")), tmp_path / "unet")
    config = json.loads((unet / "config.json").read_text())
    (unet / "config.json").write_text(json.dumps(config | {"_class_name": "UNet2DConditionModelMultiview"}))
    with pytest.raises(InputError, match=r"unexpected.*pos_emb"):
        magicdrive.load_unet(unet)


def test_a_converted_video_model_draws_a_single_frame(published, tmp_path):
    home = published("tiny-16f/unet")
    folder = convert(home / "video", tmp_path / "ours", base_model=home / "base", controlnet=home / "image/controlnet")
    pipe = MagicBEVVideoPipeline.from_pretrained(folder)
    assert (pipe.info.video.window, pipe.info.video.frame_rate) == (16, 12)
    assert pipe([Scene()], num_inference_steps=1, output_type="np").frames.shape == (1, 6, 64, 80, 3)
