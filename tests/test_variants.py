"""`generate --variants` and `--retries`, and the scene files that failures are written as."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from magicbev import InputError, Scene
from magicbev.data import simulator
from magicbev.data.sources import open_source
from magicbev.data.variants import varied
from magicbev.scene import captions, frames, vehicle
from magicbev.storage import ASSETS
from magicbev.workflows.generate import generate
from tests.test_generate import devkit, record


def test_added_objects_are_rare_ones_that_stand_clear_on_the_map_through_the_clip(drives):
    source, added = open_source(drives), []
    for clip in varied(source, 3, 0, "simulator").clips[::2]:
        original = next(each for each in source.clips if each.name == clip.name)
        places = {}
        for scene, before in zip(clip.frames[::3], original.frames[::3], strict=True):
            new = scene.boxes[np.linalg.norm(scene.boxes.centers[:, None] - before.boxes.centers, axis=-1).min(1) > 1.5]
            others = shapely.union_all(shapely.polygons([*before.boxes.footprints, vehicle.OUTLINE]))
            assert not shapely.intersects(others, shapely.polygons(new.footprints)).any()
            for track, center in zip(new.notes["track"], new.centers, strict=True):
                world = frames.transform(scene.world_from_ego, center)
                np.testing.assert_allclose(places.setdefault(track, world), world, atol=1e-6)
                assert scene.bev_map.rasterize(1, 0.5, frames.planar_pose(*center[:2], 0))[:3, 2, 2].any()
            added += new.names
    assert len(added) > 20 and added.count("car") < len(added) / 10


def test_variants_have_their_own_tokens_and_their_sources_split(excerpt, pipe, tmp_path):
    out = generate(excerpt, tmp_path / "out", pipe, split="mini_val", variants=3, native_size=True, steps=1)
    ours, source = devkit(out), devkit(excerpt)
    for table in ("scene", "sample", "instance", "sample_data", "sample_annotation"):
        assert not {row["token"] for row in getattr(ours, table)} & {row["token"] for row in getattr(source, table)}
    assert len(ours.sample) == 6 and len(list(out.rglob("*.jpg"))) == 36
    assert len(open_source(out, "mini_val").clips) == 3 and open_source(out).is_held_out
    with pytest.raises(InputError, match="No scene"):
        open_source(out, "mini_train")
    assert {sample["variant_of"] for sample in record(out)["samples"]} < {row["token"] for row in source.sample}
    found = record(out)["diversity"]
    assert found["classes"]["variants"]["effective"] > found["classes"]["source"]["effective"]
    assert found["conditions"]["variants"]["effective"] > 1 and found["new_boxes"] > 0 < found["colour_difference"]


def test_variants_follow_their_seed_alone():
    source = open_source(ASSETS / "scenes/crossroads.yaml")
    few, many, other = (varied(source, count, seed, "real").clips for count, seed in ((2, 0), (8, 0), (2, 1)))
    assert np.array_equal(few[1][0].boxes.corners, many[1][0].boxes.corners) and few[1].token != other[1].token
    assert len({clip[0].boxes.corners.tobytes() for clip in many}) == 8
    assert not {"dusk", "fog"} & {word for clip in many for word in captions.conditions(clip[0].prompt)}


def test_a_caption_keeps_what_is_not_weather():
    assert (
        captions.with_conditions("Night, parked truck, after rain. Bus", "day", "fog") == "Day, fog, parked truck, Bus"
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_scene_comes_back_from_its_file(seed, tmp_path):
    scene = replace(simulator.training_clip(seed)[0], prompt="yes: <b>é</b> # 1e1")
    scene.to_file(tmp_path / "scene.yaml")
    back = Scene.from_file(tmp_path / "scene.yaml")
    np.testing.assert_allclose(back.boxes.corners, scene.boxes.corners, atol=3e-3)
    np.testing.assert_allclose(back.rig.ego_from_camera, scene.rig.ego_from_camera, atol=1e-3)
    np.testing.assert_allclose(back.rig.intrinsics, scene.rig.intrinsics, atol=0.05)
    assert back.prompt == scene.prompt and (back.bev_map.rasterize() != scene.bev_map.rasterize()).mean() < 2e-3
