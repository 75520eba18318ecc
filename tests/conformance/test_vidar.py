"""Our ViDAR against the original's outputs, loaded from a file in the published form."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from magicbev import InputError, Rig, Scene, load_head
from magicbev.heads.bevformer.shots import Motion, Shot
from magicbev.heads.uniad import UniAD
from magicbev.metrics import clouds
from magicbev.scene import Observation, Recording, frames, sensing
from magicbev.scene.perception import Beams
from tests.conformance.cases import Trace, block_images, pose, state_dict, uniform
from tests.conftest import DEVICE, shared

HOME = shared("conformance/vidar")
CASE = json.loads((HOME / "case.json").read_text())
EXPECTED = load_file(HOME / "expected.safetensors")
NOW, MOUNT, CAMERAS = CASE["current_frame"], pose(CASE["lidar"]), CASE["cameras"]
LENSES = [camera["camera_intrinsic"] for camera in CAMERAS.values()]
RIG = Rig(list(CAMERAS), LENSES, [pose(camera) for camera in CAMERAS.values()], CASE["image_size"], MOUNT)
POSES = [pose(frame["ego_pose"]["LIDAR_TOP"]) for frame in CASE["frames"]]
METRICS = {"chamfer_distance": "Chamfer", "l1_error": "L1", "absrel_error": "AbsRel"}


def noise(key, shape):
    return uniform(key, shape, CASE["input_seed"]).float()


class Step(Recording):
    def __init__(self, step):
        self.step = step

    def images(self):
        raise NotImplementedError

    def lidar(self):
        return EXPECTED[f"points.{self.step}"].numpy()


def returns(step):
    """The step's true points in its ego frame, and the beams towards them."""
    scene = Scene(rig=RIG, world_from_ego=POSES[NOW + step], recording=Step(step))
    points = sensing.returns(scene)[0]
    return points, Beams.towards(points, scene)


def observation(frame):
    images, record = block_images(CASE, frame), CASE["frames"][frame]
    exposures = np.stack([pose(record["ego_pose"][name]) for name in CAMERAS])
    can_bus = record["can"] | {"orientation": record["ego_pose"]["LIDAR_TOP"]["rotation"]}
    return Observation(images, RIG, POSES[frame], exposures, 1e6 * record["time"], can_bus=can_bus)


@pytest.fixture(scope="module")
def weights():
    return state_dict(HOME / CASE["weights"]["manifest"], CASE["weights"]["seed"])


@pytest.fixture(scope="module")
def head(weights, tmp_path_factory):
    torch.save({"state_dict": weights, "meta": {}}, path := tmp_path_factory.mktemp("vidar") / "3future.pth")
    head = load_head("vidar", path).continued(path, input_size=CASE["image_size"]).to(DEVICE)
    path.unlink()
    return head


def check_rays(cloud, step, depths, metrics):
    """The original measures in voxels, which are 2.4% taller than wide, and stretches both clouds by that."""
    cloud, truth = (frames.transform(np.linalg.inv(MOUNT), each) for each in (cloud, returns(step)[0]))
    stretch = np.linalg.norm(truth * [1, 1, 1.024], axis=1, keepdims=True) / np.linalg.norm(
        truth, axis=1, keepdims=True
    )
    same = np.abs(np.linalg.norm(cloud * stretch, axis=1) - EXPECTED[depths].numpy()) < 1e-3
    assert same[EXPECTED[depths.replace("depth", "depth_margin")] > 2e-3].all()
    ours = clouds.errors(cloud * stretch, truth * stretch, np.zeros(3))
    for theirs, name in METRICS.items():
        assert np.divide(*ours[name]) == pytest.approx(metrics[theirs], rel=1e-4 if same.all() else 0.02), name


def test_network(head):
    trace, state, layers = Trace(CASE["tensors"], EXPECTED, 5e-4), None, head.encoder.layers
    observations, inputs = [observation(frame) for frame in range(NOW + 1)], {}
    shots = [Shot.of(each, head.config) for each in observations]
    pairs = zip(shots, [shots[0], *shots], strict=False)
    trace.check("can_bus", np.array([Motion.of(now.ego, before.ego, "vidar").vector for now, before in pairs]))
    trace.check("lidar2img", np.array([[[*each, [0, 0, 0, 1]] for each in shot.pixel_from_bev] for shot in shots]))

    def keep(name, tensor):
        inputs.setdefault(name, []).append(tensor.to("cpu", copy=True))

    resnet = head.encoder.backbone.resnet
    trace.on(resnet, lambda call, given, out: keep("input", given[0]))
    for number in range(3):
        trace.on(resnet, lambda call, given, out, n=number: keep(f"backbone_c{n + 3}", out[n]))
    for number, output in enumerate(head.encoder.backbone.outputs):
        trace.on(output, lambda call, given, out, n=number: keep(f"fpn_{n}", out))
    trace.on(head.decoder.motion, lambda call, given, out: keep("future_motion", given[0]))
    trace.outputs(head.encoder, "frame{}.bev")
    trace.outputs(head.decoder, "future{}.bev", first=1)
    trace.inputs(layers[0].norms[0], "frame{}.layer0_temporal")
    trace.inputs(layers[0].norms[1], "frame{}.layer0_spatial")
    trace.inputs(layers[2].between, "frame{}.latent_in")
    trace.outputs(layers[2].between, "frame{}.latent_out")
    trace.on(layers[0], lambda call, given, out: trace.check(f"frame{call}.rotated_previous", given[1]["maps"][0]))
    for number, layer in enumerate(layers):
        trace.outputs(layer, f"frame{{}}.layer{number}")
    for number, layer in enumerate(head.decoder.layers):
        trace.outputs(layer, f"future{{}}.layer{number}", first=1)

    def check_occupancy(step, given, out):
        slots = out.view(200, 200, 16, 5).permute(3, 2, 0, 1)
        trace.check(f"occupancy.{step}", slots[3])

    trace.on(head.occupancy, check_occupancy)
    trace.on(head.encoder, lambda call, given, out: inputs.update(bev=[out]))
    observations[-1] = replace(observations[-1], beams=[returns(step)[1] for step in range(len(POSES) - NOW)])
    with trace:
        for each in observations:
            (prediction,), (state,) = head.predict([each], [state])
    trace.check("occupancy_slots.0", head._slots(inputs.pop("bev")[0]))
    for name, parts in inputs.items():
        trace.check(name, torch.cat(parts))
    for step, cloud in enumerate(prediction.clouds):
        check_rays(cloud, step, f"depth.{step}", CASE["metrics"][step])
    trace.assert_complete(but=("part.", "points.", "depth"))


@torch.no_grad()
def test_parts(head):
    trace = Trace(CASE["tensors"], EXPECTED, 5e-4)
    for name in (name for name in CASE["tensors"] if name.startswith("part.latent_")):
        side = int(name.rpartition("_")[2])
        trace.check(name, head.encoder.layers[2].between(noise(f"latent.{side}", (side**2, 256)).to(DEVICE)))
    trace.on(
        head.decoder.layers[0], lambda call, given, out: trace.check("part.decoder_reference", given[2]["references"])
    )
    with trace:
        bev = head.decoder(noise("decoder.previous", (40000, 256)).to(DEVICE), np.array(POSES[NOW : NOW + 2]), MOUNT)
    trace.check("part.decoder", bev)

    volume = head.volume(4 * noise("rays.occupancy", (16, 200, 200))[None] - 3)
    origin, points = torch.zeros(3), torch.tensor(frames.transform(np.linalg.inv(MOUNT), returns(0)[0])).float()
    directions = torch.nn.functional.normalize(points)
    cloud = frames.transform(MOUNT, (directions * volume.ranges(origin, directions)[:, None]).numpy())
    check_rays(cloud, 0, "part.depth", expected := CASE["part_rays"])
    assert volume.ray_losses(origin, points).mean() == pytest.approx(expected["ray_loss"], rel=1e-4)
    dense = volume.dense_loss(origin, points, along_returns=False, noise=False)
    assert dense == pytest.approx(expected["dense_loss_without_noise"], rel=1e-3)


def test_a_1future_file_is_an_encoder(weights, tmp_path):
    kept = {k: t for k, t in weights.items() if not k.startswith("future_pred_head") or "bev_pred_head.0" in k}
    meta = {"config": "ray_grid_step=4.0,\nlatent_render=dict(grid_step=1.0)"}
    torch.save({"state_dict": kept, "meta": meta}, path := tmp_path / "1future.pth")
    head = load_head("vidar", path).continued(path, input_size=(32, 64))
    with pytest.raises(InputError, match="cannot forecast"):
        head.predict([replace(observation(0), beams=[returns(0)[1], returns(1)[1]])])
    uniad = UniAD.over_encoder(str(path), forecasting=False)
    assert (uniad.config.latent_layer, uniad.config.latent_step) == (2, 2.0)
    torch.testing.assert_close(uniad.encoder.state_dict(), head.encoder.state_dict())
    path.unlink()
