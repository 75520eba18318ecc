"""The video pipeline, on random weights, and the datasets that it writes."""

import json
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from nuscenes import NuScenes

from magicbev import Clip, InputError, MagicBEVPipeline, MagicBEVVideoPipeline
from magicbev.data import simulator
from magicbev.data.nuscenes import Dataset, DatasetWriter
from magicbev.generator import links
from magicbev.generator.checkpoints import extended
from magicbev.metrics import temporal
from magicbev.scene import frames, sensing
from magicbev.scene.correspondence import Sight
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from magicbev.workflows.simulate import simulate
from tests import tiny
from tests.conftest import ROOT
from tests.test_score import Oracle

OVERTAKING = ROOT / "pipelines/overtaking.yaml"


def video_pipeline(trained=False, causal=False, **info):
    image = tiny.pipeline(**info)
    parts = image.components
    if trained:
        parts["unet"] = tiny.randomized(extended(image.unet, {"temporal_frames": 3, "causal": causal}, "unet"))
        parts["controlnet"] = tiny.randomized(
            extended(image.controlnet, {"motion_channels": [8], "overlap_channels": [8]}, "controlnet")
        )
    video = {"window": 3, "keyframes": "previous_and_own"} if trained else None
    pipe = MagicBEVVideoPipeline(**parts, info=image.config["info"] | {"video": video})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, scenes, **options):
    return pipe(scenes, generator=torch.Generator().manual_seed(0), output_type="np", **options).frames


@pytest.fixture(scope="module")
def scenes():
    return list(Clip.from_file(OVERTAKING).frames[:6])


def changed_frames(pipe, scenes, frame, **options):
    other = [scene.remove_box(0) if index == frame else scene for index, scene in enumerate(scenes)]
    difference = np.abs(draw(pipe, scenes, **options) - draw(pipe, other, **options)).max(axis=(1, 2, 3, 4))
    return np.flatnonzero(difference > 1e-5).tolist()


def test_without_keyframes_image_weights_draw_independent_frames(scenes):
    images = tiny.pipeline()(scene=scenes[:3], generator=torch.Generator().manual_seed(0), output_type="np").images
    np.testing.assert_allclose(draw(video_pipeline(), scenes[:3], keyframes="none"), images, atol=1e-5)


@pytest.mark.parametrize(
    ("keyframes", "frame", "reached"),
    [
        ("first", 0, [0, 1, 2, 3]),
        ("first", 1, [1]),
        ("first_and_previous", 2, [2, 3]),
        ([[0], [3], [2], [3]], 3, [1, 3]),
    ],
)
def test_a_frame_reaches_only_those_that_look_at_it(scenes, keyframes, frame, reached):
    assert changed_frames(video_pipeline(), scenes[:4], frame, window=4, keyframes=keyframes) == reached


@pytest.mark.parametrize(("causal", "reached"), [(False, [0, 1, 2]), (True, [1, 2])])
def test_temporal_attention_looks_ahead_unless_causal(scenes, causal, reached):
    assert changed_frames(video_pipeline(trained=True, causal=causal), scenes[:3], 1) == reached


def test_keys_and_values_are_projected_once_a_frame(scenes):
    pipe, rows = video_pipeline(), []
    block = pipe.unet.mid_block.attentions[0].transformer_blocks[0]
    block.attn1.to_k.register_forward_hook(lambda _, given, out: rows.append(len(out)))
    draw(pipe, scenes[:3], keyframes=[[0, 1, 2, 2]] * 3, window=3, guidance_scale=1)
    assert set(rows) == {3 * 6}


@pytest.mark.parametrize("info", [{}, {"given_timestep": 50}])
def test_a_long_clip_is_streamed_in_windows_that_go_on_from_each_other(scenes, info):
    pipe, sizes, prompts = video_pipeline(trained=True, **info), [], []
    pipe.unet.register_forward_hook(lambda _, given, out: sizes.append(len(out) // 12))
    encode, pipe.encode_prompt = pipe.encode_prompt, lambda texts: (prompts.extend(texts), encode(texts))[1]
    stream = pipe.stream(scenes, prompt="night", num_inference_steps=1)
    assert len(next(stream)) == 6 and sizes == [3]
    assert len(list(stream)) == 5 and sizes == [3, 3, 2] and prompts.count("night") == 3
    assert changed_frames(pipe, scenes, 2)[:5] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("overlap", [1, 2])
def test_held_frames_of_a_causal_model_are_run_once_with_the_same_result(scenes, overlap, monkeypatch):
    pipe, sizes = video_pipeline(trained=True, causal=True, given_timestep=50), []
    pipe.unet.register_forward_hook(lambda _, given, out: sizes.append(len(out) // 12))
    options = {"overlap": overlap, "num_inference_steps": 3, "guess_mode": True}
    once = draw(pipe, scenes[:4], **options)
    assert sizes[-3:] == [3, 3 - overlap, 3 - overlap]
    monkeypatch.setattr("magicbev.generator.denoiser.Past", lambda *_: None)
    np.testing.assert_allclose(once, draw(pipe, scenes[:4], **options), atol=1e-4)
    assert sizes[-3:] == [3, 3, 3]


def test_a_clip_goes_on_from_its_first_frame(scenes):
    pipe, images = video_pipeline(trained=True), simulator.Drive(1).scene(0).images()
    first, other = (draw(pipe, scenes[:2], first_frame=each) for each in (images, images[::-1]))
    np.testing.assert_allclose(first[0], pipe.decode(pipe.encode(images)[None], "np")[0])
    assert np.abs(first[1] - other[1]).max() > 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4}, "at most 3 frames"),
        ({"overlap": 3}, "less than the window"),
        ({"keyframes": "frist"}, "Did you mean 'first'"),
        ({"keyframes": [[0], [1], [3]]}, "frames from 0 to 2"),
        ({"first_frame": []}, "needs 6 images"),
    ],
)
def test_bad_settings(scenes, options, message):
    with pytest.raises(InputError, match=message):
        video_pipeline(trained=True)(scenes, **options)


def test_a_video_model_is_saved_and_is_no_image_model(scenes, tmp_path):
    (pipe := video_pipeline(trained=True)).save_pretrained(tmp_path)
    loaded = MagicBEVVideoPipeline.from_pretrained(tmp_path)
    np.testing.assert_allclose(draw(loaded, scenes[:2]), draw(pipe, scenes[:2]), atol=1e-5)
    with pytest.raises(InputError, match="is a video model"):
        MagicBEVPipeline.from_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"\[scene\]"):
        pipe(scenes[0])


def painted(sight):
    """(3, V, H, W) each point's place in its own box, or on the ground its place in the world."""
    scene, box = sight.scene, sight.box.numpy()
    points = sight.rays.points(sight.distance).permute(1, 2, 3, 0).numpy()
    local = np.einsum("...i,...ij->...j", points - scene.boxes.centers[box], scene.boxes.rotations[box])
    return torch.tensor(np.where(box[..., None] >= 0, local, frames.transform(scene.world_from_ego, points))).permute(
        3, 0, 1, 2
    )


@pytest.mark.parametrize("back", [0, 1])
def test_links_lead_to_the_same_point_in_other_views_and_the_frame_before(scenes, back):
    before, now = (Sight(scene.add_box("car", [15, 7.5]), scene.cameras, (112, 200)) for scene in scenes[2:4])
    pair = [links.motion_links(now, before) if back else links.overlap_links(now)] * 2
    places = torch.cat([painted(before), painted(now)], dim=1).float()
    grid = links.sampling_grid(torch.stack(pair)[:, :, :1], 2, back)
    found = torch.nn.functional.grid_sample(
        places.flatten(1, 2)[None], grid.flatten(0, 1)[None], align_corners=False
    ).view(places.shape)
    errors, linked = (found - places)[:, 6:].norm(dim=0), (pair[0][:, 0, ..., 2] >= 0) & (now.distance < 25)
    for region in (linked & (now.box < 0), linked & (now.box >= 0)):
        assert region.sum() > 100 and errors[region].quantile(0.4) < 0.05
    assert found[:, :6].any() != back


def test_temporal_consistency_needs_both_the_motion_and_the_colours():
    errors = []
    for first, second in (clip.frames[7:9] for clip in simulator.held_out(4)):
        first, second = sensing.observed(first), sensing.observed(second)
        repainted = replace(second.recording, objects=second.recording.objects.copy())
        repainted.objects["colours"] = 1 - repainted.objects["colours"]
        before = temporal.Seen.of(frozen := first.images(), first, first.cameras)
        kinds = (
            temporal.Seen.of(images, second, second.cameras) for images in (second.images(), frozen, repainted.images())
        )
        errors.append([temporal.motion_errors(before, now) for now in kinds])
    rendered, *others = (
        temporal.temporal_consistency(each)["temporal consistency"] for each in np.swapaxes(errors, 0, 1)
    )
    assert max(others) < rendered - 0.2


def test_a_scene_file_becomes_linked_samples_and_an_mp4(tmp_path):
    out = generate(OVERTAKING, tmp_path / "out", video_pipeline(), video=True, frame_rate=4, limit=5)
    tables = NuScenes("v1.0-magicbev", str(out), verbose=False)
    assert np.diff([sample["timestamp"] for sample in tables.sample]).tolist() == [250_000] * 4
    assert [sample["next"] for sample in tables.sample] == [*(sample["token"] for sample in tables.sample[1:]), ""]
    assert {instance["nbr_annotations"] for instance in tables.instance} == {5}
    np.testing.assert_allclose(Dataset(out).clips[0][2].boxes.velocities[1], [6, 0], atol=1e-3)
    with av.open(next(out.glob("videos/*overtaking.mp4"))) as video:
        assert len(list(video.decode(video=0))) == 5 and video.streams.video[0].average_rate == 4


def test_a_stopped_video_job_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    options, add, calls = {"video": True, "every": 10}, DatasetWriter.add, iter(range(3))
    whole = generate("sim:2", tmp_path / "whole", video_pipeline(), **options)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(DatasetWriter, "add", lambda *given: (next(calls), add(*given)))
        generate("sim:2", tmp_path / "stopped", video_pipeline(), **options)
    stopped = generate("sim:2", tmp_path / "stopped", video_pipeline(), **options)
    files = [{p.relative_to(out): p.read_bytes() for p in out.rglob("*") if p.is_file()} for out in (whole, stopped)]
    assert files[0] == files[1] and len(list(stopped.glob("videos/*"))) == 2


def test_score_leaves_out_given_and_interpolated_frames_and_gives_history(tmp_path):
    source, head = simulate(tmp_path / "source", clips=1, frames=3), Oracle(interval=0.5)
    out = generate(source, tmp_path / "out", video_pipeline(), video=True, frame_rate=4, keep_first=True)
    details = json.loads((out / "magicbev.json").read_text())["samples"]
    assert [bool(each.get("interpolated")) for each in details] == [False, True, False, True, False]
    assert all(each["synthetic_lidar"] for each in details)  # the simulator's own sweeps keep their mark
    sweeps = [{path.read_bytes() for path in root.glob("samples/LIDAR_TOP/*")} for root in (source, out)]
    assert sweeps[0] < sweeps[1] and len(sweeps[0]) == 3
    result = score(out, tmp_path / "score", [head])
    assert result["protocol"]["samples"] == 2 and result["protocol"]["left_out"] == {"given": 1, "interpolated": 2}
    assert sum(state is not None for state in head.given) == 2 * 3
    assert (
        result["images"]["temporal consistency"]["reference"] > 0.5 > result["images"]["temporal consistency"]["value"]
    )
