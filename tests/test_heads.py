"""The Head contract, for every bundled head; then what is BEVDet's own."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision

from magicbev import Boxes, InputError, Rig, load_head
from magicbev.data import simulator
from magicbev.heads import Example, HeadInfo
from magicbev.heads.bevdet import BEVDet, losses, views
from magicbev.heads.bevdet.config import Augmentation
from magicbev.heads.layers.pooling import Frustum, pool
from magicbev.heads.registry import BUNDLED, head_class
from magicbev.scene import Observation, sensing
from magicbev.scene.perception import Beams
from magicbev.scene.scene import Pictures

SMALL = {
    "input_size": (48, 80),
    "backbone": "small",
    "small_widths": (8, 16, 16),
    "neck_width": 16,
    "depths": (1, 40, 2),
    "cell": 3.2,
    "bev_width": 16,
    "encoder_widths": (16, 16, 16),
    "encoder_blocks": (1, 1, 1),
    "decoder_widths": (16, 16),
    "head_width": 16,
    "min_score": 0.0,
}
FULL = SMALL | {"history": 1, "segmentation": True, "depth_weight": 1}
ENCODER = {"cells": 16, "width": 16, "heads": 2, "layers": 2, "image_points": 4, "history": 1, "dropout": 0}
LIFTING, RESNET = ENCODER | {"bevdet": SMALL}, ENCODER | {"backbone": "resnet50", "input_size": (30, 50)}
UNIAD = {
    **dict.fromkeys(("track_layers", "map_layers", "motion_layers"), 2),
    "track_queries": 30,
    "map_queries": 8,
    "mask_layers": (1, 1),
    "occupancy_cells": 16,
    "plan_layers": 1,
    "birth_score": 0,
    "keep_score": 0,
    "least_overlaps": (0, 0),
}
VIDAR = {"latent_layer": 0, "latent_groups": 4, "decoder_layers": 1, "heights": 4, "most_rays": 200}
THINKTWICE = {
    "bevdet": SMALL | {"depth_weight": 1},
    "cells": 16,
    "cell": 3.2,
    "lidar_slices": 2,
    "encoder_widths": (16, 16, 16),
    "bev_width": 8,
    "width": 16,
    "heads": 2,
    "layers": 2,
    "look_heights": (0.5,),
    "look_points": 2,
}
VARIANTS = {
    "thinktwice": ("thinktwice", THINKTWICE),
    "uniad": ("uniad", LIFTING | UNIAD | {"proposals": True, "velocity_prior": True, "smooth_targets": False}),
    "uniad-published": ("uniad", LIFTING | UNIAD | {"convention": "bevformer", "accidents": True, "map_levels": 4}),
    "vidar": ("vidar", LIFTING | VIDAR | {"slots": 1, "movers": True, "moving_rays": 20}),
    "vidar-published": ("vidar", RESNET | VIDAR | {"convention": "vidar"}),
    "bevdet": ("bevdet", SMALL),
    "bevdet-4d": (
        "bevdet",
        FULL | {"norm": "instance", "slim": True, "compress_bev": True, "horizon_input": True, "neck": "fpn_lss"},
    ),
    "bevdet-4d-depth": ("bevdet", FULL | {"depth_net": "camera_aware", "alignment": "warp"}),
}


@pytest.fixture(scope="module")
def scenes():
    """Two frames of one clip, and one of another with fewer cameras, rendered once."""
    rig = Rig.nuscenes().cropped((48, 80))
    front = Rig(rig.names[:3], rig.intrinsics[:3], rig.ego_from_camera[:3], (48, 80))
    moments = simulator.Drive(3, rig).scene(0), simulator.Drive(3, rig).scene(0.5), simulator.Drive(5, front).scene(0)
    return [replace(scene, recording=Pictures(scene.images(), scene.recording)) for scene in moments]


def observed(scene):
    beams = Beams.towards(sensing.returns(scene)[0][::50], scene)
    return Observation.of(scene, beams=[beams, beams])


def gist(prediction):
    if prediction.clouds:
        return np.ravel(prediction.clouds)
    if prediction.boxes is None:
        return 100 * np.r_[prediction.plan, prediction.controls].ravel()
    return np.r_[
        100 * prediction.scores[:5], prediction.boxes.centers[0], [] if prediction.plan is None else prediction.plan[-1]
    ]


def assert_alike(first, second):
    np.testing.assert_allclose(gist(first), gist(second), atol=1e-3)


def test_every_bundled_head_is_covered():
    assert {name for name, _ in VARIANTS.values()} == BUNDLED.keys()


@pytest.mark.parametrize("variant", VARIANTS)
class TestContract:
    @pytest.fixture
    def head(self, variant):
        torch.manual_seed(0)
        name, config = VARIANTS[variant]
        return head_class(name)(**config).eval()

    def test_save_and_load(self, head, variant, scenes, tmp_path):
        head.info = HeadInfo(imagery="simulator", trained_on="nothing")
        head.save_pretrained(tmp_path)
        loaded, observations = load_head(VARIANTS[variant][0], tmp_path), [observed(scenes[0])]
        assert (loaded.info, loaded.config) == (head.info, head.config) and "nothing" in (
            tmp_path / "README.md"
        ).read_text()
        assert_alike(loaded.predict(observations)[0][0], head.predict(observations)[0][0])

    def test_no_boxes_still_reaches_every_weight(self, head, scenes):
        total = sum(head.train().loss([Example(replace(scenes[0], boxes=Boxes()))]).values())
        total.backward()
        assert total.isfinite() and all(weight.grad.isfinite().all() for weight in head.parameters())

    def test_a_prediction_does_not_depend_on_its_batch(self, head, scenes):
        earlier, now, other = map(observed, scenes)
        (state,) = head.predict([earlier])[1]
        together = head.predict([other, now], [None, state])[0]
        assert_alike(together[0], head.predict([other])[0][0])
        assert_alike(together[1], head.predict([now], [state])[0][0])
        alone, after = (gist(head.predict([now], states)[0][0]) for states in (None, [state]))
        assert np.array_equal(alone, after) != bool(head.history)

    def test_training_sees_the_maps_that_predicting_does(self, head, scenes):
        (earlier, now, other), seen = scenes, []
        earlier, now = (replace(each, can_bus={"vel": [5, 0, 0]}) for each in (earlier, now))
        if head.takes_lidar:
            head._reader.config = head.config.model_copy(update={"lidar_share": 0})
        encoder = head.encoder.fuse if head.needs_route else head.encoder if head.future else head.bev_encoder
        encoder.register_forward_hook(lambda _, given, bev: seen.append(bev))
        head.predict([observed(other), observed(now)], [None, *head.predict([observed(earlier)])[1]])
        predicted = seen[-1]
        head.loss([Example(other), Example(now, [earlier])])
        torch.testing.assert_close(seen[-1], predicted, atol=1e-4, rtol=0)

    def test_saturated_logits_under_autocast(self, head, scenes):
        for weight in head.parameters():
            weight.data *= 30 if weight.ndim == 1 else 1
        with torch.autocast("cpu", torch.bfloat16):
            examples = Example(scenes[1], [scenes[0]], np.random.default_rng(0)), Example(scenes[0], future=[scenes[1]])
            parts = head.train().loss([*examples, Example(scenes[2])])
        sum(parts.values()).backward()
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in parts.values())
        assert all(weight.grad.isfinite().all() for weight in head.parameters())

    def test_one_batch_can_be_overfitted(self, head, scenes):
        (assert_every_loss_falls if head.future else assert_boxes_are_learned)(head, scenes)


def assert_boxes_are_learned(head, scenes):
    optimizer, scene = torch.optim.Adam(head.train().parameters(), 4e-3), scenes[2]
    scene = replace(scene, recording=Pictures(scene.images()))
    for _ in range(100):
        optimizer.zero_grad()
        sum(head.loss([Example(scene)]).values()).backward()
        optimizer.step()
    best = head.eval().predict([Observation.of(scene)])[0][0].boxes[:3]
    apart = np.linalg.norm(best.centers[:, None] - scene.boxes.centers, axis=-1)
    assert (apart + 99 * (best.labels[:, None] != scene.boxes.labels)).min(axis=1).max() < 2


def assert_every_loss_falls(head, scenes):
    """Over fixed image features, which are most of the cost."""
    batch = head.collate([Example(scenes[0], future=[scenes[1]])])
    if not head.needs_route:
        with torch.no_grad():
            features = head.encoder.backbone(batch[0].shots[0], head.device)
        head.encoder.backbone.forward = lambda *_: features
    optimizer = torch.optim.Adam(head.train().parameters(), 3e-3)
    history = []
    for _ in range(150):
        optimizer.zero_grad()
        sum((losses := head.loss(batch)).values()).backward()
        optimizer.step()
        history.append({name: loss.item() for name, loss in losses.items()})
    for name in sorted(losses.keys() - {"collision"}):
        if not (series := [each[name] for each in history if each[name]]):
            assert name.endswith("value"), name  # which needs all 3 s of the future
            continue
        # Motion is learned of the agents found so far, which at first is the ego car alone.
        first = max(series) if name in ("motion", "forced") else series[0]
        assert np.mean(series[-5:]) < first - 0.15 * abs(first), name


def test_pooling_equals_the_full_product_forward_and_backward():
    torch.manual_seed(0)
    frustum, rig = Frustum((48, 80), (6, 10), (1, 20, 1), 16, 2, (-1, 3)), Rig.nuscenes().cropped((48, 80))
    matrices = np.concatenate(
        [rig.ego_from_camera[:, :3, :3] @ np.linalg.inv(rig.intrinsics), rig.ego_from_camera[:, :3, 3:]], 2
    )
    depth, context = torch.rand(6, 19, 6, 10, requires_grad=True), torch.randn(6, 5, 6, 10, requires_grad=True)
    x, y, z = frustum.points(torch.tensor(matrices)).unbind(-1)
    inside = (x.abs() < 16) & (y.abs() < 16) & (z >= -1) & (z < 3)
    cells = ((y + 16) // 2 * 16 + (x + 16) // 2)[inside].long()
    product = (depth[..., None] * context.permute(0, 2, 3, 1)[:, None])[inside]
    expected = torch.zeros(256, 5).index_add(0, cells, product).T.view(5, 16, 16)

    indices = frustum.indices(matrices, torch.device("cpu"))
    got, slope = pool(depth, context, indices)[0], torch.randn(5, 16, 16)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (depth, context), slope) for each in (got, expected)))
    assert frustum.indices(matrices.copy(), torch.device("cpu")) is indices


@pytest.mark.parametrize("seed", range(3))
def test_augmented_pixels_points_and_labels_stay_together(seed):
    """A white spot at a box's centre is lifted, at its true depth, to the centre of the augmented box."""
    rng, head, rig = np.random.default_rng(seed), BEVDet(**SMALL | {"input_size": (128, 256)}), Rig.nuscenes()
    boxes = Boxes([[15, 1, 0.8]], [[4, 2, 1.6]], [0.5], ["car"], velocities=[[np.cos(0.5), np.sin(0.5)]])
    u, v, depth = rig.project(boxes.centers)[1, 0]
    images = [views.Image.new("RGB", (1600, 900)) for _ in range(6)]
    images[1].paste("white", [round(each) for each in (u / depth - 15, v / depth - 15, u / depth + 15, v / depth + 15)])
    changes, change = views.image_changes(rng, 6, (128, 256), Augmentation()), views.bev_change(rng, Augmentation())

    observation = Observation(images, rig)
    geometry = views.Geometry.of(observation, head.config, changes)
    brightness = views.input_pixels(observation, head.config, changes)[1, ..., 0].astype(float)
    brightness -= brightness.min()
    row, column = (np.indices(brightness.shape) * brightness).sum(axis=(1, 2)) / brightness.sum() + 0.5
    lifted = geometry.key_from_pixel(geometry.key_from_camera(geometry), change)[1] @ [
        column * depth,
        row * depth,
        depth,
        1,
    ]
    moved = losses.changed(boxes, change)
    np.testing.assert_allclose(lifted, moved.centers[0], atol=0.02)
    assert np.arctan2(*moved.velocities[0, ::-1]) == pytest.approx(moved.yaws[0])
    assert geometry.depth_map(boxes.centers, (128, 256))[1, int(row), int(column)] == pytest.approx(depth)


def test_segmentation_targets_follow_augmentation_and_come_back(scenes):
    head, scene = BEVDet(**FULL | {"cell": 0.8}), scenes[0]
    plain, flipped = (losses.segmentation_target(scene, np.diag([sign, 1, 1]), head.config) for sign in (1, -1))
    assert np.abs(plain[:, :, ::-1] - flipped).mean() < 0.01 < np.abs(plain - flipped).mean()
    road, truth = head._masks(torch.tensor(plain).logit(1e-3))["road"], scene.bev_map.rasterize()[0] > 0
    assert (road & truth).sum() / (road | truth).sum() > 0.93


@pytest.mark.parametrize(("backbone", "neck"), [("resnet18", "fpn"), ("swin_t", "fpn_lss")])
def test_imagenet_backbones(backbone, neck, scenes, monkeypatch):
    imagenet = torchvision.models.get_model(backbone).state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: imagenet)
    head = BEVDet(**SMALL | {"backbone": backbone, "neck": neck}).eval()
    head.load_imagenet()
    assert torch.equal(next(head.image_encoder.backbone.parameters()), next(iter(imagenet.values())))
    assert head.see([Observation.of(scenes[0])])[0].features.shape == (6, 16, 3, 5)


def test_a_hub_round_trip(fake_hub):
    head = BEVDet(**SMALL)
    head.push_to_hub("me/head")
    torch.testing.assert_close(load_head("bevdet", "me/head").state_dict(), head.state_dict())


def test_what_is_not_a_head(tiny_model, tmp_path):
    torch.save({"state_dict": {"pts_bbox_head.task_heads.1.reg.1.bias": torch.zeros(2)}}, tmp_path / "old.pth")
    torch.save({"weight": torch.zeros(2)}, tmp_path / "other.pth")
    torch.save({"meta": shutil.rmtree}, tmp_path / "code.pth")
    for arguments, message in [
        (["bevdett"], "Did you mean 'bevdet'"),
        (["no_such_module:Head"], "Cannot import"),
        (["json:JSONDecoder"], "derives from"),
        (["bevdet", tiny_model / "unet"], "not a BEVDet"),
        (["bevdet", tmp_path / "old.pth"], "dev2.0"),
        (["bevdet", tmp_path / "other.pth"], "not one of BEVDet's"),
        (["bevdet", tmp_path / "code.pth"], "could run code"),
        (["bevdet", tmp_path / "missing.pth"], "Cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            load_head(*arguments)


def test_images_must_be_the_rigs(scenes):
    with pytest.raises(InputError, match=r"rig\.cropped"):
        Observation(scenes[0].images(), Rig.nuscenes())
    with pytest.raises(InputError, match="needs LiDAR"):
        Observation.of(replace(scenes[0], recording=Pictures(scenes[0].images())), lidar=True)
