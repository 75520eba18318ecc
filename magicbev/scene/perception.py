"""What a perception model may see of a scene, and what it says of it."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from magicbev.errors import InputError, unknown
from magicbev.scene import frames
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import CLASS_IDS
from magicbev.scene.rig import Rig
from magicbev.scene.scene import Scene

SEGMENTS = ("road", "vehicle")
SEGMENT_REACH, SEGMENT_CELL = 50.0, 0.5
_VEHICLES = [index for name, index in CLASS_IDS.items() if name.startswith("vehicle.")]


@dataclass(frozen=True, eq=False)
class Observation:
    """Sensor data without labels. Images and their rig are enough."""

    images: list[Image.Image]
    rig: Rig
    world_from_ego: np.ndarray = field(default_factory=lambda: np.eye(4))
    world_from_exposures: np.ndarray | None = None
    timestamp: float = 0
    lidar: np.ndarray | None = None

    def __post_init__(self) -> None:
        sizes = [list(image.size[::-1]) for image in self.images]
        if sizes != self.rig.image_sizes.tolist():
            raise InputError(
                f"The images are {sizes} in height and width, but the rig describes {self.rig.image_sizes.tolist()}. "
                "For a pipeline's images, give rig.cropped(size)."
            )

    @classmethod
    def of(cls, scene: Scene, lidar: bool = False) -> "Observation":
        """What the scene's sensors recorded."""
        points = scene.recording.lidar() if lidar and scene.recording else None
        if lidar and points is None:
            raise InputError(f"This head needs LiDAR, and sample {scene.token or '(unnamed)'} has no sweep.")
        return cls(scene.images(), scene.rig, scene.world_from_ego, scene.world_from_exposures, scene.timestamp, points)

    @cached_property
    def cameras(self) -> Rig:
        """The rig with each camera where it was when it fired."""
        return self.rig.exposed(self.world_from_ego, self.world_from_exposures)


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's answer, in the observation's ego frame. What it does not predict is None."""

    boxes: Boxes | None = None
    """With velocities, and nuScenes' attribute names in `notes["attributes"]`, if the model has them."""
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """(N,) from 0 to 1."""
    segmentation: dict[str, np.ndarray] | None = None
    """Masks (200, 200) of `road` or `vehicle`, on the default grid of `BevMap.rasterize`."""

    def __post_init__(self) -> None:
        count = 0 if self.boxes is None else len(self.boxes)
        object.__setattr__(self, "scores", frames.checked(self.scores, "A prediction's scores", (count,)))
        cells = round(2 * SEGMENT_REACH / SEGMENT_CELL)
        for name, mask in (self.segmentation or {}).items():
            if name not in SEGMENTS:
                raise unknown("segment", name, SEGMENTS)
            if mask.shape != (cells, cells) or mask.dtype != bool:
                raise InputError(f"The {name} mask must be a boolean array of shape ({cells}, {cells}).")


def true_segmentation(scene: Scene, reach: float = SEGMENT_REACH, cell: float = SEGMENT_CELL) -> dict[str, np.ndarray]:
    """The masks that a perfect model would predict. A cell is a vehicle's when the vehicle covers its point."""
    road = scene.bev_map.rasterize(reach, cell)[0]
    fine, shown = 4, np.isin(scene.boxes.labels, _VEHICLES) & scene.boxes.has_points
    vehicle = np.zeros(np.multiply(road.shape, fine), np.uint8)
    for outline in scene.boxes.footprints[shown]:
        cv2.fillConvexPoly(vehicle, ((outline[:, ::-1] + reach) / cell * fine).round().astype(np.int32), 1)
    return {"road": road > 0, "vehicle": vehicle[::fine, ::fine] > 0}
