"""Where does a head fail? One factor is changed at a time, over fixed scenes and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from magicbev.data.simulator import IMAGE_SIZE
from magicbev.data.simulator.stage import Stage
from magicbev.data.sources import open_source
from magicbev.errors import InputError, unknown
from magicbev.heads import Head
from magicbev.journal import Journal
from magicbev.metrics import weaknesses
from magicbev.scene import Scene, factors, sensing
from magicbev.scene.factors import FACTORS, OF_RIG, Setting
from magicbev.storage import check_seed, file_name
from magicbev.viz import overview, pages
from magicbev.viz.overview import marks
from magicbev.workflows import trials
from magicbev.workflows.judging import Judge
from magicbev.workflows.painter import Painter
from magicbev.workflows.processes import team
from magicbev.workflows.results import conclude

FORMAT_VERSION = 1
_PICTURED, _FEW = 5, 10


def probe(
    source: str | Path,
    out: str | Path,
    head: str | Head = "bevdet",
    *,
    judge: str | Head | None = None,
    images: str = "generated",
    model: Any = None,
    split: str | None = None,
    factors: Sequence[str] = (),
    scenes: int = 12,
    seeds: int = 1,
    seed: int = 0,
    **drawing: Any,
) -> dict[str, Any]:
    """Write `probe.json`, `report.html` and a scene file of each failure to `out`, and return the first.

    Run again, it resumes. Under `accelerate launch` each process runs some of the trials.

    Args:
        judge: a second head, which tells whether an object was there to be seen. On simulator imagery it is by default
            the built-in `bevdet`, or `uniad` if that is the head.
        images: `generated`, or `rendered` for the simulator's own pictures.
        model, drawing: the generator, and the options of `Painter.of`.
        factors: by default all.
        scenes, seeds: how many of the source's scenes, and how many seeds for each, counted from `seed`.
    """
    out, processes = Path(out), team()
    Journal.check(out)
    check_seed(seed)
    for name in set(factors) - FACTORS.keys():
        raise unknown("factor", name, FACTORS)
    if scenes < 1 or seeds < 1:
        raise InputError("Ask for at least 1 scene and 1 seed.")
    data = open_source(source, split)
    painter = Painter.unless_rendered(images, model, data, processes.device, **drawing)
    imagery = painter.pipe.info.imagery if painter else "simulator"
    probed = Judge.of(head, imagery, processes.device)
    if judge is None and imagery == "simulator":
        judge = "uniad" if (probed.name, probed.weights) == ("bevdet", "builtin") else "bevdet"
    second = None if judge is None else Judge.of(judge, imagery, processes.device)

    chosen, warnings = [name for name in FACTORS if name in (factors or FACTORS)], []
    if painter and painter.pipe.info.rigs != "any" and OF_RIG.keys() & set(chosen):
        warnings.append("This generator draws only nuScenes' rig, so camera pitch and height are not swept.")
        chosen = [name for name in chosen if name not in OF_RIG]
    bench = _Bench(data.spread(scenes), painter, probed, second, out)
    cases = bench.cases(range(seed, seed + seeds), chosen)
    job = data.identity | {"scenes": len(bench.scenes)}
    job |= {"seed": seed, "seeds": seeds, "factors": ", ".join(chosen), "images": images, "imagery": imagery}
    job |= {"generator": painter and painter.record, "head": probed.record, "judge": second and second.record}
    journal = Journal(out, job, processes)

    with journal.open():
        done = journal.results(lambda number: bench.run(number, *cases[number]), len(cases), "Probing", "trial")
        entries = [{key: value for key, value in entry.items() if key != "picture"} for entry in done]
        if second is None:
            warnings.append("With no second judge, a failure may be the generator's. Give --judge.")
        if len(bench.scenes) * seeds < _FEW:
            warnings.append(f"Too few trials to rely on. Use at least {_FEW} scenes, or more seeds.")
        ranked = weaknesses.ranked(entries)
        result = {"format_version": FORMAT_VERSION, "weaknesses": ranked, "trials": entries}
        result["protocol"] = job | {"warnings": warnings}
        if processes.is_main_process:
            worst = [row["examples"][0] for row in ranked if row["examples"]][:_PICTURED]
            pictured = [journal.read(f"trial-{number}") for number in worst]
            pages.write(out / "report.html", "probe", **result, pictured=pictured)
            conclude(out / "probe.json", result)
    return result


@dataclass(frozen=True, eq=False)
class _Bench:
    scenes: list[Scene]
    painter: Painter | None
    head: Judge
    judge: Judge | None
    out: Path

    def cases(self, seeds: range, chosen: list[str]) -> list[tuple[int, int, Setting]]:
        return list(product(range(len(self.scenes)), seeds, factors.settings(chosen)))

    def run(self, number: int, index: int, seed: int, setting: Setting) -> dict[str, Any]:
        layout = setting.trial(sensing.observed(self.scenes[index]))
        notes = layout.boxes.notes.copy()
        notes["track"] = [track or str(row) for row, track in enumerate(notes["track"][:-1])] + [weaknesses.OWN]
        layout = replace(layout, boxes=replace(layout.boxes, notes=notes))
        shown = self._shown(layout, Stage.of(self.scenes[index], seed), seed)
        found, prediction = trials.noticed(self.head, shown)
        there = trials.noticed(self.judge, shown)[0] if self.judge else None
        entry: dict[str, Any] = {"trial": number, "scene": index, "seed": seed, "setting": str(setting)}
        entry |= {"factor": setting.factor, "level": setting.level} | weaknesses.counts(found, there)
        if not entry["own" if setting.factor in factors.OF_OBJECT else "all"]["missed"]:
            return entry
        path = f"failures/{file_name(number, str(setting))}.yaml"
        layout.to_file(self.out / path)
        picture = overview(shown, shown.images(), **marks(shown, [prediction]))
        return entry | {"file": path, "picture": pages.data_url(picture)}

    def _shown(self, layout: Scene, stage: Stage, seed: int) -> Scene:
        if self.painter is None:
            shot = sensing.observed(stage.shot(replace(layout, rig=layout.rig.cropped(IMAGE_SIZE))))
            return shot.with_images(shot.images())
        (images,) = self.painter.draw([layout], [seed])
        shown = replace(Stage.of(layout).shot(layout), boxes=sensing.measured(layout, None))
        return shown.with_images(images, self.painter.pipe.info.keep_width)
