"""The quicker paths give the same results, and a GPU would not be made to wait. Nothing here is timed."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from magicbev import MagicBEVVideoPipeline, Rig, Scene, load_head
from magicbev.convolution import WideConv
from magicbev.data import simulator
from magicbev.data.nuscenes.reader import read_record
from magicbev.generator import denoiser
from magicbev.generator.loading import lay_out
from magicbev.heads.bevformer import convolution
from magicbev.heads.bevformer.shots import Shot
from magicbev.heads.layers import pooling
from magicbev.heads.layers.blocks import NORMS, ResidualBlock
from magicbev.heads.layers.folding import ResNet
from magicbev.heads.registry import head_class
from magicbev.heads.uniad.tracker import State
from magicbev.scene import Observation
from magicbev.workflows.generate import generate
from magicbev.workflows.train import train
from tests import tiny
from tests.conftest import ROOT
from tests.test_heads import VARIANTS

CAR = {"label": "car", "center": [12, 0]}
SCENES = [simulator.Drive(3, tiny.RIG).scene(step / 2) for step in range(2)]


def drawn(pipe, *clip, **options):
    return pipe(*clip, generator=torch.Generator().manual_seed(0), output_type="latent", **options)[0]


def rows_of_each_step(pipe):
    rows = []
    pipe.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [12, 6, 6] * 3 + [6]),
        ({"num_inference_steps": 4}, [12, 6, 12, 6]),
        ({"num_inference_steps": 1}, [12]),
        ({"guidance_scale": 1}, [6] * 10),
    ],
)
def test_fast_halves_the_steps_and_runs_the_unconditional_half_in_few(options, expected):
    rows = rows_of_each_step(pipe := tiny.pipeline(num_inference_steps=20))
    drawn(pipe, boxes=[CAR], fast=True, **options)
    assert rows == expected


@pytest.mark.parametrize("options", [{}, {"guess_mode": True}])
def test_its_other_steps_add_the_last_guidance_to_the_conditional_half(pipe, options):
    predictions, start = [], torch.randn(2, 6, 4, 6, 10)

    def note(pipe, index, timestep, tensors):
        predictions.append(tensors["noise_pred"])
        return {"latents": start}

    watch = {"callback_on_step_end": note, "callback_on_step_end_tensor_inputs": ["noise_pred"]}
    for own in ({"fast": True}, {"guidance_scale": 1}):
        drawn(pipe, prompt=["rain", "night"], boxes=[[CAR], []], num_inference_steps=3, **own, **watch, **options)
    guidance = torch.stack(predictions[:3]) - torch.stack(predictions[3:])
    assert guidance[0].std() > 1e-3
    torch.testing.assert_close(guidance[1:], guidance[:1].expand_as(guidance[1:]))


def test_a_dataset_records_that_it_is_fast(pipe, tmp_path):
    record = read_record(generate("sim:1", tmp_path, pipe, limit=1, fast=True))
    assert (record["fast"], record["steps"]) == (True, 1)


@pytest.mark.parametrize("size", [(4, 7), (1, 1), (14, 25), (28, 50), (33, 130), (2, 1100)])
@torch.no_grad()
def test_a_wide_convolution_is_the_plain_one(size):
    conv, features = torch.nn.Conv2d(256, 260, 3, padding=1), torch.randn(3, 256, *size)
    expected = conv(features)
    lay_out(conv)
    assert type(conv) is WideConv and not torch.equal(conv(features), expected)
    torch.testing.assert_close(conv(features), expected, atol=3e-5, rtol=0)


def test_both_ways_of_the_deformable_convolution_agree_forward_and_backward(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(convolution, "_CPU_NUMBERS", 1000)
    shapes = (2, 6, 5, 7), (2, 18, 5, 7), (2, 9, 5, 7), (4, 6, 3, 3), (4,)
    inputs = [(2 * torch.randn(shape)).requires_grad_() for shape in shapes]
    ours, theirs = (each(*inputs) for each in (convolution._by_readings, convolution._by_torchvision))
    results = [(each, *torch.autograd.grad(each.sin().sum(), inputs)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, atol=2e-2, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.parametrize("training", [False, True])
def test_folded_norms_give_torchvisions_features(name, training):
    torch.manual_seed(0)
    resnet, images = ResNet(name).double(), torch.randn(2, 3, 64, 64).double()
    resnet(images)  # so that the statistics are not the plain ones
    conv, norm, *rest = resnet.train(training).children()
    expected = torch.nn.Sequential(conv, norm, torch.nn.ReLU(), *rest)(images)
    torch.testing.assert_close(resnet(images)[-1], expected)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounter()
    torch.compiler.reset()


def test_compiled_blocks_agree_and_are_not_compiled_again_for_each_number_of_boxes(compiler):
    plain, compiled = (tiny.pipeline("magicdrive") for _ in range(2))
    compiled.compile(backend=compiler, fullgraph=True)
    counts = []
    for count in (2, 3, 5, 9):
        scene = Scene(boxes=[CAR | {"center": [12 + 6 * number, 0]} for number in range(count)])
        torch.testing.assert_close(drawn(compiled, scene=scene), drawn(plain, scene=scene))
        counts.append(compiler.frame_count)
    assert 0 < counts[0] < counts[1] == counts[3]


def test_a_compiled_recipe_trains_as_a_plain_one(compiler, tmp_path):
    def losses(name, *overrides):
        out = train(ROOT / "train/recipes/smoke.yaml", tmp_path / name, ["steps=2", *overrides]).parent
        return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    with torch.compiler.set_stance(force_backend=compiler):
        np.testing.assert_allclose(losses("compiled", "compile=true"), losses("plain"), rtol=1e-4)
    assert compiler.frame_count


class Traced:
    """As a CUDA graph does, a trace keeps the second call's operations and none of the Python around them."""

    replays = 0

    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *inputs):
        self.calls += 1
        if self.calls == 2:
            self.function = make_fx(lambda *inputs, plain=self.function: plain(*inputs))(*inputs)
        Traced.replays += self.calls > 2
        return self.function(*inputs)


@pytest.mark.parametrize("video", [False, True])
def test_a_recorded_step_holds_for_the_later_ones(video, monkeypatch):
    pipe = MagicBEVVideoPipeline.from_pretrained("builtin", device_map="cpu") if video else tiny.pipeline()
    front = Rig(tiny.RIG.names[:1], tiny.RIG.intrinsics[:1], tiny.RIG.ego_from_camera[:1], tiny.SIZE)
    clip = [[Scene(boxes=[CAR], rig=front)] * 2] * video
    expected = drawn(pipe, *clip, num_inference_steps=4)
    monkeypatch.setattr(type(pipe), "_replays", True)
    monkeypatch.setattr(denoiser, "Replayed", Traced)
    monkeypatch.setattr(Traced, "replays", 0)
    torch.testing.assert_close(drawn(pipe, *clip, num_inference_steps=4), expected)
    assert Traced.replays == (3 if video else 2)


class NoWaiting(TorchFunctionMode):
    """The meta device stands for a GPU. It raises on being read, and this on a copy to it that would block."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result, options = function(*arguments, **(options or {})), options or {}
        if isinstance(result, torch.Tensor) and result.is_meta and not options.get("non_blocking"):
            parts = [part for each in arguments for part in (each if isinstance(each, tuple) else [each])]
            on_host = any(isinstance(each, np.ndarray) or (getattr(each, "is_cpu", 0) and each.ndim) for each in parts)
            assert not on_host and function.__name__ not in ("tensor", "as_tensor", "new_tensor"), function
        return result


def run_uniad(head, observations):
    """All but the life cycle of the tracks, whose number the host has to know."""
    state, rows = None, torch.arange(3, device="meta")
    for observation in observations:
        shot = Shot.of(observation, head.config)
        bev = head.encoder(head.encoder.see(shot), state)
        slots, _ = head.tracker.slots(bev, shot.ego, state)
        agents, lines = head.tracker(bev, slots)[-1][rows], head.mapper(bev)
        state = State(shot.ego, bev, head.tracker.carry(slots[rows], agents))
    head.mapper.candidates(lines), head.mapper.road(lines)
    return head.occupancy(bev, agents, head.forecast(bev, agents, lines, "left", shot.ego)[0], rows)[0]


def run_bevdet(head, observations):
    before, now = head.see(observations)
    bevs = [head.lift(now, now.geometry, now.geometry), head.aligned(before, now.geometry)][: 1 + head.history]
    return head.center_head(head.bev_encoder(torch.cat(bevs, dim=1)))["heatmap"]


def run_vidar(head, observations):
    seen = [head.encoder.see(Shot.of(each, head.config)) for each in observations]
    return head.volumes(seen, np.array([each.world_from_ego for each in observations]))[-1]


def run_thinktwice(head, observations):
    situation, _ = head.situation(observations[1], head.situation(observations[0], None)[1])
    return head.stages([situation])[-1].waypoints


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_head_waits_for_a_gpu_within_its_networks(variant, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device
    name, config = VARIANTS[variant]
    head, observations = head_class(name)(**config).eval().to("meta"), [Observation.of(s, True) for s in SCENES]
    with torch.no_grad(), NoWaiting():
        assert globals()[f"run_{name}"](head, observations).is_meta


@pytest.mark.parametrize("wait", [lambda t: t.new_tensor([1]), lambda t: t[torch.arange(2)], lambda t: t.nonzero()])
def test_a_wait_is_noticed(wait):
    with NoWaiting(), pytest.raises((AssertionError, NotImplementedError)):
        wait(torch.ones(3, device="meta"))


def test_pooling_every_point_as_a_gpu_does_gives_the_same_bev(monkeypatch):
    head = load_head("bevdet")
    (frame,) = head.see([Observation.of(SCENES[0])])
    expected = head.lift(frame, frame.geometry, frame.geometry)
    monkeypatch.setattr(pooling, "_inside", pooling._all)
    monkeypatch.setattr(pooling, "_indices", pooling._indices.__wrapped__)
    assert expected.std() > 0.01
    torch.testing.assert_close(head.lift(frame, frame.geometry, frame.geometry), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inputs", [4, 8])
def test_a_narrow_block_that_strides_has_true_gradients(inputs):
    torch.manual_seed(0)
    block = ResidualBlock(inputs, 16, NORMS["batch"], 2, 1).to(memory_format=torch.channels_last)
    features = torch.randn(32, inputs, 32, 32).contiguous(memory_format=torch.channels_last)
    single, double = (
        torch.autograd.grad(block.to(dtype)(features.to(dtype)).square().mean(), block.shortcut.weight)[0]
        for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(single, double.float(), atol=1e-5, rtol=1e-3)
