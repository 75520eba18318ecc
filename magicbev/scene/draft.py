"""A scene as someone edits it, with its way back and the clip that it starts."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import shapely

from magicbev.errors import InputError, unknown
from magicbev.scene.perception import STEP
from magicbev.scene.scene import Clip, Lazy, Scene
from magicbev.storage import digest

TOOLS = {
    "Select": "Click an object.",
    "Add": "Click where the new object is to stand.",
    "Move": "Click an object, and then where it is to go.",
    "Turn": "Click an object, and then where it is to face.",
    "Delete": "Click the object to remove.",
}
_NEAR = 0.8  # metres from a box that count as on it


@dataclass(eq=False)
class Draft:
    """`clip` is what would follow without the edits. Its first frame is the one to edit."""

    clip: Clip
    selected: int | None = None
    _edits: list[Scene] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first = _tracked(self.clip[0])

    @property
    def scene(self) -> Scene:
        """As it now is."""
        return self._edits[-1] if self._edits else self._first

    def click(self, tool: str, place: np.ndarray, label: str = "car") -> None:
        """Use one of `TOOLS` at this x and y."""
        if tool not in TOOLS:
            raise unknown("tool", tool, TOOLS)
        scene, under, chosen = self.scene, self._under(place), self.selected
        if tool == "Add":
            self._edit(_tracked(scene.add_box(label, place.round(2)), len(self._edits)), len(scene.boxes))
        elif tool == "Delete" and under is not None:
            self._edit(scene.remove_box(under), None)
        elif tool in ("Select", "Delete") or chosen is None or under not in (None, chosen):
            self.selected = under
        else:
            forward, left = place - scene.boxes.centers[chosen, :2]
            turn = np.arctan2(left, forward) - scene.boxes.yaws[chosen]
            self._edit(
                scene.move_box(chosen, forward, left) if tool == "Move" else scene.turn_box(chosen, turn), chosen
            )

    def undo(self) -> None:
        """Take back the last edit."""
        if not self._edits:
            raise InputError("There is nothing to undo.")
        self._edits.pop()
        self.selected = None

    def played(self, frames: int | None = None) -> Clip:
        """The edited clip. What was added, moved or turned goes on at its own velocity, and all else as it did."""
        # A single frame has nothing after it, so there everything goes on at its velocity.
        count = min(len(self.clip), frames or len(self.clip)) if len(self.clip) > 1 else frames or 1
        return replace(self.clip, frames=Lazy(partial(_later, self.clip, self._first, self.scene), range(count)))

    def _edit(self, scene: Scene, selected: int | None) -> None:
        self._edits.append(scene)
        self.selected = selected

    def _under(self, place: np.ndarray) -> int | None:
        distances = shapely.distance(shapely.polygons(self.scene.boxes.footprints), shapely.Point(place))
        return int(distances.argmin()) if distances.min(initial=np.inf) < _NEAR else None


def _tracked(scene: Scene, salt: int = -1) -> Scene:
    notes = scene.boxes.notes.copy()
    notes["track"] = [track or digest("draft", salt, row) for row, track in enumerate(notes["track"])]
    return replace(scene, boxes=replace(scene.boxes, notes=notes))


def _later(clip: Clip, first: Scene, edited: Scene, index: int) -> Scene:
    if not index:
        return edited
    before, after = (dict(zip(s.boxes.notes["track"], s.boxes.corners, strict=True)) for s in (first, edited))
    untouched = {track for track in before.keys() & after.keys() if np.array_equal(before[track], after[track])}
    changed = (before.keys() | after.keys()) - (untouched if len(clip) > 1 else set())
    scene = clip[index] if len(clip) > 1 else replace(first, timestamp=first.timestamp + 1e6 * STEP * index)
    own = edited.boxes[np.isin(edited.boxes.notes["track"], list(changed))]
    moves = np.nan_to_num(own.velocities) * (scene.timestamp - first.timestamp) / 1e6
    own = replace(own, centers=own.centers + np.pad(moves, ((0, 0), (0, 1))))
    own = own.transformed(np.linalg.inv(scene.world_from_ego) @ first.world_from_ego)
    return scene.with_boxes(scene.boxes[~np.isin(scene.boxes.notes["track"], list(changed))] + own)
