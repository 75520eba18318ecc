"""Run a head on images that need no labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from magicbev.data.folders import open_folder
from magicbev.data.sources import open_source
from magicbev.errors import InputError
from magicbev.heads import Head
from magicbev.journal import Journal
from magicbev.scene import BevMap, Boxes, Clip, Prediction, Scene
from magicbev.scene.saving import box_entries
from magicbev.storage import file_name
from magicbev.viz.overview import marks, overview
from magicbev.workflows.judging import Follower, Judge
from magicbev.workflows.processes import team
from magicbev.workflows.results import conclude
from magicbev.workflows.timeline import Timeline

FORMAT_VERSION = 1


def predict(
    source: str | Path,
    out: str | Path,
    head: str | Head = "bevdet",
    *,
    split: str | None = None,
    limit: int | None = None,
) -> dict[str, Any]:
    """Write `predictions.json` and a picture of each sample to `out`, and return the first. Run again, it resumes.

    Args:
        source: a folder of images with a calibration file, or any source that has images.
        head: `NAME`, `NAME=WEIGHTS` or a head that finds boxes or plans.
    """
    out, processes = Path(out), team()
    Journal.check(out)
    data = (open_folder(Path(source)) or open_source(source, split)).limited(limit)
    if data.imagery is None:
        raise InputError(f"{source} is only a layout. Draw it with `magicbev generate` first.")
    judge = Judge.of(head, data.imagery, processes.device)
    protocol = data.identity | {"limit": limit, "head": judge.record}
    journal = Journal(out, protocol, processes)

    def work(number: int) -> list[dict[str, Any]]:
        clip, samples = data.clips[number], []
        timeline, follower = Timeline(clip), Follower(judge.head, data.is_video, lidar=data.drawn is None)
        for frame, scene in enumerate(clip.frames):
            scene = scene.with_images(scene.images())
            if prediction := follower.follow(scene, timeline, timeline.steps.get(frame) if judge.head.future else None):
                prediction = _usable(prediction, clip, judge)
                picture = f"pictures/{file_name(number, clip.name)}-{frame:04}.jpg"
                _save_picture(scene, prediction, out / picture)
                named = {"clip": clip.name, "frame": frame, "token": scene.token or None, "picture": picture}
                samples.append(named | _entry(prediction))
        return samples

    with journal.open():
        samples = [each for own in journal.results(work, len(data.clips), "Predicting", "clip") for each in own]
        warnings = judge.doubts(data.imagery, [data.clips[0][0].rig])
        result = {"format_version": FORMAT_VERSION, "protocol": protocol | {"warnings": warnings}, "samples": samples}
        if processes.is_main_process:
            conclude(out / "predictions.json", result, indent=None)
    return result


def _usable(prediction: Prediction, clip: Clip, judge: Judge) -> Prediction:
    """A plan that was made without the car's speed would be one for a car that stands."""
    if len(clip) == 1 and clip[0].can_bus is None:
        if prediction.boxes is None:
            raise InputError(
                f"{judge.name} finds no boxes, and to forecast it needs the car's motion, which {clip.name} lacks. "
                "Convert your recordings and their poses with `magicbev ingest`."
            )
        return replace(prediction, plan=None)
    if prediction.boxes is None and prediction.plan is None:
        raise InputError(f"{judge.name} gives neither boxes nor a plan. Use `magicbev score` to see its forecasts.")
    return prediction


def _entry(prediction: Prediction) -> dict[str, Any]:
    pairs = zip(box_entries(prediction.boxes or Boxes()), prediction.scores.round(4).tolist(), strict=True)
    boxes = None if prediction.boxes is None else [box | {"score": score} for box, score in pairs]
    return {"boxes": boxes, "plan": None if prediction.plan is None else prediction.plan.round(3).tolist()}


def _save_picture(scene: Scene, prediction: Prediction, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    bare = replace(scene, boxes=Boxes(), bev_map=scene.bev_map if scene.token else BevMap.from_shapes({}))
    overview(bare, scene.images(), **marks(scene, [prediction])).save(path, quality=90)
