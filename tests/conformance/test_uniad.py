"""Our UniAD against the original's outputs, loaded from files in the published form."""

import gzip
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from magicbev import InputError, Rig, load_head
from magicbev.heads.bevformer.shots import Ego, Motion, Shot
from magicbev.heads.uniad import UniAD, published
from magicbev.heads.uniad.planner import avoid_collisions
from magicbev.heads.uniad.smoother import smoothed
from magicbev.heads.uniad.tracker import State
from magicbev.metrics import grids, planning
from magicbev.scene import Observation, frames
from tests.conformance.cases import Trace, pose, state_dict, uniform
from tests.conftest import DEVICE, shared

HOME = shared("conformance/uniad")
CASE, PARTS = (json.loads((HOME / f"{name}.json").read_text()) for name in ("case", "parts"))
MOUNT = pose({key: CASE[f"lidar2ego_{key}"] for key in ("rotation", "translation")})
RIG = Rig(
    [camera["name"] for camera in CASE["cameras"]],
    [camera["intrinsic"] for camera in CASE["cameras"]],
    [pose({key: camera[f"cam2ego_{key}"] for key in ("rotation", "translation")}) for camera in CASE["cameras"]],
    CASE["image_size"],
    MOUNT,
)


def tolerance(name):
    part = name.partition(".")[2]
    if part.startswith(("image", "backbone", "neck", "bev")):
        return 1e-4
    return 3e-3 if part == "motion.anchor_ends" else 2e-4 if part.startswith("plan") else 1e-3


def observation(number):
    frame, (height, width) = CASE["frames"][number], CASE["image_size"]
    pixels = 0
    for name, block, scale in (("coarse", 20, 64), ("medium", 4, 32), ("fine", 1, 32)):
        values = uniform(f"image.{number}.{name}", (len(RIG), 3, height // block, width // block), CASE["input_seed"])
        pixels += (scale * (values + 1)).floor().repeat_interleave(block, 2).repeat_interleave(block, 3)
    images = [Image.fromarray(each) for each in pixels.flip(1).permute(0, 2, 3, 1).byte().numpy()]
    can_bus = dict(zip(("accel", "rotation_rate", "vel"), np.reshape(frame["can_bus"][7:16], (3, 3)), strict=True))
    can_bus["orientation"] = frame["ego2global_rotation"]
    world_from_ego = pose({key: frame[f"ego2global_{key}"] for key in ("rotation", "translation")})
    command = ("right", "left", "straight")[frame["command"]]
    return Observation(images, RIG, world_from_ego, None, 1e6 * frame["timestamp"], None, can_bus, command)


def load(folder, weights):
    torch.save({"state_dict": weights | {"bbox_size_fc.bias": torch.zeros(3)}, "meta": {}}, path := folder / "e2e.pth")
    anchors = list(load_file(HOME / "anchors.safetensors")["anchors"].numpy())
    (folder / published.ANCHORS).write_bytes(pickle.dumps({"K_mode": 6, "anchors_all": anchors}))
    head = load_head("uniad", path).continued(path, input_size=CASE["image_size"]).to(DEVICE)
    path.unlink()
    return head


@pytest.fixture(scope="module")
def weights():
    return state_dict(HOME / "manifest.tsv.gz", CASE["weight_seed"], HOME / "fixed.safetensors")


@pytest.fixture(scope="module")
def head(weights, tmp_path_factory):
    return load(tmp_path_factory.mktemp("uniad"), weights)


def their_codes(codes):
    return codes[:, [0, 1, 4, 3, 2, 5, 7, 6, 8, 9]] * codes.new_tensor([1] * 6 + [-1, -1, 1, 1])


def their_boxes(codes):
    x, y, width, length, z, height, sin, cos, *velocity = their_codes(codes).T
    return torch.stack([x, y, z, width.exp(), length.exp(), height.exp(), sin.atan2(cos), *velocity], dim=1)


def check_tracks(check, now):
    boxes, labels, carried = their_boxes(now.agents.codes), now.agents.logits.argmax(dim=1), now.state.carried
    for name, ego_name, tensor in (("boxes", "box", boxes), ("labels", "label", labels)):
        check(f"track.{name}", tensor[:-1])
        check(f"ego.{ego_name}", tensor[-1])
    check("track.ids", now.ids)
    check("track.scores", now.agents.scores[:-1])
    check("track.embeddings", now.agents.embeddings[:-1])
    check("ego.embedding", now.agents.embeddings[-1])
    check("track.next_ids", carried.ids if carried else [])
    check("track.next_queries", torch.cat([carried.position, carried.content], dim=1) if carried else [])


def watch_map(trace, mapper, check):
    def look(call, given, out):
        for name, tensor in {"memory": out.memory, "queries": out.tokens}.items():
            check(f"map.{name}", tensor)
        check("map.logits", out.logits[-1])
        check("map.boxes", out.boxes[-1])

    trace.on(mapper.encoder[0], lambda call, given, out: check("map.encoder0", out))
    trace.on(mapper, look)


def spy(monkeypatch, owner, name, look):
    """Call `look` with each call's arguments and its result."""
    original = getattr(owner, name)

    def spied(*given):
        look(given, result := original(*given))
        return result

    monkeypatch.setattr(owner, name, spied)


def test_three_frames(head, monkeypatch):
    expected, kept = load_file(HOME / "expected.safetensors"), {}
    trace = Trace(CASE["outputs"], expected, tolerance)

    def check(name, tensor):
        trace.check(f"{number}.{name}", tensor)

    def output(module, name, pick=lambda given, out: out):
        trace.on(module, lambda call, given, out: check(name, pick(given, out)))

    def gather(module, name, pick=lambda given, out: out):
        trace.on(module, lambda call, given, out: kept.setdefault(name, []).append(pick(given, out).clone()))

    def first(given, out):
        return given[0]

    encoder, tracker, motion, occupancy = head.encoder, head.tracker, head.motion, head.occupancy
    resnet = encoder.backbone.resnet
    gather(resnet, "image", first)
    for level in range(3):
        gather(resnet, f"backbone.{level}", lambda given, out, level=level: out[level])
    for level, layer in enumerate(encoder.backbone.outputs):
        gather(layer, f"neck.{level}")
    output(encoder.motion, "bev.can_bus", first)
    output(encoder.layers[0], "bev.query", first)
    output(encoder.layers[0], "bev.previous_rotated", lambda given, out: given[1]["maps"][0])
    output(encoder.layers[0].norms[0], "bev.layer0.temporal", first)
    output(encoder.layers[0].norms[1], "bev.layer0.spatial", first)
    output(encoder, "bev.cells_per_camera", lambda given, out: [len(cells) for cells, _ in given[0].sights])
    output(encoder, "bev")
    for layer in range(6):
        output(encoder.layers[layer], f"bev.layer{layer}")
        output(tracker.layers[layer], f"det.layer{layer}")
    output(tracker, "det.reference_in", lambda given, out: given[1].references.double().logit())
    output(tracker, "det.logits", lambda given, out: out[-1].logits)
    output(tracker, "det.codes", lambda given, out: their_codes(out[-1].codes))
    output(tracker, "det.past_traj", lambda given, out: out[-1].near_paths)
    output(tracker, "det.top_scores", lambda given, out: out[-1].scores.topk(300).values)
    spy(monkeypatch, tracker, "follow", lambda given, out: check("track.slot_ids", out[0].ids))
    spy(monkeypatch, head, "track", lambda given, out: check_tracks(check, out))

    def check_candidates(given, out):
        pairs, order = out[0].sort()
        check("map.top100", pairs)
        check("map.thing_masks", out[2][order])
        check("map.thing_scores", out[1].sort(descending=True).values)

    watch_map(trace, head.mapper, check)
    output(head.mapper.road_mask, "map.drivable_score", lambda given, out: out[0][-1])
    spy(monkeypatch, head.mapper, "candidates", check_candidates)
    spy(monkeypatch, head.mapper, "masks", lambda given, out: check("map.lanes", out[1]))

    gather(motion.fuse_out, "motion.layer")
    spy(monkeypatch, motion, "_goals", lambda given, out: kept.setdefault("motion.anchor_ends", [given[1]]))
    output(motion, "motion.track_pos", lambda given, out: out.position)
    output(motion, "motion.traj", lambda given, out: out.paths[-1])
    output(motion, "motion.log_probs", lambda given, out: out.log_chances[-1])
    output(occupancy.fuse, "occ.queries")
    output(occupancy.stem, "occ.resampled", first)
    output(occupancy.reduce, "occ.base_state")
    gather(occupancy.decoder[0], "occ.states", first)
    output(occupancy, "occ.logits", lambda given, out: out[0])
    output(head.planner.layers[0], "plan.query", first)
    output(head.planner.layers[0], "plan.memory", lambda given, out: given[2]["memory"])
    output(head.planner, "plan.raw")

    # At test time the original takes a first frame's motion from the world's origin. We start from rest unless told so.
    state = State(Ego(np.eye(4), MOUNT, 0, np.zeros(9), 1), None)
    with trace:
        for number, frame in enumerate(CASE["frames"]):
            shot = Shot.of(now := observation(number), head.config)
            np.testing.assert_allclose(shot.pixel_from_bev, np.array(CASE["lidar2img"])[:, :3], atol=1e-4)
            np.testing.assert_allclose(shot.ego.world_from_bev[:3, 3], frame["l2g_t"], atol=1e-3)
            check("bev.shift", Motion.of(shot.ego, state.ego, "bevformer").shift)
            (prediction,), (state,) = head.predict([now], [state])
            for layer, tokens in enumerate(kept.pop("motion.layer")):
                check(f"motion.layer{layer}", tokens)
            while kept:
                name, parts = kept.popitem()
                check(name, torch.cat(parts))
            check("map.drivable", prediction.map["drivable"])
            check("occ.mask", prediction.occupancy > 0)
            check("plan.final", frames.turn_level(np.linalg.inv(MOUNT), prediction.plan))
            if f"{number}.occ.instances" in expected:
                theirs = np.unpackbits(expected[f"{number}.occ.mask"]).astype(int).reshape(prediction.occupancy.shape)
                theirs[theirs > 0] = expected[f"{number}.occ.instances"]
                assert ((theirs != prediction.occupancy) & (theirs * prediction.occupancy > 0)).sum() <= 20
                trace.checked.add(f"{number}.occ.instances")
    trace.assert_complete()


def tracker_bev(number):
    def blocks(key):
        values = uniform(key, (1, 256, 10, 10), PARTS["tracker"]["input_seed"])
        return values.repeat_interleave(20, 2).repeat_interleave(20, 3)[0].flatten(1).T

    return (1.5 * blocks("bev") + 0.25 * blocks(f"bev.{number}")).float().contiguous().to(DEVICE)


def parts(prefix):
    listed = {name: stored for name, stored in PARTS["outputs"].items() if name.startswith(prefix)}
    return Trace(listed, load_file(HOME / "parts.safetensors"), 1e-3)


@torch.no_grad()
def test_tracker(head, monkeypatch):
    case, trace, state, scene = PARTS["tracker"], parts("tracker."), None, None
    config = head.config.model_copy(update={f"{name}_score": case[f"{name}_threshold"] for name in ("birth", "keep")})
    for owner in (head, head.tracker):
        monkeypatch.setattr(owner, "config", config)
    for number, frame in enumerate(case["frames"]):
        world_from_bev = frames.pose(frame["l2g_t"], np.transpose(frame["l2g_r_mat"]))
        ego = Ego(world_from_bev, np.eye(4), frame["timestamp"], np.zeros(9), 1)
        # The original goes on counting in a new scene.
        state = state if state is None or frame["scene"] == scene else replace(state, carried=None)
        now, scene = head.track(tracker_bev(number), ego, state), frame["scene"]
        check_tracks(lambda name, tensor, number=number: trace.check(f"tracker.{number}.{name}", tensor), now)
        state = now.state
    trace.assert_complete()


@torch.no_grad()
@pytest.mark.parametrize("levels", [4, 1])
def test_map(head, weights, levels, tmp_path):
    if levels == 1:
        header, *rows = (
            line.split("\t") for line in gzip.decompress((HOME / "manifest.tsv.gz").read_bytes()).decode().splitlines()
        )
        rows = [
            row
            for row in rows
            if row[0].startswith("seg_head") and row[0].split(".")[-2] in ("sampling_offsets", "attention_weights")
        ]
        for row in rows:
            count, *rest = row[1].split("x")
            row[1] = "x".join([str(int(count) // 4), *rest])
        (manifest := tmp_path / "manifest.tsv.gz").write_bytes(
            gzip.compress("\n".join(map("\t".join, [header, *rows])).encode())
        )
        head = load(tmp_path, weights | state_dict(manifest, CASE["weight_seed"]))
    with parts(f"map{levels}.") as trace:
        watch_map(trace, head.mapper, lambda name, tensor: trace.check(f"map{levels}.{name}", tensor))
        head.mapper(tracker_bev(0))
    trace.assert_complete()


def test_the_other_published_files(weights, tmp_path):
    torch.save({"state_dict": weights}, path := tmp_path / "model.pth")
    with pytest.raises(InputError, match=published.ANCHORS):
        load_head("uniad", path)

    torch.save({"state_dict": weights, "meta": {"mmdet3d_version": "1.0.0rc6"}}, newer := tmp_path / "newer.pth")
    with pytest.raises(InputError, match=r"UniAD 2\.0"):
        load_head("uniad", newer)

    later = ("motion_head", "occ_head", "planning_head")
    torch.save({"state_dict": {key: each for key, each in weights.items() if not key.startswith(later)}}, path)
    first_stage = load_head("uniad", path)
    with pytest.raises(InputError, match="first-stage"):
        first_stage.plan(observation(0))
    assert first_stage.continued(path, forecasting=True).planner

    bevformer = {key: each for key, each in weights.items() if key.startswith(("img_", "pts_bbox_head"))}
    bevformer["pts_bbox_head.query_embedding.weight"] = torch.zeros(900, 512)
    torch.save({"state_dict": bevformer}, path := tmp_path / "bevformer.pth")
    start = UniAD.over_encoder(str(path), forecasting=False)
    assert start.config.convention == "bevformer" and not start.config.accidents
    for part in ("encoder", "tracker.layers", "tracker.boxes"):
        torch.testing.assert_close(*(each.get_submodule(part).state_dict() for each in (start, first_stage)))
    for each in tmp_path.iterdir():
        each.unlink()


# The parts that need no weights.


def painted(rectangles, steps):
    result = np.zeros((steps, 200, 200), int)
    for time, top, bottom, left, right, value in rectangles:
        result[time, top:bottom, left:right] = value
    return result


@pytest.mark.parametrize("case", PARTS["collision_optimiser"], ids=lambda case: case["name"])
def test_collision_optimiser(case):
    plan = avoid_collisions(np.array(case["plan"]), painted(case["rectangles"], 5)[1:] > 0, truncate=True)
    np.testing.assert_allclose(plan, case["expected"], atol=2e-5)


@pytest.mark.parametrize("case", PARTS["smoother"], ids=lambda case: case["name"])
def test_smoother(case):
    true, found = (np.r_[b[:2], -b[6] - np.pi / 2, np.hypot(*b[7:])] for b in (case["true_box"], case["predicted_box"]))
    offsets = smoothed(true[:3], found, np.array(case["true_future"][: case["valid_steps"]]), from_origin=True)
    np.testing.assert_allclose(offsets, case["expected"], atol=2e-3)


@pytest.mark.parametrize("case", PARTS["planning_metric"])
def test_planning_metric(case):
    known = case["valid_steps"]
    steps = planning.steps(
        np.array(case["plan"]), np.array(case["truth"][:known]), painted(case["rectangles"], 6)[:known]
    )
    np.testing.assert_allclose(steps.l2, case["l2"], atol=1e-5)
    assert (steps.box_hits * ~steps.masked).tolist() == case["box_collision"]
    assert (steps.point_hits * ~steps.masked).tolist() == case["point_collision"]


def test_occupancy_metric():
    case = PARTS["occupancy_metric"]
    tally = grids.occupancy_tally(painted(case["prediction"], 5), painted(case["truth"], 5))
    for reach in ("near", "far"):
        assert np.divide(*tally[f"occupancy VPQ, {reach}"]) == pytest.approx(case[reach]["vpq"], abs=1e-6)
