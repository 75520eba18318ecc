"""What the shipped weights do, on held-out layouts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from magicbev import Boxes, MagicBEVPipeline
from magicbev.data import simulator
from magicbev.generator import checkpoints, latents
from magicbev.scene import frames
from magicbev.scene.raycast import Rays, Solids, cast


@pytest.fixture(scope="module")
def builtin():
    return MagicBEVPipeline.from_pretrained("builtin")


def draw(pipe, *scenes):
    generators = [torch.Generator().manual_seed(0) for _ in scenes]
    return pipe(scene=scenes, generator=generators, output_type="np").images


def owners(scene):
    return cast(Rays.from_rig(scene.rig, simulator.IMAGE_SIZE), Solids.cuboids(scene.boxes)).solid.numpy()


def test_the_weights_fit_their_budget():
    assert sum(path.stat().st_size for path in checkpoints.BUILTIN.rglob("*") if path.is_file()) <= 14e6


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
