"""What people may type for a box, a map, a rig or a scene: the scene file format."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from magicbev.scene.classes import DEFAULT_SIZES, class_id
from magicbev.scene.frames import to_numpy
from magicbev.storage import Spec

Metres = Annotated[float, Field(ge=-1000, le=1000)]
Length = Annotated[float, Field(ge=0.001, le=1000)]
Vector = tuple[Metres, Metres, Metres]
Points = list[tuple[float, float]]


class BoxSpec(Spec):
    """One box. Without a size it has its class's; without a z it stands on the ground."""

    label: Annotated[int, BeforeValidator(class_id)]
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

    def resolved(self) -> tuple[list[float], Vector, float, int]:
        """Centre, size, yaw and class, with the defaults filled in."""
        size = self.size or DEFAULT_SIZES[self.label]
        yaw = math.radians(self.yaw_deg or 0) if self.yaw is None else self.yaw
        return [*self.center, size[2] / 2][:3], size, yaw, self.label


class MapSpec(Spec):
    """A road template, a `.npy` file with MagicDrive's raster, or shapes by layer."""

    template: Annotated[str, AfterValidator(str.lower)] | None = None
    raster: Path | None = None
    shapes: dict[str, list[Points]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"template": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.template, self.raster, self.shapes)) != 1:
            raise ValueError("give one of template, raster and shapes")
        return self


class CameraSpec(Spec):
    """One pinhole camera, with its principal point at the image's centre."""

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


class SceneSpec(Spec):
    """A whole scene file."""

    version: Literal[1, "1"] = 1
    prompt: str = ""
    boxes: list[BoxSpec] = Field(default_factory=list)
    map: MapSpec | None = None
    rig: Annotated[list[CameraSpec] | None, BeforeValidator(lambda rig: None if rig == "nuscenes" else rig)] = None
