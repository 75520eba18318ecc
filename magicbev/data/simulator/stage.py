"""The simulator's cameras and LiDAR, for its own drives and for any other layout."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from magicbev.data.simulator.ground import Ground
from magicbev.data.simulator.models import THING, Parts, assemble
from magicbev.data.simulator.render import Renderer
from magicbev.data.simulator.town import new_thing
from magicbev.data.simulator.weather import Weather
from magicbev.scene import Recording, Rig, Scene, frames, sensing
from magicbev.scene.bev_map import MapShapes
from magicbev.scene.raycast import Rays, Solids
from magicbev.storage import digest

LABEL_RANGE, _SCENERY_RANGE = 60.0, 130.0


@dataclass(frozen=True, eq=False)
class Stage:
    """One place, with all that a layout leaves unsaid: buildings and trees, the sun, and each track's colours."""

    shapes: MapShapes
    district: str = "suburb"
    weather: Weather = field(default_factory=lambda: Weather("day", "clear", 1.0, 0))
    scenery: np.ndarray = field(default_factory=lambda: np.zeros(0, THING))
    colours: dict[str, np.ndarray] = field(default_factory=dict)
    seed: tuple[int, ...] = (0,)
    device: torch.device | str = "cpu"

    @classmethod
    def of(cls, scene: Scene, seed: int = 0) -> "Stage":
        """The town that a simulator's scene is in. For any other, its map in open country."""
        if isinstance(scene.recording, Moment):
            return scene.recording.stage
        weather = Weather("day", "clear", np.random.default_rng(seed).uniform(-np.pi, np.pi), seed % 2**31)
        return cls(scene.bev_map.vectors().shapes, weather=weather, seed=(seed,))

    def shot(self, scene: Scene) -> Scene:
        """A scene of this place, however edited, with a recording of it in the weather that its prompt names."""
        map_from_ego = frames.level(scene.bev_map.vectors().map_from_ego)
        boxes = scene.boxes.transformed(map_from_ego)
        objects = np.zeros(len(boxes), THING)
        objects["kind"], objects["position"] = boxes.labels, boxes.centers[:, :2]
        objects["yaw"], objects["size"] = boxes.yaws, boxes.sizes
        for row, (track, name) in enumerate(zip(boxes.notes["track"], boxes.names, strict=True)):
            objects["colours"][row] = self._colours(track or row, name)
        moment = Moment(self, self.weather.described(scene.prompt), scene.rig, map_from_ego, objects)
        return replace(scene, boxes=scene.boxes.unmeasured(), world_from_exposures=None, recording=moment)

    def _colours(self, track: str | int, name: str) -> np.ndarray:
        if track in self.colours:
            return self.colours[str(track)]
        return new_thing(np.random.default_rng([*self.seed, int(digest(track)[:8], 16)]), name)["colours"]


@dataclass(frozen=True, eq=False)
class Moment(Recording):
    """Some `THING`s on a stage, seen from one pose."""

    stage: Stage
    weather: Weather
    rig: Rig
    map_from_ego: np.ndarray
    objects: np.ndarray
    has_lidar = True

    def images(self) -> list[Image.Image]:
        things = np.concatenate([self.objects, self._scenery()])
        ground = _ground(self.stage, self.weather).paint(self.map_from_ego[:2, 3], things)
        renderer = _renderer(self.rig, self.weather, self.stage.device)
        views = renderer.render(self._parts(things), ground, float(frames.heading(self.map_from_ego)))
        sizes = self.rig.image_sizes.tolist()
        return [Image.fromarray(view).resize((w, h)) for view, (h, w) in zip(views, sizes, strict=True)]

    def lidar(self) -> np.ndarray:
        parts = self._parts(np.concatenate([self.objects, self._scenery()]))
        return sensing.sweep(self.rig, self._solids(parts), 5 + 100 * parts.colours.mean(axis=1))

    def occluders(self) -> Solids:
        return self._solids(self._parts(self._scenery()))

    def _scenery(self) -> np.ndarray:
        scenery = self.stage.scenery
        return scenery[np.linalg.norm(scenery["position"] - self.map_from_ego[:2, 3], axis=1) < _SCENERY_RANGE]

    def _solids(self, parts: Parts) -> Solids:
        return Solids.of(parts.centers, parts.axes, parts.shapes, self.stage.device)

    def _parts(self, things: np.ndarray) -> Parts:
        local = things.copy()
        local["position"] = frames.transform(np.linalg.inv(self.map_from_ego), things["position"])
        local["yaw"] -= frames.heading(self.map_from_ego)
        return assemble(local)


@lru_cache(maxsize=2)
def _ground(stage: Stage, weather: Weather) -> Ground:
    return Ground(stage.shapes, stage.district, weather, np.random.default_rng(stage.seed))


@lru_cache(maxsize=2)
def _renderer(rig: Rig, weather: Weather, device: torch.device | str) -> Renderer:
    height, width = rig.image_sizes.max(axis=0).tolist()
    return Renderer(Rays.from_rig(rig, (height, width), device), weather)
