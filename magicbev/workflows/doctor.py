"""Is this machine ready? Each check imports what it needs, so that a broken library is a finding and not a crash."""

import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from magicbev.errors import InputError, has_extra

_EXTRAS = {
    "nuscenes": "reading datasets and scoring",
    "studio": "the studio",
    "fid": "FID",
    "lora": "training a LoRA",
    "xformers": "that attention kernel",
}
_SHOWN = ("torch", "torchvision", "diffusers", "transformers", "accelerate", "numpy")
_SAMPLES, _LEAST_FREE = 20, 2**30


class Finding(NamedTuple):
    """`state` is `ok`, `note` or `FAULT`. The text of a fault says how to mend it."""

    state: str
    subject: str
    text: str


Check = Iterator[tuple[str, str]]


def doctor(
    data: Sequence[str] = (),
    models: Sequence[str] = (),
    heads: Sequence[str] = (),
    split: str | None = None,
    show: Callable[[Finding], None] = lambda _: None,
    **loading: Any,
) -> list[Finding]:
    """Check the installation, open each source, and run one small step of each model, by default the built-in ones."""
    checks: dict[str, Callable[[], Check]] = {"versions": _versions, "extras": _extras, "devices": _devices}
    checks |= {"cache": _cache, "video": _video, **{name: partial(_data, name, split) for name in data}}
    checks |= {f"model {name}": partial(_model, name, loading) for name in models or ["builtin"]}
    checks |= {f"head {name}": partial(_head, name) for name in heads or ["bevdet"]}
    findings = []
    for subject, check in checks.items():
        for state, text in _caught(check):
            findings.append(Finding(state, subject, text))
            show(findings[-1])
    return findings


def _caught(check: Callable[[], Check]) -> Check:
    try:
        yield from check()
    except InputError as error:
        yield "FAULT", str(error)
    except Exception as error:  # whatever a broken installation or driver raises
        is_memory = "out of memory" in str(error).lower() or isinstance(error, MemoryError)
        advice = "Free some memory, or use a larger device." if is_memory else "Reinstall the library that it names."
        yield "FAULT", f"{type(error).__name__}: {' '.join(str(error).split())[:300]} {advice}"


def _versions() -> Check:
    installed = {}
    for wanted in map(Requirement, metadata.requires("magicbev") or ()):
        if wanted.marker is None:
            found = installed[wanted.name] = next((d.version for d in metadata.distributions(name=wanted.name)), None)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                yield "FAULT", f"{wanted.name} is {found or 'missing'}. Run: pip install '{wanted}'"
    shown = ", ".join(f"{name} {installed[name]}" for name in _SHOWN)
    yield "ok", f"magicbev {metadata.version('magicbev')}, Python {platform.python_version()}, {shown}"


def _extras() -> Check:
    yield "ok", ", ".join(filter(has_extra, _EXTRAS)) or "none"
    for name, purpose in _EXTRAS.items():
        if not has_extra(name):
            yield "note", f"{name} is needed only for {purpose}: pip install '.[{name}]'"


def _devices() -> Check:
    import torch

    yield "ok", f"CPU, with {torch.get_num_threads()} threads and {torch.backends.cpu.get_cpu_capability()}"
    for number in range(torch.cuda.device_count() * torch.cuda.is_available()):
        ones, (free, total) = torch.ones(64, 64, device=f"cuda:{number}").half(), torch.cuda.mem_get_info(number)
        state = "ok" if (ones @ ones).eq(64).all() else "FAULT"
        yield state, f"cuda:{number}, {torch.cuda.get_device_name(number)}, {free >> 30} of {total >> 30} GiB free"
    if torch.cuda.is_available():
        if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free < _LEAST_FREE:
            yield "FAULT", "/dev/shm is too small for loader workers. Start the container with --shm-size=8g."
    elif not shutil.which("nvidia-smi") or "CUDA_VISIBLE_DEVICES" in os.environ:
        yield "note", "There is no GPU in sight. The built-in models run without one, and the published ones slowly."
    else:
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield "FAULT", f"torch, built {built}, finds no GPU. Install the build for the CUDA that nvidia-smi shows."


def _cache() -> Check:
    from magicbev.storage import cache_folder

    folder, advice = cache_folder(), "Set XDG_CACHE_HOME to a large folder that you may write to."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. {advice}") from None
    text = f"{folder} has {(free := shutil.disk_usage(folder).free) >> 30} GiB free."
    yield ("ok", text) if free >= _LEAST_FREE else ("FAULT", f"{text} {advice}")


def _video() -> Check:
    from PIL import Image

    from magicbev.viz.video import write_video

    with tempfile.TemporaryDirectory() as folder:
        write_video(Path(folder, "test.mp4"), [Image.new("RGB", (16, 16))], 1)
    yield "ok", "H.264 can be written"


def _data(name: str, split: str | None) -> Check:
    from magicbev.data.sources import open_any

    source = open_any(name, split)
    scenes, counts = source.spread(_SAMPLES), f"{sum(map(len, source.clips))} samples in {len(source.clips)} clips"
    yield "ok", f"{counts}, {len(scenes[0].rig)} cameras, {source.imagery or 'no'} imagery"
    for scene in scenes if source.imagery else ():
        scene.rig.require_sizes(scene.images())
    if source.dataset:
        index = source.dataset.index
        lacks = {
            "a LiDAR sweep, which is then cast from the layout. Extract samples/LIDAR_TOP": [
                not (scene.recording and scene.recording.has_lidar) for scene in scenes
            ],
            "a map, and get a straight road. Extract the map expansion into maps/": [
                index.map(scene.location) is None for scene in scenes
            ],
            "CAN bus data, which is then made from the poses. Extract the CAN bus expansion": [
                scene.can_bus is None and source.dataset.is_nuscenes for scene in scenes
            ],
        }
        yield from (
            ("note", f"{sum(own)} of {len(own)} samples lack {text}.") for text, own in lacks.items() if any(own)
        )


def _model(name: str, loading: dict[str, Any]) -> Check:
    import numpy as np

    from magicbev import MagicBEVVideoPipeline, Scene

    pipe = MagicBEVVideoPipeline.from_pretrained(name, **loading)  # which takes image weights too
    pipe.set_progress_bar_config(disable=True)
    start, scene = time.perf_counter(), Scene().add_box("car", [12, 0])
    if not np.isfinite(next(pipe.stream([scene], num_inference_steps=1, output_type="np"))).all():
        raise InputError(f"It draws NaN in {pipe.unet.dtype}. Download it again, or load it with dtype=torch.float32.")
    yield "ok", f"one step of {pipe.info.imagery} imagery on {pipe.device}, in {time.perf_counter() - start:.1f} s"


def _head(choice: str) -> Check:
    from magicbev.data import simulator
    from magicbev.scene import Observation, sensing
    from magicbev.scene.perception import Beams
    from magicbev.workflows.judging import Follower, Judge
    from magicbev.workflows.processes import team

    head, scene = Judge.of(choice, "simulator", team().device).head, simulator.Drive(0).scene(0)
    beams = [Beams.towards(sensing.returns(scene)[0][::100], scene)] * head.needs_beams
    observation, start = Observation.of(scene, head.needs_lidar, beams=beams), time.perf_counter()
    if not all(weight.isfinite().all() for weight in head.parameters()):
        raise InputError("Its weights hold NaN. Download them again, or use an earlier checkpoint.")
    Follower(head, temporal=False).predict(observation)
    yield "ok", f"one frame on {head.device}, in {time.perf_counter() - start:.1f} s"
