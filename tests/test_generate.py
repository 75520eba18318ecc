"""`generate` and `simulate`, judged by what the nuScenes devkit makes of their output."""

import errno
import json
import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from nuscenes import NuScenes
from nuscenes.map_expansion.map_api import NuScenesMap
from PIL import Image

from magicbev import Clip, InputError, Scene
from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset, DatasetWriter
from magicbev.data.sources import open_source
from magicbev.scene.scene import Pictures
from magicbev.spool import Spool
from magicbev.storage import ASSETS
from magicbev.workflows.generate import generate
from magicbev.workflows.simulate import simulate
from tests import tiny
from tests.conftest import files

EXAMPLE = ASSETS / "scenes/crossroads.yaml"


def devkit(root):
    return NuScenes(next(root.glob("v1.0*")).name, str(root), verbose=False)


def record(root):
    return json.loads((root / "magicbev.json").read_text())


def test_a_nuscenes_source_keeps_all_but_its_pixels(excerpt, pipe, tmp_path):
    out = generate(excerpt, tmp_path / "out", pipe, seed=3)
    source, ours = devkit(excerpt), devkit(out)
    assert ours.version == source.version
    for table in ("scene", "sample", "instance", "sample_data", "sample_annotation"):
        assert {row["token"] for row in getattr(ours, table)} == {row["token"] for row in getattr(source, table)}
    assert ours.scene == source.scene

    for theirs in source.sample_annotation:
        row = ours.get("sample_annotation", theirs["token"])
        np.testing.assert_allclose(
            ours.get_box(row["token"]).corners(), source.get_box(row["token"]).corners(), atol=1e-5
        )
        same = ("num_lidar_pts", "num_radar_pts", "visibility_token", "category_name", "instance_token", "prev", "next")
        assert [row[key] for key in same] == [theirs[key] for key in same]
        names = [
            [t.get("attribute", a)["name"] for a in r["attribute_tokens"]] for t, r in ((ours, row), (source, theirs))
        ]
        assert names[0] == names[1]
    for theirs in source.sample_data:
        row = ours.get("sample_data", theirs["token"])
        assert all(row[key] == theirs[key] for key in ("filename", "timestamp", "width", "height", "prev", "next"))
        seen = [sorted(tables.get_sample_data(row["token"])[1], key=lambda box: box.token) for tables in (ours, source)]
        np.testing.assert_allclose(*([box.center for box in boxes] for boxes in seen), atol=1e-5)

    written, original = files(out), files(excerpt)
    assert all(
        written[name] == original[name]
        for name in original
        if name.endswith((".bin", ".png", "_pose.json")) and "v1.0" not in name
    )
    assert NuScenesMap(str(out), "boston-seaport").drivable_area
    images = [Image.open(path) for path in out.rglob("*.jpg")]
    assert [image.size for image in images] == [(1600, 900)] * 18
    first = record(out)["samples"][0]
    assert first["valid_regions"]["CAM_FRONT"] == [38, 0, 1544, 900] and first["prompt"].startswith("Parked truck")
    assert np.array(images[0])[:, :32].max() == 0 < np.array(images[0])[:, 60:].mean()


def test_native_size_has_intrinsics_to_match(excerpt, pipe, tmp_path):
    out = generate(excerpt, tmp_path / "out", pipe, native_size=True, split="mini_val", limit=1)
    (scene,), source = Dataset(out).clips[0], Dataset(excerpt).clips[1][0]
    assert [image.size for image in scene.images()] == [tiny.SIZE[::-1]] * 6 and record(out)["split"] == "mini_val"
    np.testing.assert_allclose(scene.rig.intrinsics, source.rig.cropped(tiny.SIZE).intrinsics)


def test_a_source_without_images_and_seven_cameras(lyft, pipe, tmp_path):
    out = generate(lyft, tmp_path / "out", pipe)
    assert len(list(out.rglob("*.jpeg"))) == 7 and devkit(out).version == "v1.01-train"
    np.testing.assert_allclose(
        Dataset(out).clips[0][0].boxes.corners, Dataset(lyft).clips[0][0].boxes.corners, atol=1e-5
    )


def test_a_scene_file_comes_back_with_measured_boxes_and_its_map(pipe, tmp_path):
    out, scene = generate(EXAMPLE, tmp_path / "out", pipe, seed=5, prompt="Fog"), Scene.from_file(EXAMPLE)
    back = Dataset(out).clips[0][0]
    np.testing.assert_allclose(back.boxes.corners, scene.boxes.corners, atol=1e-5)
    assert (back.boxes.notes["lidar_points"] > 0).all() and (back.boxes.notes["visibility"] > 0).all()
    assert back.prompt == "Fog" and len(back.recording.lidar()) > 20_000
    assert (back.bev_map.rasterize(50, 0.4) != scene.bev_map.rasterize(50, 0.4)).mean() < 1e-3

    details = record(out)["samples"][0]
    again = pipe(details["prompt"], scene=scene, generator=torch.Generator().manual_seed(details["seed"])).images[0]
    assert details["seed"] == 5 and np.abs(np.array(again, float) - np.array(back.images())).mean() < 6


def test_simulated_clips_open_in_the_devkit_and_come_back(tmp_path):
    out = simulate(tmp_path / "out", clips=2, frames=3, seed=1)
    tables = devkit(out)
    assert (len(tables.scene), len(tables.sample), len(tables.sample_data)) == (2, 6, 42)
    assert max(row["nbr_annotations"] for row in tables.instance) == 3
    assert open_source(out).imagery == "simulator"
    for clip, drive in zip(Dataset(out).clips, simulator.simulate(2, 3, 1), strict=True):
        back, scene = clip[1], drive[1]
        np.testing.assert_allclose(back.boxes.corners, scene.boxes.corners, atol=1e-5)
        assert np.nanmedian(np.abs(back.boxes.velocities - scene.boxes.velocities)) < 0.1
        assert np.abs(np.array(back.images(), float) - np.array(scene.images())).mean() < 1.5
        assert (back.bev_map.rasterize() != scene.bev_map.rasterize()).mean() < 1e-3


def test_a_killed_job_goes_on_to_the_same_dataset(tiny_model, tmp_path, monkeypatch):
    script = f"""
import os, signal
from magicbev import journal
from magicbev.workflows.generate import generate
def write(path, value, original=journal.write_json):
    os.kill(os.getpid(), signal.SIGKILL) if path.name == "0-2.json" else original(path, value)
journal.write_json = write
generate("sim:1", {str(tmp_path / "killed")!r}, {str(tiny_model)!r}, limit=3)
"""
    assert subprocess.run([sys.executable, "-c", script], env=os.environ).returncode == -9
    with pytest.raises(InputError, match="not finished"):
        Dataset(tmp_path / "killed")
    with pytest.raises(InputError, match="begun with seed 0"):
        generate("sim:1", tmp_path / "killed", str(tiny_model), limit=3, seed=1)
    generate("sim:1", tmp_path / "whole", str(tiny_model), limit=3)

    added, add = [], DatasetWriter.add
    monkeypatch.setattr(DatasetWriter, "add", lambda self, key, *rest: (added.append(key), add(self, key, *rest)))
    generate("sim:1", tmp_path / "killed", str(tiny_model), limit=3)
    assert added == [(0, 2)] and files(tmp_path / "killed") == files(tmp_path / "whole")


@pytest.mark.parametrize("stage", ["images", "tables"])
def test_a_full_disk_stops_it_clearly_and_it_goes_on(drives, pipe, tmp_path, monkeypatch, stage):
    def write(self, target, *rest, **options):
        if stage == "tables" or len(list(tmp_path.rglob("*.jpg"))) >= 9:
            raise OSError(errno.ENOSPC, "No space left on device")
        return save(self, target, *rest, **options)

    save = Image.Image.save
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"is full.*goes on where it stopped"):
        patch.setattr(*((Image.Image, "save") if stage == "images" else (Spool, "copy_to")), write)
        generate(drives, tmp_path / "full", pipe, limit=3)
    generate(drives, tmp_path / "full", pipe, limit=3)
    assert files(tmp_path / "full") == files(generate(drives, tmp_path / "whole", pipe, limit=3))


def test_ten_times_the_samples_are_finished_in_little_more_memory(drives, tmp_path):
    source, peaks = open_source(drives), []
    scene = replace(source.clips[0][0], token="", recording=Pictures(source.clips[0][0].images()))
    for count in (3, 30):
        clips = [Clip(f"clip {number}", [scene], log=source.clips[0].log) for number in range(count)]
        with DatasetWriter(tmp_path / str(count), clips, {}, source.dataset) as writer:
            for key in writer.pending():
                writer.add(key, scene.with_boxes(scene.boxes.unmeasured()), scene.images(), {})
            tracemalloc.start()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_the_batch_size_does_not_change_the_images(pipe, tmp_path):
    one, three = (Dataset(generate("sim:1", tmp_path / str(n), pipe, limit=3, batch_size=n)) for n in (1, 3))
    assert np.abs(np.array(one.clips[0][2].images(), float) - np.array(three.clips[0][2].images())).mean() < 0.1
    assert len({sample["seed"] for sample in record(one.root)["samples"]}) == 3


def test_nothing_is_overwritten(pipe, tmp_path):
    out = generate(EXAMPLE, tmp_path / "out", pipe)
    before = files(out)
    for target in (out, tmp_path, out / "magicbev.json"):
        with pytest.raises(InputError, match="not empty"):
            generate(EXAMPLE, target, pipe, seed=1)
    assert files(out) == before


def test_two_writers_cannot_share_a_folder(tmp_path):
    clips = simulator.simulate(1, 1, 0)
    with pytest.raises(InputError, match="Another process"), DatasetWriter(tmp_path, clips, {}):
        DatasetWriter(tmp_path, clips, {}).__enter__()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.yaml", {}, "There is no nowhere.yaml"),
        ("sim:0", {}, "sim:1 to sim:48"),
        ("sim:1", {"split": "val"}, "not a dataset"),
        ("sim:1", {"limit": 0}, "at least 1"),
        ("sim:1", {"steps": 0}, "num_inference_steps"),
        ("sim:1", {"model": "owner/name"}, "could not be fetched from the Hugging Face hub"),
    ],
)
def test_a_refusal_leaves_nothing_behind(pipe, tmp_path, source, options, message):
    with pytest.raises(InputError, match=message):
        generate(source, tmp_path / "out", **{"model": pipe} | options)
    assert not any(tmp_path.iterdir())


def test_a_real_dataset_requires_a_model(excerpt, tmp_path):
    with pytest.raises(InputError, match="--model builtin"):
        generate(excerpt, tmp_path / "out")


def test_weights_that_ignore_the_rig_export_only_for_nuscenes_own(lyft, excerpt, tmp_path):
    pipe = tiny.pipeline("magicdrive", geometry=False, rigs="nuscenes")
    with pytest.raises(InputError, match="Fine-tune"):
        generate(lyft, tmp_path / "out", pipe)
    assert len(record(generate(excerpt, tmp_path / "out", pipe, limit=1))["samples"]) == 1
