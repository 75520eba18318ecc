"""Each head at its published size, on random weights: a frame in the midst of a clip of 1600x900 images."""

from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from magicbev import Rig
from magicbev.data import simulator
from magicbev.heads.registry import head_class
from magicbev.scene import Observation, frames, sensing
from magicbev.scene.perception import PLAN_STEPS, Beams
from magicbev.training.recipe import load_recipe
from speed.measuring import DEVICE, ON_GPU, gflop, seconds, serve, timed

TRACKS = 20
CONFIGS = {
    "bevdet": load_recipe(Path(__file__).parents[2] / "perception/bevdet/r50-4d-depth.yaml").config,
    "uniad": {"convention": "bevformer", "accidents": True, "map_levels": 4, "keep_score": 0},
    "vidar": {"convention": "vidar"},
    "thinktwice": {},
}


def follow(slots, *_):
    first = torch.arange(TRACKS, device=DEVICE)
    return replace(slots, ids=slots.ids.clamp(max=-1).index_copy(0, first, first)), TRACKS


def published(name):
    head = head_class(name)(**CONFIGS[name]).eval().requires_grad_(False).to(DEVICE)
    if name == "uniad":  # which is made to track 20 cars
        head.tracker.classes[-1][-1].bias[0] += 3
        head.tracker.follow = follow
    return head


def observation(step):
    """The cameras shake a little, as real ones do, so that no frame finds another's pooling indices."""
    scene, rig = simulator.Drive(3).scene(step / 2), Rig.nuscenes()
    rig = replace(rig, ego_from_camera=frames.planar_pose(1e-3 * step, 0, 0) @ rig.ego_from_camera)
    points = sensing.returns(scene)[0]
    return Observation(
        [Image.effect_noise((1600, 900), 60).convert("RGB")] * 6,
        rig,
        world_from_ego=scene.world_from_ego,
        timestamp=scene.timestamp,
        lidar=scene.recording.lidar(),
        beams=[Beams.towards(points, scene)] * (1 + PLAN_STEPS),
    )


def frame(name):
    """The clip's first frame is timed apart, and the second is counted. Each later one goes on from the first."""
    head, observations, states = published(name), [observation(step) for step in range(6)], []
    first = seconds(lambda: states.extend(head.predict([replace(observations.pop(0), beams=())])[1]))
    if name == "vidar":  # which forecasts from several
        states = [states[0] * head.history]

    def predict():
        head.predict([observations.pop(0)], states)

    row = {"gflop": gflop(predict), "first": first}
    is_slow = row["gflop"] > 2000 and not ON_GPU
    return row | {"seconds": seconds(predict) if is_slow else timed(predict)["seconds"]}


if __name__ == "__main__":
    serve(globals())
