"""One drive through one town, as scenes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from magicbev.data.simulator.ground import Ground
from magicbev.data.simulator.models import Parts, assemble
from magicbev.data.simulator.render import Renderer
from magicbev.data.simulator.town import Town, pick
from magicbev.data.simulator.traffic import Traffic
from magicbev.data.simulator.weather import Weather
from magicbev.scene import CLASSES, Boxes, Recording, Rig, Scene, frames, sensing
from magicbev.scene.bev_map import VectorMap
from magicbev.scene.boxes import blank_notes
from magicbev.scene.raycast import Rays, Solids
from magicbev.storage import digest

VERSION = 1
"""Changes whenever a seed gives another town, traffic or look, since figures then no longer compare."""

IMAGE_SIZE = (224, 400)
_LABEL_RANGE, _SCENERY_RANGE = 60.0, 130.0
_REAR_AXLE = 1.35  # metres behind the ego car's centre


class Drive:
    """Everything follows from `seed`. Images and LiDAR are cast on `device`, and only when asked for."""

    def __init__(self, seed: int, rig: Rig | None = None, device: torch.device | str = "cpu") -> None:
        self.seed, self.device = seed, device
        self.rig = rig or Rig.nuscenes().cropped(IMAGE_SIZE)
        rng = np.random.default_rng([VERSION, seed])
        time, sky = (
            pick(rng, {"day": 0.52, "dusk": 0.22, "night": 0.26}),
            pick(rng, {"clear": 0.6, "rain": 0.23, "fog": 0.17}),
        )
        self.weather = Weather(time, sky, rng.uniform(-np.pi, np.pi), int(rng.integers(2**31)))
        density = float(np.exp(rng.uniform(np.log(0.48), np.log(2.4))))
        self.town = Town.random(rng, density)
        self.traffic = Traffic(rng, self.town.network, density)
        self.caption = ", ".join([*self.weather.words, self.town.district]).capitalize()

    def scene(self, time: float) -> Scene:
        """The moment `time` seconds into the drive."""
        moving, velocities = self.traffic.at(time)
        yaw = float(moving["yaw"][0])
        x, y = moving["position"][0] - _REAR_AXLE * np.array([np.cos(yaw), np.sin(yaw)])
        world_from_ego = frames.planar_pose(x, y, yaw)

        things = np.concatenate([moving[1:], self.town.parked, self.town.scenery])
        distance = np.linalg.norm(things["position"] - [x, y], axis=1)
        is_object = things["kind"] < len(CLASSES)
        # What is too far to be labelled is not drawn either.
        labelled = np.flatnonzero(is_object & (distance < _LABEL_RANGE))
        scenery = things[~is_object & (distance < _SCENERY_RANGE)]
        objects = things[labelled]
        velocities = np.r_[velocities[1:], np.zeros((len(self.town.parked), 2))][labelled]
        notes = blank_notes(len(objects))
        notes["track"] = [digest("track", VERSION, self.seed, int(index)) for index in labelled]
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
            recording=_Moment(self, world_from_ego, objects, scenery),
        )

    @cached_property
    def _ground(self) -> Ground:
        return Ground(self.town, self.weather, np.random.default_rng([VERSION, self.seed, 1]))

    @cached_property
    def _renderer(self) -> Renderer:
        height, width = self.rig.image_sizes.max(axis=0).tolist()
        return Renderer(Rays.from_rig(self.rig, (height, width), self.device), self.weather)


@dataclass(frozen=True, eq=False)
class _Moment(Recording):
    drive: Drive
    world_from_ego: np.ndarray
    objects: np.ndarray
    scenery: np.ndarray

    def images(self) -> list[Image.Image]:
        things = np.concatenate([self.objects, self.scenery])
        ground = self.drive._ground.paint(self.world_from_ego[:2, 3], things)
        views = self.drive._renderer.render(self._parts(things), ground, float(frames.heading(self.world_from_ego)))
        sizes = self.drive.rig.image_sizes.tolist()
        return [Image.fromarray(view).resize((w, h)) for view, (h, w) in zip(views, sizes, strict=True)]

    def lidar(self) -> np.ndarray:
        parts = self._parts(np.concatenate([self.objects, self.scenery]))
        return sensing.sweep(self.drive.rig, self._solids(parts), 5 + 100 * parts.colours.mean(axis=1))

    def occluders(self) -> Solids:
        return self._solids(self._parts(self.scenery))

    def _solids(self, parts: Parts) -> Solids:
        return Solids.of(parts.centers, parts.axes, parts.shapes, self.drive.device)

    def _parts(self, things: np.ndarray) -> Parts:
        local = things.copy()
        local["position"] = frames.transform(np.linalg.inv(self.world_from_ego), things["position"])
        local["yaw"] -= frames.heading(self.world_from_ego)
        return assemble(local)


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
