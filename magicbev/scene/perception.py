"""What a perception model may see of a scene, and what it says of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from magicbev.errors import InputError, unknown
from magicbev.scene import frames
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import VEHICLES
from magicbev.scene.rig import Rig
from magicbev.scene.scene import Scene

SEGMENTS = ("road", "vehicle")
SEGMENT_REACH, SEGMENT_CELL = 50.0, 0.5
GRAVITY = 9.81
CONFIDENT = 0.25
"""The score from which a detection is shown, or counts as having noticed something."""
COMMANDS = ("right", "left", "straight")
STEP, PATH_STEPS, PLAN_STEPS, OCCUPANCY_STEPS = 0.5, 12, 6, 5
"""Forecasts are in steps of so many seconds. Occupancy starts at the present, and the others a step after it."""
STEP_SLACK = 0.125  # nuScenes' own keyframes are 0.4 to 0.6 s apart
ROUTE_METRES = 40
LINES = ("divider", "crossing", "boundary")
CELLS, MAP_REACH, OCCUPANCY_CELL = 200, 51.2, 0.5
"""Maps and occupancy are on UniAD's two grids. Rows follow the y of `Rig.ego_from_bev`, and columns its x."""


@dataclass(frozen=True, eq=False)
class Beams:
    """Where a LiDAR will be at some step, and the unit directions (N, 3) in which it will look, in that ego frame."""

    world_from_ego: np.ndarray
    origin: np.ndarray
    directions: np.ndarray

    @classmethod
    def towards(cls, points: np.ndarray, scene: Scene) -> "Beams":
        """From the scene's LiDAR through these ego-frame points (N, 3)."""
        offsets = points - (origin := scene.rig.ego_from_lidar[:3, 3])
        return cls(scene.world_from_ego, origin, offsets / np.linalg.norm(offsets, axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Observation:
    """Sensor data without labels. Images and their rig are enough."""

    images: list[Image.Image]
    rig: Rig
    world_from_ego: np.ndarray = field(default_factory=lambda: np.eye(4))
    world_from_exposures: np.ndarray | None = None
    timestamp: float = 0
    lidar: np.ndarray | None = None
    can_bus: dict[str, np.ndarray] | None = None
    """`vel`, `accel` with gravity and `rotation_rate`, in the ego frame, and the pose's `orientation`."""
    command: str = "straight"
    """Where the route leads: `left`, `right` or `straight`."""
    beams: Sequence[Beams] = ()
    """The rays to forecast, from the present on, a step apart."""
    route: np.ndarray = field(default_factory=lambda: np.arange(ROUTE_METRES + 1.0)[:, None] * [1, 0])
    """(41, 2) where the car is to go, a metre apart, from beside it. It says nothing of when."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "route", frames.checked(self.route, "A route", (ROUTE_METRES + 1, 2)))
        if self.command not in COMMANDS:
            raise unknown("command", self.command, COMMANDS)
        self.rig.require_sizes(self.images)

    @classmethod
    def of(
        cls, scene: Scene, lidar: bool = False, command: str = "straight", beams: Sequence[Beams] = ()
    ) -> "Observation":
        """What the scene's sensors recorded."""
        points = scene.recording.lidar() if lidar and scene.recording else None
        if lidar and points is None:
            raise InputError(f"This head needs LiDAR, and sample {scene.token or '(unnamed)'} has no sweep.")
        images, sign = scene.images(), scene.recording.pose_sign if scene.recording else 1
        orientation = sign * frames.quaternion_from_rotation(scene.world_from_ego[:3, :3])
        poses, can_bus = (scene.world_from_ego, scene.world_from_exposures), scene.can_bus or {}
        return cls(
            images, scene.rig, *poses, scene.timestamp, points, can_bus | {"orientation": orientation}, command, beams
        )

    @cached_property
    def cameras(self) -> Rig:
        """The rig with each camera where it was when it fired."""
        return self.rig.exposed(self.world_from_ego, self.world_from_exposures)


@dataclass(frozen=True, eq=False)
class Tracks:
    """The objects that a model follows. Each box keeps its `notes["track"]` through a clip."""

    boxes: Boxes
    scores: np.ndarray
    paths: np.ndarray | None = None
    """(N, modes, 12, 2) how far each may have moved after each step."""
    chances: np.ndarray | None = None
    """(N, modes)."""

    def __post_init__(self) -> None:
        count, names = len(self.boxes), set(self.boxes.notes["track"]) - {""}
        if len(names) < count:
            raise InputError('Each tracked box needs a name of its own in notes["track"].')
        object.__setattr__(self, "scores", frames.checked(self.scores, "The tracks' scores", (count,)))
        if self.paths is not None and (self.paths.shape[0], *self.paths.shape[2:]) != (count, PATH_STEPS, 2):
            raise InputError(f"The tracks' paths must have shape ({count}, modes, 12, 2), got {self.paths.shape}.")


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's answer, in the observation's ego frame. What it does not predict is None."""

    boxes: Boxes | None = None
    """With velocities, and nuScenes' attribute names in `notes["attributes"]`, if the model has them."""
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """(N,) from 0 to 1."""
    segmentation: dict[str, np.ndarray] | None = None
    """Masks (200, 200) of `road` or `vehicle`, on the default grid of `BevMap.rasterize`."""
    tracks: Tracks | None = None
    map: dict[str, np.ndarray] | None = None
    """Masks (200, 200) of `drivable`, `divider`, `crossing` and `boundary`, out to 51.2 m."""
    occupancy: np.ndarray | None = None
    """(5, 200, 200) out to 50 m: 0, or a number for the vehicle there, from now to 2 s ahead."""
    plan: np.ndarray | None = None
    """(6, 2) how far the car is to have moved after each step."""
    controls: np.ndarray | None = None
    """(6, 2) the acceleration in m/s² and the steer in radians to the left, during each step."""
    clouds: Sequence[np.ndarray] | None = None
    """For each of the observation's `beams`, the points (N, 3) at which they end, in that step's ego frame."""

    def __post_init__(self) -> None:
        count = 0 if self.boxes is None else len(self.boxes)
        object.__setattr__(self, "scores", frames.checked(self.scores, "A prediction's scores", (count,)))
        for masks, names in ((self.segmentation, SEGMENTS), (self.map, ("drivable", *LINES))):
            for name, mask in (masks or {}).items():
                if name not in names:
                    raise unknown("segment", name, names)
                if mask.shape != (CELLS, CELLS) or mask.dtype != bool:
                    raise InputError(f"The {name} mask must be a boolean array of shape ({CELLS}, {CELLS}).")
        for name in ("plan", "controls"):
            if (steps := getattr(self, name)) is not None:
                object.__setattr__(self, name, frames.checked(steps, f"A prediction's {name}", (PLAN_STEPS, 2)))
        if self.occupancy is not None:
            grids = frames.checked(self.occupancy, "Occupancy", (OCCUPANCY_STEPS, CELLS, CELLS), np.int32)
            object.__setattr__(self, "occupancy", grids)


def true_segmentation(scene: Scene, reach: float = SEGMENT_REACH, cell: float = SEGMENT_CELL) -> dict[str, np.ndarray]:
    """The masks that a perfect model would predict. A cell is a vehicle's when the vehicle covers its point."""
    road = scene.bev_map.rasterize(reach, cell)[0]
    fine, shown = 4, np.isin(scene.boxes.labels, VEHICLES) & scene.boxes.has_points
    vehicle = np.zeros(np.multiply(road.shape, fine), np.uint8)
    for outline in scene.boxes.footprints[shown]:
        cv2.fillConvexPoly(vehicle, ((outline[:, ::-1] + reach) / cell * fine).round().astype(np.int32), 1)
    return {"road": road > 0, "vehicle": vehicle[::fine, ::fine] > 0}
