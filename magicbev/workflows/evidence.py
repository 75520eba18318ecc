"""One pass over the data: everything that a score is computed from, gathered clip by clip."""

import math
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
from magicbev.metrics.tallies import Tally
from magicbev.scene import Clip, Prediction, Scene, outcomes, sensing
from magicbev.scene.captions import conditions
from magicbev.scene.perception import PATH_STEPS, true_segmentation
from magicbev.scene.scene import Pictures
from magicbev.viz.forecast import Outlook
from magicbev.workflows.judging import Follower, Judge
from magicbev.workflows.references import Counterparts
from magicbev.workflows.timeline import HORIZONS, Timeline

OWN, REFERENCE, REDUCED = "value", "reference", "reference_reduced"
"""The sets of images: the data's, the reference's, and the reference's at the generator's resolution."""
SHUFFLED, _OUTLOOKS = "shuffled", 3


@dataclass(frozen=True, eq=False)
class Evidence:
    """Of one frame. The dictionaries are by set of images, then by judge or kind of feature."""

    clip: int
    frame: int
    token: str
    timestamp: float
    conditions: list[str]
    labels: Labels
    masks: dict[str, np.ndarray] | None = None
    paths: np.ndarray | None = None
    """Where the labels go, if a head forecasts."""
    predictions: dict[str, list[Prediction | None]] = field(default_factory=dict)
    tallies: dict[int, dict[str, Tally]] = field(default_factory=dict)
    """By forecasting judge, and then by set of images, control or baseline."""
    outlooks: dict[int, Image.Image] = field(default_factory=dict)
    synthetic: set[str] = field(default_factory=set)
    """The sensors whose data was made from the layout."""
    had_history: list[bool] = field(default_factory=list)
    overlaps: dict[str, np.ndarray] = field(default_factory=dict)
    motion: dict[str, np.ndarray] = field(default_factory=dict)
    features: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)


class Examiner:
    """Shows each frame's images, and the reference's of the same sample, to every judge."""

    def __init__(
        self,
        data: Source,
        reference: Source | None,
        judges: Sequence[Judge],
        extractors: dict[str, Extractor],
        lidar: bool,
    ) -> None:
        self._lidar = lidar
        self.data, self.judges, self.extractors = data, judges, extractors
        self.looks = bool(judges or extractors)
        self._references = Counterparts(reference) if reference else None
        self.given = self._marked("given")
        """Samples that a video started from. They were not generated, so they serve only as history."""
        self.interpolated = self._marked("interpolated") if reference else set()
        """Samples between the reference's, which are left out so that both sets show the same moments."""

    def reference_of(self, clip: Clip, scene: Scene) -> Scene | None:
        """The reference's scene of the same moment."""
        if self._references is None:
            return None
        if (other := self._references.of(clip, scene)) is None:
            raise InputError(
                f"The reference lacks sample {scene.token} of {clip.name}. Give the dataset whose layouts these are."
            )
        return other

    def examine(self, number: int) -> list[Evidence]:
        """The evidence of one clip."""
        clips, results = self.data.clips, []
        clip, timeline, other = clips[number], self._timeline(number), self._timeline((number + 1) % len(clips))
        is_close = clip.interval <= temporal.MAX_INTERVAL
        followers: dict[str, list[Follower]] = {}
        latest: dict[str, tuple[float, temporal.Seen]] = {}
        for frame, scene in enumerate(clip.frames):
            if scene.token in self.interpolated:
                continue
            step = timeline.steps.get(frame) if any(judge.head.future for judge in self.judges) else None
            scene = sensing.observed(scene)  # what buildings hide cannot be found
            labels = Labels(scene.boxes, scene.ignored, scene.world_from_ego)
            evidence = Evidence(number, frame, scene.token, scene.timestamp, conditions(scene.prompt), labels)
            for name, shown in self._image_sets(clip, scene).items():
                own = followers.setdefault(
                    name, [Follower(each.head, self.data.is_video, self._lidar) for each in self.judges]
                )
                evidence.predictions[name] = [each.follow(shown, timeline, step) for each in own]
                if name == OWN:
                    evidence.had_history.extend(follower.had_history for follower in own)
                if name == REDUCED:
                    continue
                # Both sets take one path: cut to what the generator drew, at its size.
                images, cameras = self._drawn_part(shown), shown.cameras
                cameras = cameras.cropped(*self.data.drawn) if self.data.drawn else cameras
                evidence.overlaps[name] = overlap_errors(images, cameras)
                evidence.features[name] = {kind: extract(images) for kind, extract in self.extractors.items()}
                if is_close:
                    seen = temporal.Seen.of(images, scene, cameras)
                    if name in latest and scene.timestamp - latest[name][0] <= 1e6 * temporal.MAX_INTERVAL:
                        evidence.motion[name] = temporal.motion_errors(latest[name][1], seen)
                    latest[name] = scene.timestamp, seen
            if scene.token in self.given:
                continue
            if any(each and each.segmentation for each in evidence.predictions.get(OWN, ())):
                evidence = replace(evidence, masks=true_segmentation(scene))
            results.append(evidence if step is None else self._with_forecasts(evidence, step, timeline, other))
        return results

    def _with_forecasts(self, evidence: Evidence, step: int, timeline: Timeline, other: Timeline) -> Evidence:
        """Grids and clouds are too large to keep, so they are scored at once, and shuffled against the next clip."""
        scene, clips, predictions = timeline.scenes[step], len(self.data.clips), evidence.predictions
        # A few clips are pictured, each at the last step that has every horizon.
        last = max(len(timeline.steps) - 1 - HORIZONS[-1], 0)
        is_pictured = step == last and evidence.clip % math.ceil(clips / _OUTLOOKS) == 0
        for index, own in enumerate(predictions[OWN]):
            if own is None or not self.judges[index].head.future:
                continue
            tallies = {name: timeline.tally(step, each[index] or own) for name, each in predictions.items()}
            tallies |= {SHUFFLED: other.tally(min(step, len(other.steps) - 1), own)} if clips > 1 else {}
            evidence.tallies[index] = tallies | timeline.baselines(step, own)
            if is_pictured:
                returns = {ahead: timeline.returns(step + ahead)[0] for ahead in HORIZONS if own.clouds}
                evidence.outlooks[index] = Outlook(scene, timeline.after(step), own, returns).picture()
            if own.clouds and timeline.returns(step)[1]:
                evidence.synthetic.add("LiDAR")
        evidence.synthetic.update(["CAN bus"] if scene.can_bus is None else [])
        light = {
            name: [p and replace(p, map=None, occupancy=None, clouds=None) for p in own]
            for name, own in predictions.items()
        }
        return replace(evidence, predictions=light, paths=outcomes.paths(scene, timeline.after(step), PATH_STEPS))

    def _timeline(self, number: int) -> Timeline:
        return Timeline(self.data.clips[number], self.interpolated)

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


def _loaded(scene: Scene, images: list[Image.Image]) -> Scene:
    return replace(scene, recording=Pictures(images, scene.recording))
