"""Variants of a source's clips: other light and weather, objects shifted and dropped, and rare classes added.

Each change holds through its clip, so tracks and velocities stay true, and a variant can be drawn as video.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

import numpy as np
import shapely

from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.scene import CLASSES, Boxes, Clip, Scene, captions, frames, placing, sensing, vehicle
from magicbev.scene.scene import Lazy
from magicbev.storage import digest

MAX_VARIANTS = 1000
_SURVEYED, _METRES, _RADIANS, _DROPPED = 200, 0.25, 0.04, 0.2
_ADDED, _STRETCH = 4, 30.0  # objects for each so many metres of the car's path
_STATES = {"pedestrian": "pedestrian.standing", "bicycle": "cycle.without_rider", "motorcycle": "cycle.without_rider"}
_STATES |= {"barrier": "", "traffic_cone": ""}


@dataclass(frozen=True, eq=False)
class Balance:
    """The chances with which variants get each class and each pair of light and sky: the rarer, the likelier."""

    classes: np.ndarray
    commonest: int
    weathers: list[tuple[str, str]]
    weather_chances: np.ndarray

    @classmethod
    def of(cls, scenes: Sequence[Scene], imagery: str) -> "Balance":
        """Against these scenes, for a generator of that imagery. nuScenes' captions know neither dusk nor fog."""
        counts = np.bincount(np.concatenate([scene.boxes.labels for scene in scenes]), minlength=len(CLASSES))
        weathers = list(product(captions.LIGHTS, captions.SKIES))
        weathers = [own for own in weathers if imagery == "simulator" or not {"dusk", "fog"} & set(own)]
        seen = Counter(word for scene in scenes for word in captions.light_and_sky(scene.prompt))
        lacks = np.array([sum(1 / (seen[word] + 0.05 * len(scenes)) for word in own) for own in weathers])
        rarity = 1 / (counts + 0.01 * counts.sum() + 1)
        return cls(rarity / rarity.sum(), int(counts.argmax()), weathers, lacks / lacks.sum())


def varied(source: Source, count: int, seed: int, imagery: str) -> Source:
    """`count` variants of each clip in its place. They keep its name, and so its split, and have new tokens."""
    if not 1 <= count <= MAX_VARIANTS:
        raise InputError(f"--variants must be from 1 to {MAX_VARIANTS}, got {count}.")
    balance, clips = Balance.of(source.spread(_SURVEYED), imagery), []
    for clip, number in product(source.clips, range(count)):
        token = digest("variant", clip.token or clip.name, seed, number)
        clips.append(replace(clip, token=token, frames=Lazy(partial(_frame, clip, token, balance), range(len(clip)))))
    return replace(source, clips=clips)


def _frame(clip: Clip, token: str, balance: Balance, index: int) -> Scene:
    scene, (weather, added) = sensing.observed(clip[index]), _plan(clip, token, balance)
    boxes = _retracked(scene.boxes, token)
    noise = np.array([_rng(track).normal(size=4) for track in boxes.notes["track"]]).reshape(-1, 4)
    shifts = frames.turn_level(np.linalg.inv(scene.world_from_ego), _METRES * noise[:, :2])
    boxes = replace(
        boxes, centers=boxes.centers + np.c_[shifts, 0 * shifts[:, 0]], yaws=boxes.yaws + _RADIANS * noise[:, 2]
    )
    chances = np.array([_rng(track, 1).random() for track in boxes.notes["track"]])
    kept = (boxes.labels != balance.commonest) | (chances >= _DROPPED)
    added = added.transformed(np.linalg.inv(scene.world_from_ego))
    boxes = boxes[kept] + added[np.linalg.norm(added.centers[:, :2], axis=1) < 60]
    scene = scene.with_boxes(boxes, _retracked(scene.ignored, token))
    return replace(scene, prompt=captions.with_conditions(scene.prompt, *weather), token=digest(token, index))


@lru_cache(maxsize=2)
def _plan(clip: Clip, token: str, balance: Balance) -> tuple[tuple[str, str], Boxes]:
    """A variant's light and sky, and the objects that it adds, in the world."""
    rng, scenes = _rng(token), list(clip.frames)
    weather = balance.weathers[rng.choice(len(balance.weathers), p=balance.weather_chances)]
    outlines: dict[str, list[np.ndarray]] = {}
    for scene in scenes:
        boxes = (scene.boxes + scene.ignored).transformed(scene.world_from_ego)
        outlines.setdefault("ego", []).append(frames.transform(scene.world_from_ego, vehicle.OUTLINE))
        for row, (track, outline) in enumerate(zip(boxes.notes["track"], boxes.footprints, strict=True)):
            outlines.setdefault(track or f"{scene.timestamp} {row}", []).append(outline)
    pairs = (np.r_[own[i], own[min(i + 1, len(own) - 1)]] for own in outlines.values() for i in range(len(own)))
    taken = shapely.union_all(shapely.convex_hull(shapely.multipoints(np.array(list(pairs)))))

    places = np.array([scene.world_from_ego[:2, 3] for scene in scenes])
    metres = np.linalg.norm(np.diff(places, axis=0), axis=1).sum()
    added = Boxes()
    for _ in range(round(_ADDED * (1 + metres / _STRETCH))):
        scene, label = scenes[rng.integers(len(scenes))], CLASSES[rng.choice(len(CLASSES), p=balance.classes)]
        local = shapely.transform(taken, partial(frames.transform, np.linalg.inv(frames.level(scene.world_from_ego))))
        box = placing.placed(scene, label, local, rng).transformed(scene.world_from_ego)
        added, taken = added + box, shapely.union_all([taken, *shapely.polygons(box.footprints)])
    notes = added.notes.copy()
    notes["track"] = [digest(token, "added", row) for row in range(len(notes))]
    notes["attributes"] = [_STATES.get(name, "vehicle.parked") for name in added.names]
    return weather, replace(added, notes=notes)


def _retracked(boxes: Boxes, token: str) -> Boxes:
    notes = boxes.notes.copy()
    notes["track"] = [digest(token, track or row) for row, track in enumerate(notes["track"])]
    return replace(boxes, notes=notes)


def _rng(token: str, purpose: int = 0) -> np.random.Generator:
    return np.random.default_rng([int(token, 16), purpose])
