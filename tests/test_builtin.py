"""What the shipped weights do, on held-out layouts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from magicbev import Boxes, Clip, InputError, MagicBEVPipeline, MagicBEVVideoPipeline, Rig, Scene, load_head
from magicbev.data import simulator
from magicbev.data.simulator.stage import Stage
from magicbev.data.sources import open_source
from magicbev.generator import checkpoints, latents
from magicbev.heads.registry import BUNDLED
from magicbev.metrics.consistency import consistency, overlap_errors
from magicbev.scene import Observation, frames, sensing
from magicbev.scene.raycast import Rays, Solids, cast
from magicbev.storage import ASSETS
from magicbev.workflows.convert import convert
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score


@pytest.fixture(scope="module")
def builtin():
    return MagicBEVPipeline.from_pretrained("builtin")


def draw(pipe, *scenes):
    generators = [torch.Generator().manual_seed(0) for _ in scenes]
    return pipe(scene=scenes, generator=generators, output_type="np").images


def owners(scene):
    return cast(Rays.from_rig(scene.rig, simulator.IMAGE_SIZE), Solids.cuboids(scene.boxes)).solid.numpy()


@pytest.mark.parametrize(("name", "budget"), [("generator", 14e6), ("video", 3e6), *((name, 4e6) for name in BUNDLED)])
def test_the_weights_fit_their_budget(name, budget):
    assert 1e6 < sum(path.stat().st_size for path in (ASSETS / name).rglob("*") if path.is_file()) <= budget


@torch.no_grad()
def test_distant_objects_survive_the_autoencoder(builtin):
    scene = simulator.held_out()[3][2]
    far = np.linalg.norm(scene.boxes.centers, axis=1) > 30
    mask = np.isin(owners(scene), np.flatnonzero(far))
    empty = replace(scene.recording, objects=scene.recording.objects[~far])
    images, without = np.array(scene.images()) / 127.5 - 1, np.array(empty.images()) / 127.5 - 1
    tensor = torch.tensor(images).permute(0, 3, 1, 2).to(builtin.device, builtin.vae.dtype)
    restored = latents.decode(builtin.vae, latents.encode(builtin.vae, tensor)).permute(0, 2, 3, 1).cpu().numpy()
    assert mask.sum() > 500
    assert np.square(restored - images)[mask].mean() < 0.15 * np.square(without - images)[mask].mean()


@pytest.mark.parametrize("clip", [2, 3])
def test_moving_or_removing_a_box_changes_the_image_where_it_projects(builtin, clip):
    scene = replace(simulator.held_out()[clip][0], prompt="Day, park")
    others = scene.boxes[np.linalg.norm(scene.boxes.centers, axis=1) > 25]
    car = Boxes.from_list([{"label": "car", "center": [14, 2]}])
    placed, moved = (replace(scene, boxes=others + car.transformed(frames.planar_pose(0, y, 0))) for y in (0, -4))
    first, second, removed = draw(builtin, placed, moved, replace(scene, boxes=others))
    here, there = (owners(each) == len(others) for each in (placed, moved))
    for change, region in ((first - removed, here), (first - second, here), (first - second, there)):
        assert np.abs(change)[region].mean() > max(0.06, 4 * np.abs(change)[~(here | there)].mean())


def test_night_makes_it_night(builtin):
    scene = simulator.held_out()[2][0]
    prompts = ("day", "night", "Parked truck, wait at intersection, difficult lighting, Night", "Many peds, turn left")
    day, night, long_night, unsaid = draw(builtin, *(replace(scene, prompt=p) for p in prompts)).mean(axis=(1, 2, 3, 4))
    assert max(night, long_night) < 0.22 and min(day, unsaid) > 0.4


def test_the_detector_finds_what_is_rendered_and_what_is_drawn_and_nothing_in_other_scenes(tmp_path):
    result = score(generate("sim:3", tmp_path / "data", every=20), tmp_path / "score")["heads"]["bevdet"]["mAP"]
    assert result["reference"] > 0.35 and result["value"] > 0.6 * result["reference"] and result["shuffled"] < 0.05


def test_the_detector_sees_an_inserted_car_and_not_a_removed_one(builtin):
    head, scene = load_head("bevdet"), simulator.held_out()[2][0]
    for edited, expected in ((scene.add_box("car", [14, 0]), True), (scene, False)):
        scene = edited.with_images(builtin.edit(scene, edited, generator=torch.Generator().manual_seed(0)).images[0])
        (prediction,), _ = head.predict([Observation.of(scene)])
        cars = prediction.boxes[(prediction.boxes.labels == 0) & (prediction.scores > 0.25)]
        assert (np.linalg.norm(cars.centers[:, :2] - [14, 0], axis=1) < 2).any() == expected


def test_uniad_and_vidar_need_their_images(tmp_path):
    source = open_source("sim:1")
    scenes = [sensing.observed(scene) for scene in source.clips[0].frames[:8]]
    blank, results = [Image.new("RGB", simulator.IMAGE_SIZE[::-1], "grey")] * 6, []
    for name, shown in (("rendered", scenes), ("blank", [scene.with_images(blank) for scene in scenes])):
        results.append(score(replace(source, clips=[Clip(name, shown)]), tmp_path / name, ["uniad", "vidar"])["heads"])
    figures = ("uniad", "car AMOTA"), ("uniad", "drivable IoU"), ("vidar", "L1 at 1 s")
    (amota, road, error), blind = ([each[head][name]["value"] for head, name in figures] for each in results)
    assert amota > 0.25 > blind[0] and road > 0.7 > blind[1] and error < 0.8 * blind[2]


def test_thinktwice_brakes_for_what_it_sees_even_if_its_coarse_head_does_not(monkeypatch):
    head, situations = load_head("thinktwice").requires_grad_(False), []
    for boxes in ([], [{"label": "car", "center": [20, 0]}]):
        scene = Scene("day", None, boxes, Rig.nuscenes().cropped(simulator.IMAGE_SIZE))
        stage, state = Stage.of(scene), None
        for moment in (scene.move_ego(-3.5), scene):  # one frame would not tell that the car ahead stands
            now, state = head.situation(replace(Observation.of(stage.shot(moment)), can_bus={"vel": [7, 0, 0]}), state)
        situations.append(now)
    free, blocked = head.stages(situations)[-1].waypoints[:, -1, 0]
    coarse = head.coarse.forward
    monkeypatch.setattr(head.coarse, "forward", lambda bev, state: coarse(bev[[0, 0]], state))
    first, *_, last = (each.waypoints[1, -1, 0] for each in head.stages(situations))
    assert blocked < 14 and free > 18 and last < first - 2


def test_a_view_from_another_seed_lowers_the_consistency(builtin):
    errors = []
    for scene in (clip[4] for clip in simulator.held_out(2)):
        first, second = (
            builtin(scene=scene, generator=torch.Generator().manual_seed(seed)).images[0] for seed in (0, 1)
        )
        errors.append([overlap_errors(views, scene.rig) for views in (first, [first[0], second[1], *first[2:]])])
    whole, swapped = map(consistency, np.swapaxes(errors, 0, 1))
    assert swapped < whole - 0.02


@pytest.fixture(scope="module", params=[0, 1])
def car_colours(request, tmp_path_factory):
    """In three frames, as it passes from one camera to the next."""
    tmp_path, seed = tmp_path_factory.mktemp("passing"), request.param
    (tmp_path / "scene.yaml").write_text(
        "prompt: Day, park\nduration: 1\nboxes: [{label: car, center: [13, 3.5], velocity: [-7, 0]}]"
    )
    clip, pipe = Clip.from_file(tmp_path / "scene.yaml"), MagicBEVVideoPipeline.from_pretrained("builtin")
    drawn = pipe(clip, generator=torch.Generator().manual_seed(seed), output_type="np").frames
    colours, views = [], []
    for scene, images in zip(clip, drawn, strict=True):
        body = Boxes(scene.boxes.centers * [1, 1, 0.75], scene.boxes.sizes * [0.5, 1, 0.15], scene.boxes.yaws, ["car"])
        where = owners(replace(scene, boxes=body, rig=scene.rig.cropped(simulator.IMAGE_SIZE))) == 0
        colours.append(np.median(images[where], axis=0))
        views.append(where.sum(axis=(1, 2)).argmax())
    assert len(set(views)) == 2
    return np.array(colours)


def test_a_car_keeps_its_main_colour_from_frame_to_frame_and_from_one_camera_to_the_next(car_colours):
    assert len(set(car_colours.argmax(axis=1))) == 1 and np.ptp(car_colours, axis=1).min() > 0.05


@pytest.mark.xfail(reason="the shipped temporal weights let a near car's shade drift", strict=True)
def test_a_car_keeps_its_very_colour(car_colours):
    assert np.ptp(car_colours, axis=0).max() < 0.12


def test_the_temporal_weights_load_only_over_their_own_image_model(tmp_path):
    patch = convert(checkpoints.BUILTIN_VIDEO, tmp_path / "again", patch=True)
    assert (patch / "patch.safetensors").read_bytes() == (checkpoints.BUILTIN_VIDEO / "patch.safetensors").read_bytes()
    (patch / "patch.json").write_text(json.dumps(json.loads((patch / "patch.json").read_text()) | {"base": ["0", "0"]}))
    with pytest.raises(InputError, match="another release's"):
        MagicBEVVideoPipeline.from_pretrained(patch)
