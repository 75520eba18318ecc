"""Check a GPU against the CPU, then time it.

python benchmarks/gpu.py [CHECK ...] [--original=PYTHON --configs=DIR] [--json=FILE]

The options are run.py's. Every check runs even if one fails, and the exit status counts the failures.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from speed.measuring import timed

from magicbev import MagicBEVPipeline, MagicBEVVideoPipeline, load_head
from magicbev.data import simulator
from magicbev.heads import Example
from magicbev.heads.bevdet import BEVDet

DEVICE = torch.device("cuda")
TRAIN = Path(__file__).parent.parent / "train"
SCENE = simulator.Drive(3).scene(1)


def builtin(device, dtype=torch.float32):
    pipe = MagicBEVPipeline.from_pretrained("builtin", device_map=device, dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, **options):
    noise = torch.randn(1, 6, 16, 28, 50, generator=torch.Generator().manual_seed(0))
    return pipe(scene=SCENE, latents=noise, output_type="np", **options).images


def within(difference, limit):
    mean = float(np.abs(difference).mean())
    assert mean < limit, f"a mean difference of {mean:.2g}, over the limit of {limit}"
    return f"mean difference {mean:.2g}"


def median_seconds(action):
    return "{seconds:.3f} s, after {first:.1f} s the first time".format(**timed(action))


def check_rendering():
    scene = simulator.Drive(3, device=DEVICE).scene(1)
    return within(np.array(scene.images(), float) - np.array(SCENE.images()), 0.1) + "; " + median_seconds(scene.images)


def check_float32():
    return within(draw(builtin(DEVICE)) - draw(builtin("cpu")), 1e-3)


def check_float16():
    pipe = builtin(DEVICE, torch.float16)
    return within(draw(pipe) - draw(builtin(DEVICE)), 1e-2) + "; " + median_seconds(lambda: draw(pipe))


def check_compiled():
    """Compiled blocks and replayed steps against plain ones: exact, fast, with other boxes, and as video."""
    plain, compiled = builtin(DEVICE), builtin(DEVICE)
    compiled.compile()
    cases = ({}, {"fast": True}, {"boxes": SCENE.boxes[:3]}, {"boxes": SCENE.boxes[:9]}, {})
    results = [within(draw(compiled, **case) - draw(plain, **case), 1e-3) for case in cases]
    video, clip = MagicBEVVideoPipeline.from_pretrained("builtin", dtype=torch.float32), []
    for _ in range(2):
        clip.append(video([SCENE] * 3, generator=torch.Generator().manual_seed(0), output_type="np").frames)
        video.compile()
    return "; ".join([*results, within(clip[0] - clip[1], 1e-3)])


def check_conformance():
    """The originals' outputs in float32, if the cases are at hand."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/conformance"]
    subprocess.run(command, cwd=TRAIN.parent, env=os.environ | {"MAGICBEV_TEST_DEVICE": "cuda"}, check=True)
    return "passed"


def check_offload():
    results = []
    for switch in ("enable_model_cpu_offload", "enable_sequential_cpu_offload"):
        getattr(pipe := builtin("cpu"), switch)(device=DEVICE)
        results.append(within(draw(pipe) - draw(builtin(DEVICE)), 1e-3))
    return "; ".join(results)


def check_no_waits_within_steps():
    def watch(pipe, index, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if index < 3 else "default")

    try:
        draw(builtin(DEVICE, torch.float16), num_inference_steps=4, callback_on_step_end=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "none"


def check_bevdet():
    head, example = BEVDet(history=1, depth_weight=1, segmentation=True).eval(), Example(SCENE, [SCENE])
    expected, got = (torch.stack(list(head.to(device).loss([example]).values())) for device in ("cpu", DEVICE))
    got.sum().backward()
    return within((got.cpu() / expected - 1).detach().numpy(), 1e-2)


def check_forecasting_heads():
    """The built-in weights against the CPU, with a backward pass."""
    later = simulator.Drive(3).scene(1.5)
    example, results = Example(SCENE, [SCENE], future=[later]), []
    for name in ("uniad", "thinktwice", "vidar"):
        head, totals = load_head(name), []
        for device in ("cpu", DEVICE):
            torch.manual_seed(0)
            totals.append(sum(head.to(device).loss([example]).values()))
        totals[1].backward()
        results.append(f"{name} {within((totals[1].cpu() / totals[0] - 1).detach().numpy(), 1e-2)}")
    return "; ".join(results)


def launch(out, launcher, *overrides):
    """The smoke recipe's losses under `accelerate launch`, on one process."""
    config = ["--config_file", TRAIN / "launchers" / launcher] if launcher else []
    command = [sys.executable, "-m", "accelerate.commands.launch", *config]
    command += ["--num_processes=1", TRAIN / "generator.py", TRAIN / "recipes/smoke.yaml"]
    settings = ["optimizer=adamw", "learning_rate=3e-3", "ema=0.9", "workers=0", *overrides]
    subprocess.run([*command, "--out", out, *settings], check=True)
    return np.array([json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()], float)


def check_training():
    """FSDP in bfloat16, going on as DDP in float16 and then as FSDP again, against an unbroken run in float32."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        plain = threads.submit(launch, Path(folder, "plain"), None, "steps=18", "precision=fp32")
        launch(mixed := Path(folder, "mixed"), "fsdp.yaml", "steps=6", "gradient_checkpointing=true")
        launch(mixed, "ddp.yaml", "steps=12", "precision=fp16")
        return within(launch(mixed, "fsdp.yaml", "steps=18", "picture_every=18") / plain.result() - 1, 0.05)


def check_speed():
    """Every timing of the GPU table, by run.py."""
    command = [sys.executable, Path(__file__).with_name("run.py"), "generator", "training", "rounding", "heads"]
    subprocess.run([*command, *(each for each in sys.argv[1:] if each.startswith("--"))], check=True)
    return "see above"


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32, failures = False, 0
    checks = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    for name in [each for each in sys.argv[1:] if not each.startswith("--")] or checks:
        try:
            print(f"{name}: {checks[name]()}", flush=True)
        except Exception:
            failures += 1
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
    sys.exit(failures)
