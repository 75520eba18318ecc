"""Let a planner drive through a source's scenes, on images that are drawn from wherever it gets to."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from magicbev.data.courses import PATIENCE, Course, open_courses
from magicbev.errors import InputError
from magicbev.heads import Head
from magicbev.journal import Journal
from magicbev.metrics import driving
from magicbev.scene.perception import STEP
from magicbev.storage import check_seed, derived_seed, file_name
from magicbev.viz import pages
from magicbev.viz.overview import with_plan
from magicbev.viz.video import write_video
from magicbev.workflows import chauffeur
from magicbev.workflows.closed_loop import Trip, blind_driver, recorded_driver
from magicbev.workflows.judging import Judge
from magicbev.workflows.painter import Painter
from magicbev.workflows.processes import team
from magicbev.workflows.results import conclude

FORMAT_VERSION = 1
_CONTROLS = {"recorded": recorded_driver, "blind": blind_driver}
_PICTURED = 6


def drive(
    source: str | Path,
    out: str | Path,
    head: str | Head = "thinktwice",
    *,
    images: str = "generated",
    model: Any = None,
    split: str | None = None,
    seed: int = 0,
    limit: int | None = None,
    **drawing: Any,
) -> dict[str, Any]:
    """Write `drive.json`, `report.html` and a video of each route to `out`, and return the first.

    Run again, it resumes. Under `accelerate launch` each process drives some of the routes.

    Args:
        source: a scene file whose ego car moves, a dataroot, or `sim:N` for N of the 20 held-out routes.
        head: `NAME`, `NAME=WEIGHTS` or a head that gives a plan.
        images: `generated`, or `rendered` for the simulator's own pictures.
        model, drawing: the generator, and the options of `Painter.of`.
        limit: only the first so many routes.
    """
    out, processes = Path(out), team()
    Journal.check(out)
    check_seed(seed)
    data, courses = open_courses(source, split, limit)
    painter = Painter.unless_rendered(images, model, data, processes.device, video=True, **drawing)
    if painter and (rate := painter.pipe.video_settings().frame_rate) not in (None, 1 / STEP):
        raise InputError(f"These weights draw {rate:g} frames a second, and a drive has 2. Give an image model.")
    imagery = painter.pipe.info.imagery if painter else "simulator"
    judge = Judge.of(head, imagery, processes.device)
    cameras: Any = partial(chauffeur.generated, pipe=painter.pipe, **painter.options) if painter else chauffeur.rendered

    job = data.identity | {"routes": len(courses), "seed": seed}
    job |= {"images": images, "imagery": imagery, "generator": painter and painter.record, "head": judge.record}
    journal = Journal(out, job, processes)

    def work(number: int) -> dict[str, Any]:
        course = courses[number]
        own_seed, video = derived_seed(seed, course.name), f"videos/{file_name(number, course.name)}.mp4"
        return _drive(course, judge, partial(cameras, course, own_seed), out, video)

    with journal.open():
        entries = list(journal.results(work, len(courses), "Driving", "route"))
        warnings = judge.doubts(imagery, (course.clip[0].rig for course in courses[:50]))
        result = _summary(entries, job | {"score": driving.VERSION, "time_limit": f"{PATIENCE:g} times the recorded"})
        result["protocol"]["warnings"] = warnings
        if processes.is_main_process:
            worst = sorted(entries, key=lambda entry: entry["route"]["driving_score"])[:_PICTURED]
            pages.write(out / "report.html", "drive", **result, pictured=worst)
            conclude(out / "drive.json", result)
    return result


def _drive(course: Course, judge: Judge, cameras: Callable[[], Any], out: Path, video: str) -> dict[str, Any]:
    driver, pictures = chauffeur.Chauffeur(judge, cameras()), list[Image.Image]()
    trip = Trip(course, driver)

    def frames() -> Iterator[Image.Image]:
        for turn, plan in trip.steps():
            caption = f"{turn.seconds:.1f} s, {trip.car.speed:.1f} m/s. The plan is blue, and the route green."
            pictures[:] = [with_plan(driver.shown, plan, turn.route, caption)]
            yield pictures[0]

    write_video(out / video, frames(), 1 / STEP)
    controls = {name: Trip(course, make(course)).finished() for name, make in _CONTROLS.items()}
    return {"route": trip.finished() | {"video": video}, "controls": controls, "picture": pages.data_url(pictures[0])}


def _summary(entries: list[dict[str, Any]], protocol: dict[str, Any]) -> dict[str, Any]:
    routes = [entry["route"] for entry in entries]
    overall, intervals = driving.overall(routes)
    controls = {name: driving.overall([entry["controls"][name] for entry in entries])[0] for name in _CONTROLS}
    result = {"format_version": FORMAT_VERSION, "overall": overall, "intervals": intervals, "controls": controls}
    return result | {"routes": routes, "protocol": protocol}
