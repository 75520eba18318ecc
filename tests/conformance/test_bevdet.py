"""Our BEVDet against the original's outputs, loaded from files in the published form."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from magicbev import Boxes, Rig, load_head
from magicbev.heads.bevdet import losses, model
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.decoding import decode
from magicbev.metrics.submission import submission_rows
from magicbev.scene import Observation, Prediction
from tests.conformance.cases import block_images, pose, state_dict, uniform
from tests.conftest import DEVICE, shared

HOME = shared("conformance/bevdet")
CASE = json.loads((HOME / "case.json").read_text())
MODELS = [name for name in CASE["tensors"] if name != "parts"]
NOW = CASE["current_frame"]
MAPS = {"heatmap": "heatmap", "reg": "offset", "height": "height", "dim": "size", "rot": "heading", "vel": "velocity"}
LOSSES = {"heatmap": "heatmap", "xy": "offset", "z": "height", "whl": "size", "yaw": "heading", "vel": "velocity"}


def noise(key, shape, seed=CASE["input_seed"]):
    return uniform(key, shape, seed).float()


def observation(frame):
    images, cameras = block_images(CASE, frame), CASE["cameras"]
    intrinsics = [camera["camera_intrinsic"] for camera in cameras.values()]
    rig = Rig(list(cameras), intrinsics, [pose(camera) for camera in cameras.values()], CASE["image_size"])
    poses = {name: pose(CASE["frames"][frame]["ego_pose"][name]) for name in cameras}
    return Observation(images, rig, poses["CAM_FRONT"], np.stack(list(poses.values())))


@pytest.fixture(scope="module", params=MODELS)
def published(request, tmp_path_factory):
    name, path = request.param, tmp_path_factory.mktemp("bevdet") / "published.pth"
    weights = state_dict(HOME / f"{name}.manifest.tsv.gz", CASE["weights_seed"], HOME / f"{name}.fixed.safetensors")
    torch.save({"state_dict": weights, "meta": {"epoch": 20, "best": np.float64(0.3)}}, path)
    yield name, load_head("bevdet", path).to(DEVICE)
    path.unlink()


def traced(head, observations, states, monkeypatch):
    """A prediction, and every tensor on the way to it under the case's names."""
    seen, pool, indices = {}, model.pool, type(head.config.frustum).indices

    def note(**tensors):
        for name, tensor in tensors.items():
            seen.setdefault(name, []).append(torch.as_tensor(tensor).to("cpu", copy=True))

    def spy_pool(depth, context, where):
        note(depth=depth, context=context, pooled=(pooled := pool(depth, context, where))[0])
        return pooled

    def spy_indices(frustum, matrices, device):
        note(points=frustum.points(torch.tensor(matrices)))
        return indices(frustum, matrices, device)

    hooks = {
        head.image_encoder: lambda _, given, out: note(input=given[0], image_features=out),
        head.image_encoder.neck: lambda _, given, out: note(backbone_c4=given[0], backbone_c5=given[1]),
        head.depth_net: lambda _, given, out: note(camera_vector=given[1]),
        head.bev_encoder: lambda _, given, out: note(bev=given[0][0], bev_encoded=out[0]),
        head.center_head: lambda _, given, out: note(**{f"head.{k}": out[ours][0] for k, ours in MAPS.items()}),
    }
    handles = [module.register_forward_hook(hook) for module, hook in hooks.items()]
    with monkeypatch.context() as patch:
        patch.setattr(model, "pool", spy_pool)
        patch.setattr(type(head.config.frustum), "indices", spy_indices)
        (prediction,), states = head.predict(observations, states)
    for handle in handles:
        handle.remove()
    tensors = {name: torch.stack(each) for name, each in seen.items()}
    if head.history:
        tensors["bev_current"], tensors["bev_previous"] = tensors["bev"][0].chunk(2)
    return prediction, states, tensors


def assert_same_boxes(prediction, expected, prefix, rows, world_from_ego):
    boxes, theirs = prediction.boxes, expected[f"{prefix}boxes"].double().numpy()
    bottoms = boxes.centers - boxes.sizes * [0, 0, 0.5]
    ours = np.column_stack([bottoms, boxes.sizes, boxes.yaws, boxes.velocities])
    # Near-equal scores may swap.
    apart = np.linalg.norm(theirs[:, None, :2] - ours[:, :2], axis=-1)
    order = (apart + (expected[f"{prefix}labels"].numpy()[:, None] != boxes.labels)).argmin(axis=1)
    assert sorted(order) == list(range(len(ours)))
    np.testing.assert_array_equal(boxes.labels[order], expected[f"{prefix}labels"])
    np.testing.assert_allclose(ours[order], theirs, atol=2e-3)
    np.testing.assert_allclose(prediction.scores[order], expected[f"{prefix}scores"], atol=2e-5)

    # The original submits each box's bottom for its centre. We do not, so lower ours to compare.
    lowered = Prediction(replace(boxes, centers=bottoms)[order], prediction.scores[order])
    for got, row in zip(submission_rows(lowered, "token", world_from_ego), rows, strict=True):
        assert (got["detection_name"], got["attribute_name"]) == (row["detection_name"], row["attribute_name"])
        assert abs(np.dot(got["rotation"], row["rotation"])) == pytest.approx(1, abs=1e-5)
        for key in ("translation", "size", "velocity"):
            np.testing.assert_allclose(got[key], row[key], atol=2e-3)


def test_network(published, monkeypatch):
    name, head = published
    expected, listed = load_file(HOME / f"{name}.expected.safetensors"), CASE["tensors"][name]
    now, states, got = observation(NOW), None, {}
    if head.history:
        _, states, earlier = traced(head, [observation(NOW - 1)], None, monkeypatch)
    prediction, _, got = traced(head, [now], states, monkeypatch)
    geometry = model.Geometry.of(now, head.config)
    geometries = [geometry, *(frame.geometry for frame in (states or [()])[0])]
    got["cam_to_key"] = torch.tensor(np.stack([each.key_from_camera(geometry) for each in geometries]))
    got["pooled_channel_sum"] = got["pooled"][-1].sum(dim=0)
    if head.history:
        for key in ("input", "image_features", "backbone_c4", "backbone_c5"):
            got[key] = torch.cat([got[key], earlier[key]])
        # The other modes start from the same image features.
        monkeypatch.setattr(head.image_encoder, "forward", lambda images: got["image_features"][0].to(DEVICE))
        got |= {f"first.{key}": tensor for key, tensor in traced(head, [now], None, monkeypatch)[2].items()}
        monkeypatch.setattr(head, "config", head.config.model_copy(update={"alignment": "warp"}))
        got |= {f"warp.{key}": tensor for key, tensor in traced(head, [now], states, monkeypatch)[2].items()}

    for key, stored in listed.items():
        if key not in ("boxes", "scores", "labels"):
            assert got[key].numel() == np.prod(stored["shape"]), key
            ours, atol = got[key].flatten()[:: stored["step"]].float(), 2e-5 if key == "depth" else 5e-4
            np.testing.assert_allclose(ours, expected[key].flatten(), atol=atol, rtol=0, err_msg=key)
    if "boxes" in listed:
        rows = json.loads((HOME / f"{name}.submission.json").read_text())
        assert_same_boxes(prediction, expected, "", rows, now.world_from_ego)


# The parts that need no network.

PARTS = load_file(HOME / "parts.safetensors")
PUBLISHED = BEVDetConfig(convention="bevdet")


def head_maps():
    def d(name, channels, side=128):
        return noise(f"decode.{name}", (channels, side, side), CASE["decode_seed"])

    coarse = d("coarse", 10, 32).repeat_interleave(4, 1).repeat_interleave(4, 2)
    return {
        "heatmap": 4 * coarse + 0.125 * d("heatmap", 10) - 4,
        "offset": 0.5 + 0.5 * d("reg", 2),
        "height": 11 * d("height", 1),
        "size": 0.75 + 0.75 * d("dim", 3),
        "heading": d("rot", 2),
        "velocity": 0.3 * d("vel", 2),
    }


def targets():
    order = PARTS["targets.labels"].argsort(stable=True)
    boxes = Boxes.from_array(PARTS["targets.boxes"][order], PARTS["targets.labels"][order], convention="ego")
    return losses.Targets.of([boxes], PUBLISHED)


def test_decoding():
    rows = json.loads((HOME / "decode.submission.json").read_text())
    world_from_ego = pose(CASE["frames"][NOW]["ego_pose"]["CAM_FRONT"])
    assert_same_boxes(Prediction(*decode(head_maps(), PUBLISHED)), PARTS, "decode.", rows, world_from_ego)


def test_targets():
    ours = targets()
    np.testing.assert_array_equal(ours.cells, PARTS["targets.cell"])
    np.testing.assert_allclose(ours.codes, PARTS["targets.code"], atol=5e-4)
    np.testing.assert_array_equal(np.flatnonzero(ours.heatmaps), PARTS["targets.heatmap_index"])
    np.testing.assert_allclose(ours.heatmaps[ours.heatmaps > 0], PARTS["targets.heatmap_value"], atol=1e-6)


def test_losses(published):
    name, head = published
    got = losses.detection_losses({key: each[None] for key, each in head_maps().items()}, targets(), head.config)
    if head.config.depth_weight:
        depth = (2 * noise("depth_loss.logits", (6, 118, 16, 44))).softmax(dim=1)
        hits = noise("depth_loss.hit", (6, 256, 704)) > 0.99
        nearest = losses.patch_depths((35 + 34.5 * noise("depth_loss.map", (6, 256, 704))) * hits, head.config)
        got["depth"] = losses.depth_loss(depth, nearest, head.config)
    expected = {LOSSES.get(key, key): value for key, value in CASE["losses"][name].items()}
    assert {key: loss.item() for key, loss in got.items()} == pytest.approx(expected, abs=5e-4)
