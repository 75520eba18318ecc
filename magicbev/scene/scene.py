"""The scene: one moment's layout, rig and prompt. A clip is scenes in a row."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from PIL import Image

from magicbev.errors import InputError
from magicbev.scene import frames
from magicbev.scene.bev_map import BevMap
from magicbev.scene.boxes import Boxes
from magicbev.scene.edits import Edits
from magicbev.scene.rig import Rig
from magicbev.scene.schema import MapSpec, SceneSpec
from magicbev.storage import digest, read_typed, validate

if TYPE_CHECKING:
    from magicbev.scene.raycast import Solids

T = TypeVar("T")


class Recording(ABC):
    """What the sensors saw at one moment, read or rendered only when asked for."""

    synthetic_lidar = True
    """Whether the sweep was cast, not measured."""
    pose_sign = 1
    """Of the ego quaternion's scalar part as it was stored. It changes no pose, but published heads have learned it."""

    @abstractmethod
    def images(self) -> list[Image.Image]:
        """One RGB image per camera, of the rig's sizes."""

    def reduced_images(self, least: Sequence[tuple[int, int]]) -> list[Image.Image]:
        """The images, perhaps scaled down to no less than these heights and widths, if that is quicker."""
        return self.images()

    @abstractmethod
    def lidar(self) -> np.ndarray | None:
        """(N, 5) float32 x, y, z, intensity and ring in the LiDAR's frame, or None where there is no sweep."""

    @property
    def has_lidar(self) -> bool:
        """Whether there is a sweep."""
        return self.lidar() is not None

    def occluders(self) -> "Solids | None":
        """What hides boxes without being one, such as buildings, where that is known."""
        return None


@dataclass(frozen=True, eq=False)
class Pictures(Recording):
    """Images that are in memory, such as a pipeline's."""

    views: Sequence[Image.Image]
    rest: Recording | None = None
    """Where the LiDAR comes from."""

    def __post_init__(self) -> None:
        for name in ("synthetic_lidar", "pose_sign") if self.rest else ():
            object.__setattr__(self, name, getattr(self.rest, name))

    def images(self) -> list[Image.Image]:
        return list(self.views)

    def lidar(self) -> np.ndarray | None:
        return self.rest.lidar() if self.rest else None

    @property
    def has_lidar(self) -> bool:
        return bool(self.rest and self.rest.has_lidar)


@dataclass(frozen=True, eq=False)
class Scene(Edits):
    """One immutable moment. `prompt`, `bev_map`, `boxes` and `rig` take whatever the pipeline takes."""

    prompt: str = ""
    bev_map: BevMap = None  # type: ignore[assignment]
    """None is a plain straight road, a name is a road template, and a bare array is MagicDrive's raster."""
    boxes: Boxes = field(default_factory=Boxes)
    rig: Rig = field(default_factory=Rig.nuscenes)
    world_from_ego: np.ndarray = field(default_factory=lambda: np.eye(4))
    """The reference pose, at the LiDAR's timestamp."""
    world_from_exposures: np.ndarray | None = None
    """(V, 4, 4) the ego's pose when each camera fired, if that is not the reference pose."""
    timestamp: float = 0
    """In microseconds."""
    token: str = ""
    location: str = ""
    """The name of the dataset's map."""
    ignored: Boxes = field(default_factory=Boxes)
    """A dataset's annotations outside the ten classes."""
    can_bus: dict[str, np.ndarray] | None = None
    """The nearest CAN bus pose message: `pos`, `orientation`, `vel`, `accel` and `rotation_rate`."""
    recording: Recording | None = None
    in_lapse: bool = False
    """Whether the driver erred on purpose in the half second before it. No planner is to imitate that."""

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            raise InputError(f"A prompt must be text, got {type(self.prompt).__name__}.")
        rig = Rig.nuscenes() if self.rig is None else self.rig
        rig = rig if isinstance(rig, Rig) else Rig.from_cameras(rig)
        bev_map: Any = "straight" if self.bev_map is None else self.bev_map
        if not isinstance(bev_map, BevMap):
            bev_map = BevMap.template(bev_map) if isinstance(bev_map, str) else BevMap.from_magicdrive(bev_map, rig)
        object.__setattr__(self, "rig", rig)
        object.__setattr__(self, "bev_map", bev_map)
        object.__setattr__(self, "boxes", Boxes.from_list(self.boxes))
        object.__setattr__(self, "world_from_ego", frames.checked_poses(self.world_from_ego, "world_from_ego"))

    @cached_property
    def cameras(self) -> Rig:
        """The rig with each camera where it was when it fired. Project with this one."""
        return self.rig.exposed(self.world_from_ego, self.world_from_exposures)

    def with_images(self, images: Sequence[Image.Image], keep_width: float = 1.0) -> "Scene":
        """With a pipeline's images as its own. The rig is cut as they were, given that pipeline's `info.keep_width`."""
        if len(images) != len(self.rig):
            raise InputError(f"The scene has {len(self.rig)} cameras, and there are {len(images)} images.")
        sizes = [[image.height, image.width] for image in images]
        rig = self.rig if sizes == self.rig.image_sizes.tolist() else self.rig.cropped(images[0].size[::-1], keep_width)
        return replace(self, rig=rig, recording=Pictures(images, self.recording))

    def doubts(self) -> list[str]:
        """A sentence for each box that no camera sees, that overlaps another, or that floats."""
        from magicbev.scene.doubts import doubts

        return doubts(self)

    def images(self, least: Sequence[tuple[int, int]] | None = None) -> list[Image.Image]:
        """What each camera recorded, for a scene from a dataset or the simulator. See `Recording.reduced_images`."""
        if self.recording is None:
            raise InputError("This scene is only a layout, and has no images. Draw them with the pipeline.")
        return self.recording.images() if least is None else self.recording.reduced_images(least)

    @classmethod
    def from_file(cls, path: str | Path) -> "Scene":
        """Read a YAML or JSON scene file. If things move in it, this is its first moment."""
        return _read(Path(path))[0]

    def to_file(self, path: str | Path) -> None:
        """Write its layout, rig and prompt as a YAML scene file, to the millimetre. Hidden boxes are left out."""
        from magicbev.scene.saving import write_scene

        write_scene(self, Path(path))


def _read(path: Path) -> tuple[Scene, SceneSpec]:
    content = read_typed(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a scene file. It should hold the keys prompt and boxes.")
    spec = validate(SceneSpec, content, path)
    try:
        rig = Rig.from_cameras(spec.rig) if spec.rig else Rig.nuscenes()
        return Scene(spec.prompt, _load_map(spec.map, path.parent), Boxes.from_list(spec.boxes), rig), spec
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _load_map(spec: MapSpec | None, folder: Path) -> Any:
    if spec is None or spec.template is not None:
        return spec and spec.template
    if spec.raster is None:
        return BevMap.from_shapes(spec.shapes or {})
    try:
        return np.load(folder / spec.raster, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"map.raster must name a .npy file: {error}") from None


@dataclass(frozen=True, eq=False)
class Clip:
    """Consecutive scenes of one drive. A box keeps its `notes["track"]` from one to the next."""

    name: str
    frames: Sequence[Scene]
    token: str = ""
    log: dict[str, str] = field(default_factory=dict)
    """The dataset's record of the drive, if the clip is from one."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Scene:
        return self.frames[index]

    @property
    def origin(self) -> str:
        """What a recorded clip has in common with all that are generated from it, and with no other."""
        return digest(self.name, self.log.get("token"))[:12]

    @property
    def interval(self) -> float:
        """The mean seconds from one frame to the next; NaN for a single frame."""
        return (self[-1].timestamp - self[0].timestamp) / 1e6 / (len(self) - 1) if len(self) > 1 else np.nan

    @classmethod
    def from_file(cls, path: str | Path, frame_rate: float = 2.0) -> "Clip":
        """Read a scene file, and let its boxes and the ego car move as it says."""
        from magicbev.scene.motion import animated

        return animated(*_read(Path(path)), Path(path).stem, frame_rate)

    def at_rate(self, frame_rate: float) -> "Clip":
        """With layouts interpolated to so many frames a second. Those between the old frames have no recording."""
        from magicbev.scene.motion import interpolated

        return interpolated(self, frame_rate)

    def index_at(self, timestamp: float) -> int | None:
        """Which frame has this timestamp, if any."""
        index = bisect_left(self.frames, timestamp, key=lambda scene: scene.timestamp)
        return index if index < len(self) and self[index].timestamp == timestamp else None


class Lazy(Sequence[T]):
    """A sequence whose items are made when they are asked for, so that a long one costs no memory."""

    def __init__(self, make: Callable[[int], T], indices: Sequence[int]) -> None:
        self._make, self._indices = make, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Lazy[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Lazy[T]":
        if isinstance(index, slice):
            return Lazy(self._make, self._indices[index])
        return self._make(self._indices[index])
