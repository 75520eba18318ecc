"""Saving and loading: folders, a mocked hub, and checkpoints laid out as MagicDrive's."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from magicbev import InputError, MagicBEVPipeline
from magicbev.generator import magicdrive
from magicbev.workflows.convert import convert
from tests import tiny
from tests.test_pipeline import draw, same

UPSTREAM = {
    "neighbour_norm": "norm4",
    "neighbour_attn": "attn4",
    "camera_encoder.proj": "cam2token",
    "camera_encoder.null_camera": "uncond_cam.weight",
    "box_encoder.class_tokens": "bbox_embedder._class_tokens",
    "box_encoder.null_class": "bbox_embedder.null_class_feature",
    "box_encoder.null_corners": "bbox_embedder.null_pos_feature",
    "box_encoder.corner_proj": "bbox_embedder.bbox_proj",
    "box_encoder.mlp": "bbox_embedder.second_linear",
    "map_encoder": "controlnet_cond_embedding",
    "output_convs.4": "controlnet_mid_block",
    "output_convs": "controlnet_down_blocks",
}


@pytest.fixture
def published(tmp_path):
    """A run folder as MagicDrive saves it, with tensors of two types, and its base model."""
    pipe, run = tiny.pipeline("magicdrive", geometry=False), tmp_path / "run"
    trunk = tiny.TRUNK | {"in_channels": 4, "attention_head_dim": 2, "down_block_types": ["Down", "CrossAttnDown"]}
    configs = {
        "unet": {
            "_class_name": "UNet2DConditionModelMultiview",
            "img_size": tiny.SIZE,
            "neighboring_attn_type": "add",
            "zero_module_type": "zero_linear",
            "epipolar_mask_type": "binary",
        },
        "controlnet": {
            "_class_name": "BEVControlNetModel",
            "bbox_embedder_param": {"class_token_dim": 8, "proj_dims": [8, 8, 8, 16]},
            "map_embedder_cls": "some.module.BEVControlNetConditioningEmbeddingPlus",
            "map_embedder_param": {
                "block_out_channels": [4, 4, 4, 4],
                "conditioning_embedding_size": [6, 10],
                "conditioning_size": [8, 40, 40],
            },
        },
    }
    for name, config in configs.items():
        weights = {}
        for key, tensor in getattr(pipe, name).state_dict().items():
            for ours, theirs in UPSTREAM.items():
                key = key.replace(ours, theirs)
            weights[key] = tensor.view(1, 21) if "uncond" in key else tensor.half() if "resnets" in key else tensor
        (run / name).mkdir(parents=True)
        (run / name / "config.json").write_text(json.dumps(trunk | config))
        torch.save(weights, run / name / "diffusion_pytorch_model.bin")
    return run, tiny.write_base_model(tmp_path / "base", 16)


def load(name, **options):
    return MagicBEVPipeline.from_pretrained(name, device_map="cpu", **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_round_trip(pipe, tiny_model):
    loaded = load(tiny_model)
    assert loaded.info == pipe.info and same(draw(loaded, output_type="pt"), draw(pipe, output_type="pt"))
    assert "simulator images" in (tiny_model / "README.md").read_text()
    assert load(tiny_model, dtype=torch.float16, unet=pipe.unet).unet is pipe.unet


def test_a_hub_round_trip(pipe, fake_hub):
    pipe.push_to_hub("me/streets")
    assert same(draw(load("me/streets")), draw(pipe))
    with pytest.raises(InputError, match=r"me/other is not a folder, and could not be fetched.*no route to host"):
        load("me/other")


def test_a_published_checkpoint_from_the_hub_fetches_only_what_it_needs(published, fake_hub, tmp_path):
    run, base = published
    shutil.copytree(run, fake_hub / "flymin/MagicDrive-424x800-450ep" / "weight-E4-S77040")
    shutil.copytree(base, fake_hub / magicdrive.BASE_MODEL)
    for unneeded in (
        "flymin/MagicDrive-424x800-450ep/optimizer.bin",
        f"{magicdrive.BASE_MODEL}/v1-5-pruned.safetensors",
    ):
        (fake_hub / unneeded).touch()
    pipe = load("flymin/MagicDrive-424x800-450ep")
    assert (pipe.info.imagery, pipe.info.rigs, pipe.info.shared_noise) == ("real", "nuscenes", True)
    assert not [path for path in (tmp_path / "downloads").rglob("*") if path.stem in ("optimizer", "v1-5-pruned")]
    text = "A driving scene image at boston-seaport. Rain."
    assert pipe(["Rain", text], num_inference_steps=1, output_type="latent").prompts == [text, text]


def test_convert_makes_a_folder_that_stands_alone(published, tmp_path):
    run, base = published
    expected = draw(load(run, base_model=base), num_inference_steps=2, output_type="pt")
    out = convert(run, tmp_path / "out", base_model=base)
    for folder in published:
        shutil.rmtree(folder)
    assert not list(out.rglob("*.bin")) and same(draw(load(out), num_inference_steps=2, output_type="pt"), expected)
    with pytest.raises(InputError, match="not empty"):
        convert("builtin", out)


@pytest.mark.parametrize("part", ["unet", "controlnet", "vae", "text_encoder"])
@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_loading_is_strict(tiny_model, tmp_path, part, fault):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    path = next((folder / part).glob("*.safetensors"))
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    weights.popitem() if fault == "missing" else weights.update(stray=torch.zeros(1))
    save_file(weights, path, metadata={"format": "pt"})
    with pytest.raises(InputError, match=f"{part}.*1 {fault}"):
        load(folder)


def test_video_weights_under_an_image_config_are_named(published):
    run, base = published
    path = run / "unet/diffusion_pytorch_model.bin"
    torch.save(torch.load(path) | {"mid_block.temp_attn.to_q.weight": torch.zeros(1)}, path)
    with pytest.raises(InputError, match=r"1 unexpected \(mid_block.temp_attn.to_q.weight\)"):
        load(run, base_model=base)


def test_a_pickle_with_code_is_not_run(published, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    run, base = published
    torch.save({"weight": Payload()}, run / "unet/diffusion_pytorch_model.bin")
    with pytest.raises(InputError, match="could run code"):
        convert(run, tmp_path / "out", base_model=base)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "MagicDrive's unet is"),
        ("unet/config.json", {"act_fn": "mish"}, "act_fn"),
        ("unet/config.json", {"cross_attention_dim": 32}, "has shape"),
        ("controlnet/config.json", {"map_embedder_cls": "os.system"}, "map embedder system"),
    ],
)
def test_published_settings_that_we_would_get_wrong_are_refused(published, file, change, message):
    run, base = published
    edit_json(run / file, **change)
    with pytest.raises(InputError, match=message):
        load(run, base_model=base)


def test_what_is_not_a_checkpoint(tiny_model, tmp_path):
    newer = shutil.copytree(tiny_model, tmp_path / "newer")
    edit_json(newer / "model_index.json", info={"format_version": 2})
    cut = shutil.copytree(tiny_model, tmp_path / "cut")
    os.truncate(cut / "unet/diffusion_pytorch_model.safetensors", 100)
    for name, message in [
        (newer, "newer magicbev"),
        (cut, "Cannot load"),
        (tmp_path, "not a checkpoint"),
        ("./x", "no model"),
    ]:
        with pytest.raises(InputError, match=message):
            load(name)
