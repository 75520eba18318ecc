"""The built-in models through Python. `data` is a small dataset from the simulator, which they were not trained on."""

import os
import tempfile
from pathlib import Path

import torch

from magicbev import MagicBEVPipeline, MagicBEVVideoPipeline, load_head
from magicbev.data import simulator
from magicbev.data.sources import open_source
from magicbev.heads import Example
from magicbev.scene import Observation, sensing
from magicbev.scene.perception import Beams
from magicbev.workflows.drive import drive
from magicbev.workflows.generate import generate
from magicbev.workflows.score import score
from magicbev.workflows.simulate import simulate
from speed.measuring import DEVICE, gflop, seconds, serve, timed


def in_new_folder(action):
    with tempfile.TemporaryDirectory() as folder:
        action(Path(folder))


def builtin(kind=MagicBEVPipeline):
    pipe = kind.from_pretrained("builtin")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def loading(name):
    return timed(builtin if name == "generator" else lambda: load_head(name))


def indexing(data):
    """Without its cache."""

    def index(folder):
        os.environ["XDG_CACHE_HOME"] = str(folder)
        open_source(data)

    return timed(lambda: in_new_folder(index))


def rendering():
    """Eighty frames, with the building of their four towns."""
    return {"seconds": seconds(lambda: [each.images() for clip in simulator.simulate(4, 20, 77) for each in clip])}


def image(data, *modes):
    pipe, scene = builtin(), open_source(data).clips[0][0]

    def draw():
        pipe(scene=scene, fast="fast" in modes)

    return timed(draw) | {"gflop": gflop(draw)}


def edit(data):
    pipe, scene = builtin(), open_source(data).clips[0][0]
    return timed(lambda: pipe.edit(scene, scene.add_box("truck", center=[14, 0])))


def video(data):
    pipe, clip = builtin(MagicBEVVideoPipeline), open_source(data).clips[0]
    return {"seconds": seconds(lambda: pipe(clip.frames[:4]))}


def head(name, data, what):
    """`inference` on a frame that follows another, or a `training` step on one example."""
    model, clip = load_head(name).to(DEVICE), open_source(data).clips[0]
    if what == "inference":
        first, second = (
            Observation.of(scene, beams=[Beams.towards(sensing.returns(scene)[0], scene)] * 7)
            for scene in clip.frames[:2]
        )
        states = model.requires_grad_(False).predict([first])[1]  # or the counter fails on views of weights
        return timed(action := lambda: model.predict([second], states)) | {"gflop": gflop(action)}
    example = Example(clip[1], clip.frames[:1], future=clip.frames[2:][: model.future])
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step():
        sum(model.loss([example]).values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step) | {"gflop": gflop(step)}


def workflow(name, *arguments):
    """One call, in a process that has imported all it needs."""
    actions = {
        "simulate": lambda out, clips, frames: simulate(out, int(clips), int(frames), seed=77),
        "generate": lambda out, data, limit: generate(data, out, limit=int(limit)),
        "score": lambda out, data, *heads: score(data, out, heads),
        "drive": lambda out, source: drive(source, out, images="rendered"),
    }
    return {"seconds": seconds(lambda: in_new_folder(lambda out: actions[name](out, *arguments)))}


if __name__ == "__main__":
    serve(globals())
