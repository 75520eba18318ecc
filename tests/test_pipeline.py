import logging
from collections import Counter
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.models.attention_dispatch import AttentionBackendName
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from magicbev import InputError, MagicBEVPipeline, Rig, Scene
from magicbev.generator import attention, inputs
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.conventions import LayoutFormat
from magicbev.generator.layout import Layout
from magicbev.generator.sampling import Stepper
from magicbev.generator.unet import MultiViewUNet
from tests import tiny
from tests.test_rig import rig_of

CAR = [{"label": "car", "center": [12.0, 0.0, 0.8], "size": [4.5, 1.9, 1.6], "yaw": 0.0}]
CROWD = [{"label": "pedestrian", "center": [9, y]} for y in range(-3, 4)]


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def draw(pipe, prompt="rain", bev_map=None, boxes=CAR, **options):
    return pipe(prompt, bev_map, boxes, **{"generator": seeded(0)[0], "output_type": "latent"} | options).images


def same(a, b):
    return torch.allclose(a, b, atol=1e-4)


def test_output_types(pipe):
    array, tensor, images = (draw(pipe, output_type=kind) for kind in ("np", "pt", "pil"))
    assert array.shape == (1, 6, *tiny.SIZE, 3) and 0 <= array.min() < array.max() <= 1
    np.testing.assert_array_equal(tensor.permute(0, 1, 3, 4, 2), array)
    np.testing.assert_allclose(np.array(images[0][1]) / 255, array[0, 1], atol=0.002)
    assert pipe("rain", return_dict=False)[1] == ["rain"]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "fog"},
        {"bev_map": "curve"},
        {"boxes": []},
        {"negative_prompt": "sun"},
        {"guidance_scale": 1},
        {"num_inference_steps": 3},
        {"controlnet_conditioning_scale": 0.5},
        {"guess_mode": True},
        {"null_camera": True},
        {"zero_map_guidance": True},
        {"generator": seeded(1)},
        {"rig": rig_of(70, 10, -50, -110, -170, 130)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_input_has_an_effect(pipe, change):
    changed = draw(pipe, **change)
    assert changed.isfinite().all() and not same(changed, draw(pipe))


@pytest.mark.parametrize("convention", ["ego", "magicdrive"])
@pytest.mark.parametrize("neighbours", ["add", "concat", "self"])
def test_a_scene_does_not_depend_on_its_batch(convention, neighbours):
    pipe = tiny.pipeline(convention, neighbours=neighbours)
    columns = ["rain", "fog", "sun"], ["curve", None, "crossroads"], [CAR, CROWD, []]
    rigs = [Rig.nuscenes(), Rig.nuscenes(), rig_of(0, 30, 60, 90, 120, -120)]
    together = draw(pipe, *columns, rig=rigs, generator=seeded(0, 1, 2))
    for index, arguments in enumerate(zip(*columns, strict=True)):
        assert same(together[index], draw(pipe, *arguments, rig=rigs[index], generator=seeded(index))[0])


def test_several_images_a_prompt(pipe):
    out = pipe(["rain", "fog"], None, CAR, num_images_per_prompt=2, generator=seeded(0, 1, 2, 3), output_type="latent")
    assert out.prompts == ["rain", "rain", "fog", "fog"]
    assert same(out.images[2], draw(pipe, "fog", generator=seeded(2))[0])


def test_equivalent_ways_to_ask(pipe):
    expected, scene = draw(pipe), Scene("rain", boxes=CAR)
    noise = pipe.prepare_latents(1, 6, seeded(0), None)
    embeds = {"prompt_embeds": pipe.encode_prompt(["rain"]), "negative_prompt_embeds": pipe.encode_prompt([""])}
    assert same(expected, draw(pipe, None, None, None, scene=scene))
    assert same(expected, draw(pipe, "rain", None, None, scene=[replace(scene, prompt="other")]))
    assert same(expected, draw(pipe, boxes=scene.boxes, generator=None, latents=noise))
    assert same(expected, draw(pipe, None, **embeds))
    assert same(expected, draw(pipe, boxes=None, layout=pipe.layout_format.layout(scene)))


def test_a_stack_of_rasters_is_a_batch(pipe):
    assert len(draw(pipe, bev_map=torch.zeros(2, 8, 200, 200))) == 2


def test_the_default_map_is_mentioned_once(pipe, caplog):
    inputs._mention_default_map.cache_clear()
    with caplog.at_level(logging.INFO, "magicbev"):
        assert same(draw(pipe), draw(pipe, bev_map="straight")) and len(draw(pipe)) == 1
    assert caplog.text.count("plain straight road") == 1


@pytest.mark.parametrize("neighbours", ["add", "concat"])
def test_views_that_do_not_meet_do_not_mix(neighbours):
    pipe, noise = tiny.pipeline(neighbours=neighbours), torch.randn(1, 3, 4, 6, 10)
    other = noise * torch.tensor([-1, 1, 1])[:, None, None, None]
    first, second = (draw(pipe, rig=rig_of(0, 50, 180), latents=each)[0] for each in (noise, other))
    assert same(first[2], second[2]) and not same(first[1], second[1])
    assert draw(pipe, rig=rig_of(0)).isfinite().all()


@pytest.mark.parametrize(
    "name",
    ["DDIM", "DDPM", "DPMSolverMultistep", "EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "PNDM", "LCM"],
)
def test_any_scheduler(pipe, name):
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config, skip_prk_steps=True)
    together = draw(pipe, ["fog", "rain"], generator=seeded(1, 0), eta=0.5)
    assert together.isfinite().all() and torch.allclose(together[1], draw(pipe, eta=0.5)[0], atol=1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"solver_order": 3}, {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}]
)
def test_tabulated_steps_equal_the_schedulers(settings):
    torch.manual_seed(0)
    stock, ours = (diffusers.UniPCMultistepScheduler(**tiny.SD_SCHEDULE, **settings) for _ in range(2))
    stock.set_timesteps(7)
    stepper = Stepper(ours, 7, torch.device("cpu"))
    for index, timestep in enumerate(stock.timesteps):
        prediction, sample = torch.randn(2, 1, 2, 3, 4, 5)
        expected = stock.step(prediction, timestep, sample)[0]
        torch.testing.assert_close(stepper.step(index, prediction, sample), expected, atol=1e-4, rtol=1e-5)


def test_given_views_come_back(pipe):
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=False)
    given = torch.randn(1, 6, 4, 6, 10)
    result = draw(pipe, given_latents=given, given_views=[[1]], renoise_given=False)
    assert same(result[0, 1], given[0, 1]) and not same(result[0, 2], draw(pipe)[0, 2])


def test_a_callback_may_change_latents_and_interrupt(pipe):
    seen = []

    def callback(pipe, index, timestep, tensors):
        seen.append((index, sorted(tensors)))
        pipe._interrupt = index == 1
        return {"latents": tensors["latents"] * 0}

    assert not draw(pipe, num_inference_steps=5, callback_on_step_end=callback).any()
    assert seen == [(0, ["latents"]), (1, ["latents"])]


@pytest.mark.parametrize("offload", [cpu_offload, cpu_offload_with_hook])
def test_offload_hooks_change_nothing(pipe, offload):
    """These are what `enable_sequential_cpu_offload` and `enable_model_cpu_offload` attach."""
    expected = draw(pipe, output_type="pt")
    for model in (pipe.text_encoder, pipe.controlnet, pipe.unet, pipe.vae):
        offload(model, torch.device("cpu"))
    assert same(draw(pipe, output_type="pt"), expected)


def test_a_loaded_pipeline_folds_its_upsampling_and_draws_the_same(pipe, tiny_model):
    loaded = MagicBEVPipeline.from_pretrained(tiny_model, device_map="cpu")
    results, flops = [], []
    for each in (pipe, loaded):
        with FlopCounterMode(display=False) as counter:
            results.append(draw(each))
        flops.append(counter.get_total_flops())
    cpu_offload(loaded.unet, torch.device("cpu"))
    np.testing.assert_allclose([results[1], draw(loaded)], [results[0]] * 2, atol=1e-4)
    assert flops[1] < flops[0] and loaded.unet.state_dict().keys() == pipe.unet.state_dict().keys()


def test_memory_switches_keep_the_neighbour_attention(pipe):
    expected = draw(pipe)
    pipe.enable_attention_slicing()
    pipe.unet.fuse_qkv_projections()
    pipe.unet.set_attn_processor(pipe.unet.attn_processors)
    pipe.set_attention_backend("_native_math")
    assert same(draw(pipe), expected)


def test_every_attention_takes_the_chosen_backend(pipe, monkeypatch):
    backends, dispatch = set(), attention.dispatch_attention_fn

    def spy(*tensors, backend, attn_mask):
        backends.add(backend)
        assert attn_mask is None or (attn_mask.is_floating_point() and attn_mask.stride(0) % 8 == 0)  # for xformers
        return dispatch(*tensors, attn_mask=attn_mask)

    monkeypatch.setattr(attention, "dispatch_attention_fn", spy)
    pipe.set_attention_backend("_native_math")
    draw(pipe)
    assert backends == {AttentionBackendName._NATIVE_MATH}
    monkeypatch.setattr("magicbev.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[xformers\]"):
        pipe.set_attention_backend("xformers")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_close(dtype):
    pipe, noise = tiny.pipeline("magicdrive"), torch.randn(1, 6, 4, 6, 10)
    expected = draw(pipe, latents=noise)
    assert (draw(pipe.to(dtype=dtype, silence_dtype_warnings=True), latents=noise) - expected).abs().mean() < 0.03


def test_published_weights_see_cameras_rounded_to_float16():
    def tokens(convention, focal, dtype=torch.float32):
        cameras = torch.ones(1, 1, 3, 7)
        cameras[..., 0, 0] = focal
        return tiny.pipeline(convention).controlnet.camera_encoder.to(dtype)(cameras, torch.tensor([False]))

    assert torch.equal(tokens("magicdrive", 1266.42), tokens("magicdrive", 1266.0))
    assert not torch.equal(tokens("ego", 1266.42), tokens("ego", 1266.0))
    # Through bfloat16, 1266 and 1264 would be one number.
    assert not torch.equal(tokens("magicdrive", 1266.0, torch.bfloat16), tokens("magicdrive", 1264.0, torch.bfloat16))


def test_a_new_geometry_input_changes_nothing():
    plain = tiny.pipeline(geometry=False)
    expected, weights = draw(plain), plain.controlnet.state_dict()
    plain.controlnet = BevControlNet.from_config(dict(plain.controlnet.config), geometry_channels=[8])
    added = plain.controlnet.load_state_dict(weights, strict=False).missing_keys
    assert added and all(key.startswith("geometry_encoder") for key in added) and same(draw(plain), expected)


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **(options or {}))


def test_a_step_neither_waits_for_the_host_nor_grows_with_the_boxes(pipe):
    def last_step(boxes):
        marks = []
        with _Operations() as seen:
            draw(
                pipe,
                boxes=boxes,
                num_inference_steps=3,
                callback_on_step_end=lambda *_: marks.append(seen.counts.copy()),
            )
        return marks[2] - marks[1]

    step = last_step(CAR)
    assert step["convolution"] and step == last_step(CROWD)
    assert not step.keys() & {
        "_local_scalar_dense",
        "item",
        "nonzero",
        "_linalg_check_errors",
        "lift_fresh",
        "is_nonzero",
    }


@torch.no_grad()
def test_a_guided_step_at_the_published_size_costs_at_most_4650_gflop():
    layout = LayoutFormat("magicdrive", 200, (224, 400), 1.0, None).layout(Scene(boxes=CAR)).padded(30)
    with torch.device("meta"):
        unet, controlnet = MultiViewUNet(), BevControlNet(convention="magicdrive")
        text, sample, timestep = torch.empty(2, 77, 768), torch.empty(12, 4, 28, 50), torch.tensor(5)
    conditioning = controlnet.encode(Layout.join([layout.unconditional(), layout]), text)
    unet(sample, timestep, conditioning.context, controlnet(sample, timestep, conditioning))
    with FlopCounterMode(display=False) as counter:
        unet(sample, timestep, conditioning.context, controlnet(sample, timestep, conditioning))
    print(counter.get_total_flops())
    assert 4000e9 < counter.get_total_flops() <= 4650e9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ["a", "b"], "boxes": [CAR] * 3}, "2 for prompt, 3 for boxes"),
        ({"prompt": []}, "0 for prompt"),
        ({"prompt": Scene()}, "scene="),
        ({"prompt": 5}, "must be text"),
        ({"scene": "scene.yaml"}, "Scene.from_file"),
        ({"boxes": [[12, 0, 1, 4, 2, 2, 0]]}, "from_array"),
        ({"bev_map": np.zeros((3, 200, 200))}, r"\(8, n, n\)"),
        ({"rig": [rig_of(0), rig_of(0, 50)]}, "same number of cameras"),
        ({"generator": seeded(0, 1)}, "one for each"),
        ({"latents": torch.zeros(1, 4, 8, 8)}, "latents must have shape"),
        ({"prompt": None, "prompt_embeds": torch.zeros(1, 77, 5)}, "Prompt embeddings"),
        ({"prompt_embeds": torch.zeros(1, 77, 16)}, "not both"),
        ({"guidance_scale": float("nan")}, "finite"),
        ({"output_type": "numpy"}, "Unknown output_type"),
        ({"given_views": [[9]]}, "given_latents"),
    ],
)
def test_bad_arguments(pipe, options, message):
    with pytest.raises(InputError, match=message):
        draw(pipe, **options)
