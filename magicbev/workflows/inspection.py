"""A judge that holds samples against their labels, once it has been calibrated on images that are known to be right."""

import json
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from magicbev.data import simulator
from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.metrics.sightings import Calibration, Sightings
from magicbev.scene import Observation, Scene, sensing
from magicbev.storage import cache_folder, digest, write_json
from magicbev.workflows.judging import Follower, Judge

_VERSION, _FRAMES, _LEAST_FRAMES = 2, 200, 100
_SEED = 10**6  # of the simulator's clips for calibration


class Inspector:
    """Frames are judged one by one, or an object that is missing from one would be remembered from the one before.

    Args:
        trusted: labelled images to calibrate on. With too few or none, simulator imagery has the simulator's own.
    """

    def __init__(self, judge: Judge, trusted: Source | None, imagery: str | None) -> None:
        self.judge = judge
        if imagery == "simulator" and (not trusted or sum(map(len, trusted.clips)) < _LEAST_FRAMES):
            clips = simulator.simulate(_FRAMES // 2, simulator.HELD_OUT_FRAMES, _SEED)
            trusted = Source("the simulator", clips, f"calibration-{simulator.VERSION}", imagery)
        if trusted is None:
            raise InputError("The judge has to be calibrated on real images with their labels. Give --reference.")
        self.trusted = trusted

    @cached_property
    def calibration(self) -> Calibration:
        """Made once for each judge and source, and kept in the user's cache."""
        trusted = self.trusted
        key = digest(_VERSION, self.judge.record, trusted.name, trusted.fingerprint, [c.origin for c in trusted.clips])
        (path := cache_folder() / "calibration" / f"{key}.json").parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                scenes = tqdm(trusted.spread(_FRAMES), "Calibrating the judge", unit="sample")
                write_json(path, asdict(Calibration.of(map(self.sightings, scenes))))
        return Calibration(**json.loads(path.read_bytes()))

    @property
    def record(self) -> dict[str, Any]:
        """Which judge, calibrated on what."""
        return self.judge.record | {"calibrated_on": self.trusted.name}

    def sightings(self, scene: Scene) -> Sightings:
        """What the judge finds in a scene's images."""
        head, scene = self.judge.head, sensing.observed(scene)
        prediction = Follower(head, temporal=False).predict(Observation.of(scene, head.needs_lidar))
        if prediction.boxes is None:
            raise InputError(f"{self.judge.name} finds no boxes, so it cannot check labels. Use bevdet or uniad.")
        return Sightings.of(scene, prediction)

    def verdict(self, scene: Scene, source: Scene | None = None) -> dict[str, Any]:
        """See `Calibration.verdict`. `source` is the same layout with its true images."""
        own = self.sightings(scene)
        verdict = self.calibration.verdict(own)
        if verdict["accepted"] or source is None:
            return verdict
        return self.calibration.verdict(own, self.sightings(replace(source, boxes=scene.boxes)))
