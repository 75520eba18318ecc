"""ThinkTwice by layer and without its parts, on rendered held-out clips: python benchmarks/planning.py [WEIGHTS]"""

import sys
from dataclasses import replace

import torch
from held_out import interval, runs, scored
from PIL import Image

from magicbev import load_head
from magicbev.heads import Head
from magicbev.scene import Prediction

head = load_head("thinktwice", *sys.argv[1:])
latest = {}  # rows that are shown the same frame share what the head made of it


class Row(Head):
    history, future, needs_route = head.history, head.future, True

    def __init__(self, stage=-1, lidar=False, grey=False, **parts):
        super().__init__()
        self.stage, self.takes_lidar, self.grey, self.parts = stage, lidar, grey, parts

    @torch.no_grad()
    def predict(self, observations, states):
        (seen,), (state,) = observations, states
        if latest.get("key") != (key := (seen.world_from_ego.tobytes(), seen.timestamp, self.takes_lidar, self.grey)):
            seen = replace(seen, images=[Image.new("RGB", (400, 224), "grey")] * 6) if self.grey else seen
            latest.update(key=key, made=head.situation(seen, state))
        now, state = latest["made"]
        return [Prediction(plan=head.stages([now], **self.parts)[self.stage].waypoints[0].numpy())], [state]


rows = {"coarse": Row(0), **{f"layer {number}": Row(number) for number in range(1, len(head.layers) + 1)}}
rows |= {"without Look": Row(look=False), "without Prediction": Row(prediction=False)}
rows |= {"with LiDAR": Row(lidar=True), "with grey images": Row(grey=True)}
for name, row in rows.items():
    row.__class__ = type(name, (Row,), {})  # a report calls a head by its class
for name, figures in scored(runs(20, 2), list(rows.values()))["heads"].items():
    own = {key: figures[key] for key in ("L2 (UniAD)", "collision % (UniAD)", "L2 (ST-P3)")}
    print(name, *(f"{key} {interval(each)}" for key, each in own.items()), sep="; ")
print("constant velocity", *(f"{key} {each['constant_velocity']:.3f}" for key, each in own.items()), sep="; ")
print("steps past the end %", figures["steps past the end %"]["value"])
