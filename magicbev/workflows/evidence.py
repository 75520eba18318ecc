"""One pass over the data: everything that a score is computed from, gathered clip by clip."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.metrics import temporal
from magicbev.metrics.consistency import overlap_errors
from magicbev.metrics.detection import Labels
from magicbev.metrics.frechet import Extractor
from magicbev.scene import Clip, Prediction, Scene, sensing
from magicbev.scene.perception import true_segmentation
from magicbev.scene.scene import Pictures
from magicbev.workflows.judging import Follower, Judge

OWN, REFERENCE, REDUCED = "value", "reference", "reference_reduced"
"""The sets of images: the data's, the reference's, and the reference's at the generator's resolution."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """Of one frame. The dictionaries are by set of images, then by judge or kind of feature."""

    clip: int
    frame: int
    token: str
    conditions: list[str]
    labels: Labels
    masks: dict[str, np.ndarray] | None
    predictions: dict[str, list[Prediction]] = field(default_factory=dict)
    had_history: list[bool] = field(default_factory=list)
    overlaps: dict[str, np.ndarray] = field(default_factory=dict)
    motion: dict[str, np.ndarray] = field(default_factory=dict)
    features: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)


class Examiner:
    """Shows each frame's images, and the reference's of the same sample, to every judge."""

    def __init__(
        self, data: Source, reference: Source | None, judges: Sequence[Judge], extractors: dict[str, Extractor]
    ) -> None:
        self.data, self.judges, self.extractors = data, judges, extractors
        self.looks = bool(judges or extractors)
        self._references = None if reference is None else {clip.name: clip for clip in reference.clips}
        self.given = self._marked("given")
        """Samples that a video started from. They were not generated, so they serve only as history."""
        self.interpolated = self._marked("interpolated") if reference else set()
        """Samples between the reference's, which are left out so that both sets show the same moments."""

    def reference_of(self, clip: Clip, scene: Scene) -> Scene | None:
        """The reference's scene of the same moment."""
        if self._references is None:
            return None
        other = self._references.get(clip.name)
        at = None if other is None else other.index_at(scene.timestamp)
        if other is None or at is None or other[at].token != scene.token:
            raise InputError(
                f"The reference lacks sample {scene.token} of {clip.name}. Give the dataset whose layouts these are."
            )
        return other[at]

    def examine(self, number: int) -> list[Evidence]:
        """The evidence of one clip."""
        clip, results = self.data.clips[number], []
        interval = clip.interval
        followers: dict[str, list[Follower]] = {}
        latest: dict[str, tuple[float, temporal.Seen]] = {}
        for frame, scene in enumerate(clip.frames):
            if scene.token in self.interpolated:
                continue
            scene = sensing.observed(scene)  # what buildings hide cannot be found
            labels = Labels(scene.boxes, scene.ignored, scene.world_from_ego)
            evidence = Evidence(number, frame, scene.token, conditions(scene.prompt), labels, None)
            for name, shown in self._image_sets(clip, scene).items():
                own = followers.setdefault(name, [Follower(each.head, self.data.is_video) for each in self.judges])
                evidence.predictions[name] = [follower.predict(shown) for follower in own]
                if name == OWN:
                    evidence.had_history.extend(follower.had_history for follower in own)
                if name == REDUCED:
                    continue
                # Both sets take one path: cut to what the generator drew, at its size.
                images, cameras = self._drawn_part(shown), shown.cameras
                cameras = cameras.cropped(*self.data.drawn) if self.data.drawn else cameras
                evidence.overlaps[name] = overlap_errors(images, cameras)
                evidence.features[name] = {kind: extract(images) for kind, extract in self.extractors.items()}
                if interval <= temporal.MAX_INTERVAL:
                    seen = temporal.Seen.of(images, scene, cameras)
                    if name in latest and scene.timestamp - latest[name][0] <= 1e6 * temporal.MAX_INTERVAL:
                        evidence.motion[name] = temporal.motion_errors(latest[name][1], seen)
                    latest[name] = scene.timestamp, seen
            if any(prediction.segmentation for prediction in evidence.predictions.get(OWN, ())):
                evidence = replace(evidence, masks=true_segmentation(scene))
            if scene.token not in self.given:
                results.append(evidence)
        return results

    def _marked(self, note: str) -> set[str]:
        return {sample["token"] for sample in self.data.record.get("samples", ()) if sample.get(note)}

    def _image_sets(self, clip: Clip, scene: Scene) -> dict[str, Scene]:
        if not self.looks:
            return {}
        sets = {OWN: _loaded(scene, scene.images())}
        if (other := self.reference_of(clip, scene)) is not None:
            sets[REFERENCE] = other = _loaded(other, other.images())
            crops = other.rig.crops(*self.data.drawn) if self.data.drawn else []
            if any(crop.source != crop.size for crop in crops):
                pairs = zip(crops, other.images(), strict=True)
                sets[REDUCED] = _loaded(other, [crop.undo(crop.apply(image)) for crop, image in pairs])
        return sets

    def _drawn_part(self, scene: Scene) -> list[Image.Image]:
        if not self.data.drawn:
            return scene.images()
        crops = scene.rig.crops(*self.data.drawn)
        return [crop.apply(image) for crop, image in zip(crops, scene.images(), strict=True)]


def conditions(prompt: str) -> list[str]:
    """The light and the weather that a caption names. One that names no light is by day."""
    words = {word for word in ("dusk", "night", "rain", "fog") if re.search(rf"\b{word}", prompt, re.IGNORECASE)}
    return sorted(words | ({"day"} if not words & {"dusk", "night"} else set()))


def _loaded(scene: Scene, images: list[Image.Image]) -> Scene:
    return replace(scene, recording=Pictures(images, scene.recording))
