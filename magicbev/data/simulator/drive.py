"""One drive through one town, as scenes."""

from dataclasses import replace

import numpy as np
import torch

from magicbev.data.simulator import hazards
from magicbev.data.simulator.agents import spawn
from magicbev.data.simulator.lapses import Lapses
from magicbev.data.simulator.stage import LABEL_RANGE, Moment, Stage
from magicbev.data.simulator.town import Town, pick
from magicbev.data.simulator.traffic import Traffic
from magicbev.data.simulator.weather import Weather
from magicbev.scene import CLASSES, Boxes, Rig, Scene, frames
from magicbev.scene.bev_map import VectorMap
from magicbev.scene.boxes import blank_notes
from magicbev.scene.vehicle import REAR_AXLE
from magicbev.storage import digest

VERSION = 1
"""Changes whenever a seed gives another town, traffic or look, since figures then no longer compare."""

IMAGE_SIZE = (224, 400)


class Drive:
    """Everything follows from `seed`. Images and LiDAR are cast on `device`, and only when asked for.

    Args:
        hazard: one of `HAZARDS`, which the car then meets near a junction.
        lapses: the driver now and then steers, brakes or speeds for no reason, and has to recover.
    """

    def __init__(
        self,
        seed: int,
        rig: Rig | None = None,
        device: torch.device | str = "cpu",
        hazard: str | None = None,
        lapses: bool = False,
    ) -> None:
        self.seed = seed
        self.rig = rig or Rig.nuscenes().cropped(IMAGE_SIZE)
        rng = np.random.default_rng([VERSION, seed])
        time, sky = (
            pick(rng, {"day": 0.52, "dusk": 0.22, "night": 0.26}),
            pick(rng, {"clear": 0.6, "rain": 0.23, "fog": 0.17}),
        )
        self.weather = Weather(time, sky, rng.uniform(-np.pi, np.pi), int(rng.integers(2**31)))
        density = float(np.exp(rng.uniform(np.log(0.48), np.log(2.4))))
        self.town = Town.random(rng, density)
        agents = spawn(rng, self.town.network, density)
        if hazard:
            agents, parked = hazards.staged(rng, hazard, agents, self.town)
            self.town = replace(self.town, parked=parked)
        self.lapses = Lapses(rng) if lapses else None
        self.traffic = Traffic(agents, self.lapses)
        self.caption = ", ".join([*self.weather.words, self.town.district]).capitalize()

        town = self.town
        colours = np.concatenate([[agent.thing["colours"] for agent in agents], town.parked["colours"]])[1:]
        self._tracks = [digest("track", VERSION, seed, index) for index in range(len(colours))]
        looks = dict(zip(self._tracks, colours, strict=True))
        self.stage = Stage(town.shapes, town.district, self.weather, town.scenery, looks, (VERSION, seed, 1), device)

    def scene(self, time: float, reach: float = LABEL_RANGE) -> Scene:
        """The moment `time` seconds into the drive. What is beyond `reach` metres is neither labelled nor drawn."""
        moving, velocities = self.traffic.at(time)
        yaw = float(moving["yaw"][0])
        x, y = moving["position"][0] - REAR_AXLE * np.array([np.cos(yaw), np.sin(yaw)])
        world_from_ego = frames.planar_pose(x, y, yaw)

        things = np.concatenate([moving[1:], self.town.parked])
        labelled = np.flatnonzero(np.linalg.norm(things["position"] - [x, y], axis=1) < reach)
        objects = things[labelled]
        velocities = np.r_[velocities[1:], np.zeros((len(self.town.parked), 2))][labelled]
        notes = blank_notes(len(objects))
        notes["track"] = [self._tracks[index] for index in labelled]
        speeds, parked = np.linalg.norm(velocities, axis=1), labelled >= len(moving) - 1
        notes["attributes"] = [_attribute(*state) for state in zip(objects["kind"], speeds, parked, strict=True)]
        centers = np.column_stack([objects["position"], objects["size"][:, 2] / 2])
        boxes = Boxes(centers, objects["size"], objects["yaw"], objects["kind"], velocities=velocities, notes=notes)
        return Scene(
            self.caption,
            VectorMap(self.town.shapes, world_from_ego),
            boxes.transformed(np.linalg.inv(world_from_ego)),
            self.rig,
            world_from_ego,
            timestamp=round(1e6 * (1 + time)),
            token=digest("sample", VERSION, self.seed, round(1e6 * time)),
            in_lapse=bool(self.lapses and self.lapses.within(time - 0.5, time)),
            recording=Moment(self.stage, self.weather, self.rig, world_from_ego, objects),
        )


def _attribute(kind: int, speed: float, parked: bool) -> str:
    """nuScenes' attribute for an object in this state."""
    match CLASSES[kind]:
        case "barrier" | "traffic_cone":
            return ""
        case "pedestrian":
            return "pedestrian.moving" if speed > 0.2 else "pedestrian.standing"
        case "bicycle" | "motorcycle":
            return "cycle.with_rider"
        case _:
            return "vehicle.parked" if parked else "vehicle.moving" if speed > 0.2 else "vehicle.stopped"
