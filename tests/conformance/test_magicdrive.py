"""Our generator against MagicDrive's own outputs, loaded from checkpoints in the published layout."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from magicbev import Boxes, MagicBEVPipeline, Rig
from magicbev.data.nuscenes import Dataset
from magicbev.data.sources import open_source
from magicbev.generator import magicdrive
from magicbev.generator.context import Context
from magicbev.generator.conventions import LayoutFormat, is_like_nuscenes, magicdrive_corners
from magicbev.generator.layout import Layout, Slot
from magicbev.scene import Crop
from tests import tiny
from tests.conformance.cases import Cases, uniform
from tests.conftest import DEVICE, shared

HOME = shared("conformance/magicdrive")
SUITES = {
    path.parent.name: Cases(path.parent) for path in sorted(HOME.glob("*/cases.json")) if path.parent.name != "video"
}
RING = torch.tensor(Rig.nuscenes().neighbours)


def _listed():
    for name, suite in SUITES.items():
        width = json.loads((suite.folder / "controlnet/config.json").read_text())["block_out_channels"][0]
        for case in suite.cases:
            yield pytest.param(suite, case, id=f"{name}-{case}", marks=[pytest.mark.slow] * (width >= 320))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Writes a suite's models as a run folder, on first use."""
    root = tmp_path_factory.mktemp("published")

    @cache
    def write(suite, **models):
        run = root / str(len(list(root.iterdir())))
        for name, source in models.items():
            suite.write_model(suite.folder / source, run / name)
        shutil.copytree(suite.folder / "hydra", run / "hydra", copy_function=shutil.copyfile)
        width = json.loads((suite.folder / "unet/config.json").read_text())["cross_attention_dim"]
        base = tiny.write_base_model(run / "base", width)
        shutil.copyfile(HOME / "tiny/scheduler/scheduler_config.json", base / "scheduler/scheduler_config.json")
        return run

    yield write
    shutil.rmtree(root, ignore_errors=True)


def layout_of(inputs):
    scenes = len(inputs["map"])
    masks = inputs.get("masks", torch.zeros(scenes, 6, 0, dtype=torch.bool)).expand(-1, 6, -1)
    return Layout(
        maps=inputs["map"],
        cameras=inputs.get("camera_param", torch.zeros(scenes, 6, 3, 7)),
        corners=inputs.get("bboxes", torch.zeros(scenes, 6, 0, 8, 3)).expand(-1, 6, -1, -1, -1),
        labels=inputs.get("classes", masks.long()).expand(-1, 6, -1).clamp(min=0),
        slots=torch.where(masks.bool(), Slot.BOX, Slot.NULL),
        neighbours=RING.expand(scenes, -1, -1),
        null_cameras=torch.zeros(scenes, dtype=torch.bool),
    )


def run_camera(run, inputs):
    encoder, cameras = magicdrive.load_controlnet(run / "controlnet").camera_encoder, inputs["camera_param"]
    real = encoder(cameras, torch.zeros(len(cameras), dtype=torch.bool))
    return {"token": real, "null_token": encoder(cameras[:1, :1], torch.tensor([True]))}


def run_boxes(run, inputs):
    encoder = magicdrive.load_controlnet(run / "controlnet").box_encoder
    return {"tokens": encoder(inputs["bboxes"], inputs["classes"], inputs["masks"].bool())}


def run_map(run, inputs):
    return {"embedding": magicdrive.load_controlnet(run / "controlnet").map_encoder(inputs["map"])}


def run_controlnet(run, inputs, timesteps):
    controlnet = magicdrive.load_controlnet(run / "controlnet")
    conditioning = controlnet.encode(layout_of(inputs), inputs["prompt_embeds"])
    *down, mid = controlnet(inputs["sample"].flatten(0, 1), torch.tensor(timesteps).repeat_interleave(6), conditioning)
    return {f"down.{index}": each for index, each in enumerate(down)} | {
        "mid": mid,
        "context": conditioning.context.tokens,
    }


def run_unet(run, inputs, timestep):
    context = Context.of(inputs["context"], RING.expand(len(inputs["sample"]) // 6, -1, -1))
    return {"noise": magicdrive.load_unet(run / "unet")(inputs["sample"], torch.tensor(timestep), context)}


def run_scheduler(run, inputs, num_inference_steps):
    scheduler, trajectory = magicdrive.load_scheduler(run / "base"), [inputs["sample"]]
    scheduler.set_timesteps(num_inference_steps)
    for timestep, noise in zip(scheduler.timesteps, inputs["noise"], strict=True):
        trajectory.append(scheduler.step(0.9 * trajectory[-1] + noise, timestep, trajectory[-1]).prev_sample)
    return {"trajectory": torch.stack(trajectory[1:])}


def run_pipeline(run, inputs, bbox_max_length=0, **options):
    pipe = MagicBEVPipeline.from_pretrained(run, base_model=run / "base", device_map=DEVICE, dtype=torch.float32)
    predictions = []
    pipe.unet.register_forward_hook(lambda module, arguments, output: predictions.append(output))
    ours = {
        "use_zero_map_as_unconditional": "zero_map_guidance",
        "conditional_latents_change_every_input": "renoise_given",
    }
    latents = pipe(
        layout=layout_of(inputs).padded(bbox_max_length),
        null_camera="camera_param" not in inputs,
        output_type="latent",
        **{name: inputs.get(name) for name in ("latents", "prompt_embeds", "negative_prompt_embeds", "given_latents")},
        **{ours.get(name, name): value for name, value in options.items()},
    ).images
    return {"latents": latents, "first_noise": predictions[0].view(-1, *latents.shape)}


RUNNERS = {
    "camera": run_camera,
    "boxes": run_boxes,
    "map": run_map,
    "controlnet": run_controlnet,
    "unet": run_unet,
    "scheduler": run_scheduler,
    "pipeline": run_pipeline,
    "step": run_pipeline,
}


@pytest.mark.parametrize(("suite", "case"), list(_listed()))
@torch.no_grad()
def test_model_case(published, suite, case):
    listed = suite.cases[case]
    run = published(suite, **listed["models"])
    suite.check(case, RUNNERS[case.partition(".")[0]](run, suite.inputs(case), **listed["options"]))


@pytest.mark.parametrize("name", SUITES)
def test_published_configs_give_the_image_size(name):
    folder = SUITES[name].folder
    assert (
        list(magicdrive.read_info(folder).image_size)
        == json.loads((folder / "unet/config.json").read_text())["img_size"]
    )


# From nuScenes' records to the model's inputs.

CONDITIONING = HOME / "conditioning"
INPUTS, EXPECTED = (load_file(CONDITIONING / f"{name}.safetensors") for name in ("inputs", "expected"))
FACTS = json.loads((CONDITIONING / "expected.json").read_text())
SAMPLES = range(len(FACTS["boxes_per_view"]))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("conditioning")
    for path in (CONDITIONING / "nuscenes").rglob("*.json"):
        (copy := root / path.relative_to(CONDITIONING / "nuscenes")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (root / "maps/mask.png").touch()
    by_token = {scene.token: scene for clip in Dataset(root).clips for scene in clip}
    return [by_token[f"sample-{number}"] for number in SAMPLES]


def published_layout(scene, cells=200):
    return LayoutFormat("magicdrive", cells, (224, 400), 1.0, (28, 50)).layout(scene)


def close(got, expected, atol):
    np.testing.assert_allclose(np.asarray(got), expected.numpy(), atol=atol, rtol=0)


def assert_boxes(layout, name):
    is_box = layout.slots == Slot.BOX
    assert torch.equal(is_box, EXPECTED[f"{name}.masks"].bool())
    assert torch.equal(layout.labels.where(is_box, -1), EXPECTED[f"{name}.classes"].long())
    close(layout.corners, EXPECTED[f"{name}.bboxes"], 1e-4)


@pytest.mark.parametrize("number", SAMPLES)
def test_cameras(scenes, number):
    scene, name = scenes[number], f"sample-{number}"
    lidar_from_camera = np.linalg.inv(scene.rig.ego_from_lidar) @ scene.cameras.ego_from_camera
    assert list(scene.rig.names) == FACTS["views"]
    close(scene.rig.intrinsics, INPUTS[f"{name}.camera_intrinsics"][:, :3, :3], 2e-4)
    close(lidar_from_camera, INPUTS[f"{name}.camera2lidar"], 2e-4)
    close(np.linalg.inv(lidar_from_camera), INPUTS[f"{name}.lidar2camera"], 2e-4)
    close(published_layout(scene).cameras[0], EXPECTED["camera_param"][number], 2e-4)


@pytest.mark.parametrize("number", SAMPLES)
def test_boxes(scenes, number):
    scene, name = scenes[number], f"sample-{number}"
    mount, layout = scene.rig.ego_from_lidar, published_layout(scene)
    raw = Boxes.from_array(
        INPUTS[f"{name}.boxes"], INPUTS[f"{name}.labels"], convention="magicdrive", ego_from_lidar=mount
    )
    assert raw.names == scene.boxes.names
    np.testing.assert_allclose(raw.centers, scene.boxes.centers, atol=1e-4)
    assert (layout.slots[0] == Slot.BOX).sum(dim=1).tolist() == FACTS["boxes_per_view"][number]
    if f"{name}.corners" in EXPECTED:
        close(magicdrive_corners(scene.boxes.transformed(np.linalg.inv(mount))), EXPECTED[f"{name}.corners"], 1e-4)
    if f"{name}.masks" in EXPECTED:
        assert_boxes(layout, name)
        assert_boxes(published_layout(replace(scene, boxes=raw)), name)


@pytest.mark.parametrize("number", SAMPLES)
def test_a_demo_sample_gives_the_originals_inputs(scenes, number, tmp_path):
    name, pixels = f"sample-{number}", torch.linspace(-1, 1, 400).expand(6, 3, 224, 400)
    raster = np.unpackbits(EXPECTED["sample-0.map.200"].numpy(), axis=-1).astype(np.int64)
    sample = {key: INPUTS[f"{name}.{key}"] for key in ("camera_intrinsics", "lidar2camera")}
    sample |= {
        "gt_bboxes_3d": INPUTS[f"{name}.boxes"].clone(),
        "gt_labels_3d": INPUTS[f"{name}.labels"].numpy(),
        "img": pixels,
    }
    sample |= {"gt_masks_bev": raster, "img_aug_matrix": INPUTS["img_aug_matrix.224x400"]}
    metas = {"location": scenes[0].location, "description": scenes[0].prompt, "token": name}
    torch.save(sample | {"metas": metas}, tmp_path / "sample.pth")
    scene = open_source(tmp_path / "sample.pth").clips[0][0]
    layout = published_layout(scene)
    close(layout.cameras[0], EXPECTED["camera_param"][number], 2e-4)
    np.testing.assert_array_equal(layout.maps[0], raster)
    if f"{name}.masks" in EXPECTED:
        assert_boxes(layout, name)
    assert magicdrive.read_info(HOME / "224x400").final_prompt(scene.prompt, scene.location) == FACTS["prompt"]
    back = np.array(Crop((900, 1600), (224, 400)).apply(scene.images()[0]))[2:, :, 0] / 127.5 - 1
    assert is_like_nuscenes(scene.rig) and np.abs(back - pixels[0, 0, 2:].numpy()).max() < 0.02


def test_boxes_of_a_batch(scenes):
    assert_boxes(Layout.join([published_layout(scene) for scene in scenes]), "batch")


@pytest.mark.parametrize("key", [key for key in EXPECTED if ".map." in key])
def test_map(scenes, key):
    sample, _, cells = key.split(".")
    raster = published_layout(scenes[int(sample.removeprefix("sample-"))], int(cells)).maps[0]
    np.testing.assert_array_equal(raster, np.unpackbits(EXPECTED[key].numpy(), axis=-1))


@pytest.mark.parametrize("key", [key for key in EXPECTED if key.startswith("image.")])
def test_image_crop(key):
    size = key.removeprefix("image.")
    info = magicdrive.read_info(HOME / size)
    crop = Crop((900, 1600), info.image_size, info.keep_width)
    pixels = ((uniform("image", (900, 1600, 3), 0) + 1) * 128).floor().byte().numpy()
    result = np.array(crop.apply(Image.fromarray(pixels))).transpose(2, 0, 1) / 127.5 - 1
    close(result.flatten()[::211], EXPECTED[key], 1e-6)
    close(np.tile(crop.matrix[:2], (6, 1, 1)), INPUTS[f"img_aug_matrix.{size}"][:, :2, [0, 1, 3]], 2e-4)


def test_prompt(scenes):
    assert magicdrive.read_info(HOME / "224x400").final_prompt(scenes[0].prompt, scenes[0].location) == FACTS["prompt"]
