"""What people may type for a box, a map, a rig or a scene: the scene file format."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from magicbev.scene.classes import CLASSES, DEFAULT_SIZES, class_id
from magicbev.scene.frames import to_numpy
from magicbev.storage import Spec

Metres = Annotated[float, Field(ge=-1000, le=1000)]
Length = Annotated[float, Field(ge=0.001, le=1000)]
Vector = tuple[Metres, Metres, Metres]
Points = list[tuple[float, float]]

MAX_BOXES, MAX_SECONDS = 2000, 600
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Speed = Annotated[float, Field(ge=-100, le=100)]


_LABEL: Any = Literal[CLASSES] | str | int


class MotionSpec(Spec):
    """How a box or the ego car moves over the ground, in the ego frame of time zero."""

    velocity: Annotated[Speed | tuple[Speed, Speed] | None, BeforeValidator(to_numpy)] = None
    """Metres a second: along its heading, or along x and y."""
    waypoints: list[tuple[Seconds, Metres, Metres]] = Field(default_factory=list)
    """Rows of time, x and y, which it passes on a smooth path, facing the way it goes."""

    @model_validator(mode="after")
    def _one_motion(self) -> Self:
        if self.velocity is not None and self.waypoints:
            raise ValueError("give velocity or waypoints, not both")
        if any(later[0] <= earlier[0] for earlier, later in pairwise(self.waypoints)):
            raise ValueError("a waypoint is [seconds, x, y], and their times must rise")
        return self

    def velocity_at(self, yaw: float) -> tuple[float, float]:
        """Along x and y, or NaN if none was given."""
        speed = math.nan if self.velocity is None else self.velocity
        return speed if isinstance(speed, tuple) else (speed * math.cos(yaw), speed * math.sin(yaw))


class BoxSpec(MotionSpec):
    """One box. Without a size it has its class's; without a z it stands on the ground.

    Without a yaw it faces the way it moves.
    """

    label: Annotated[int, BeforeValidator(class_id, json_schema_input_type=_LABEL)]
    center: Annotated[list[Metres], Field(min_length=2, max_length=3), BeforeValidator(to_numpy)]
    size: Annotated[tuple[Length, Length, Length] | None, BeforeValidator(to_numpy)] = None
    yaw: float | None = None
    yaw_deg: float | None = None

    @model_validator(mode="after")
    def _one_heading(self) -> Self:
        if self.yaw is not None and self.yaw_deg is not None:
            raise ValueError("give yaw or yaw_deg, not both")
        if self.yaw is not None and abs(self.yaw) > 2 * math.pi + 0.01:
            raise ValueError(f"yaw is in radians, and {self.yaw:g} is more than a full turn. For degrees use yaw_deg")
        return self

    def resolved(self) -> tuple[list[float], Vector, float, int, tuple[float, float]]:
        """Centre, size, yaw, class and velocity, with the defaults filled in."""
        size, way = self.size or DEFAULT_SIZES[self.label], self.velocity
        if self.waypoints:
            ways = ((x - self.center[0], y - self.center[1]) for _, x, y in self.waypoints)
            way = next((each for each in ways if any(each)), None)
        facing = math.atan2(way[1], way[0]) if isinstance(way, tuple) else 0.0
        yaw = self.yaw if self.yaw is not None else facing if self.yaw_deg is None else math.radians(self.yaw_deg)
        return [*self.center, size[2] / 2][:3], size, yaw, self.label, self.velocity_at(yaw)


class MapSpec(Spec):
    """A road template, a `.npy` file with MagicDrive's raster, or shapes by layer."""

    template: Annotated[str, AfterValidator(str.lower)] | None = None
    raster: Path | None = None
    shapes: dict[str, list[Points]] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.template, self.raster, self.shapes)) != 1:
            raise ValueError("give one of template, raster and shapes")
        return self


class CameraSpec(Spec):
    """One pinhole camera."""

    name: str
    position: Vector
    yaw_deg: float
    pitch_deg: float = 0.0
    """Positive looks down."""
    roll_deg: float = 0.0
    fov_deg: Annotated[float, Field(gt=1, lt=170)] = 65.0
    """The horizontal field of view."""
    width: PositiveInt = 1600
    height: PositiveInt = 900
    principal_point: tuple[float, float] | None = None
    """In pixels from the left and the top. By default the image's centre."""


def _template(value: Any) -> Any:
    return {"template": value} if isinstance(value, str) else value


def _unless_default(rig: Any) -> Any:
    return None if isinstance(rig, str) and rig.lower() == "nuscenes" else rig


_MAP: Any = Literal["straight", "crossroads", "curve"] | MapSpec | None
_RIG: Any = Literal["nuscenes"] | list[CameraSpec] | None


class SceneSpec(Spec):
    """A whole scene file. Metres are in the ego frame: x forward, y left and z up."""

    version: Literal[1, "1"] = 1
    prompt: str = ""
    boxes: list[BoxSpec] = Field(default_factory=list, max_length=MAX_BOXES)
    map: Annotated[MapSpec | None, BeforeValidator(_template, json_schema_input_type=_MAP)] = None
    rig: Annotated[list[CameraSpec] | None, BeforeValidator(_unless_default, json_schema_input_type=_RIG)] = None
    ego: MotionSpec = MotionSpec()
    duration: Seconds | None = None

    @property
    def seconds(self) -> float:
        """How long it lasts as a clip: `duration`, or until the last waypoint, or else 2 s."""
        ends = [motion.waypoints[-1][0] for motion in (self.ego, *self.boxes) if motion.waypoints]
        return self.duration or max(ends, default=2.0)
