"""The commands that judge: data by a head, or a head by data."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from magicbev.cli.options import (
    BaseModel,
    Data,
    Fast,
    Guidance,
    Head,
    Heads,
    Images,
    Model,
    Out,
    Overrides,
    Recipe,
    Reference,
    Seed,
    Source,
    Split,
    Steps,
)


def say(line: str) -> None:
    """Print once, however many processes were launched."""
    if os.environ.get("RANK", "0") == "0":
        print(line)


def score(
    data: Data,
    out: Out,
    head: Heads = None,
    split: Split = None,
    reference: Reference = None,
    results: Annotated[Path | None, Option(help="A nuScenes submission to score.", metavar="FILE")] = None,
    fid: Annotated[bool, Option("--fid", help="Add FID. Downloads Inception's weights.")] = False,
    dino: Annotated[bool, Option("--dino", help="Add the Frechet distance on DINOv2. Downloads its weights.")] = False,
    lidar: Annotated[
        bool | None, Option(help="For a head that can do without. By default only if the images are not generated.")
    ] = None,
) -> None:
    """Check whether images show what their labels say. The default head is bevdet."""
    from magicbev.cards import HEADLINES
    from magicbev.workflows.score import score

    result = score(
        data, out, head or (), split=split, reference=reference, results=results, fid=fid, dino=dino, lidar=lidar
    )
    for name, figures in result["heads"].items():
        for figure in HEADLINES:
            if known := _listed(figures.get(figure, {})):
                say(f"{name} {figure}: {known}")
    for figure, values in result["images"].items():
        say(f"{figure}: {_listed(values)}")
    say(f"Wrote {out / 'report.html'}")


def predict(
    source: Annotated[str, Argument(help="A folder of images with a calibration file, or any source with images.")],
    out: Out,
    head: Head = "bevdet",
    split: Split = None,
    limit: Annotated[int | None, Option(help="Only the first N samples.", metavar="N")] = None,
) -> None:
    """Run a head on images, which need no labels."""
    from magicbev.workflows.predict import predict

    count = len(predict(source, out, head, split=split, limit=limit)["samples"])
    say(f"Wrote {out / 'predictions.json'}, of {count} samples. See {out / 'pictures'}")


def drive(
    source: Source,
    out: Out,
    head: Head = "thinktwice",
    images: Images = "generated",
    model: Model = None,
    split: Split = None,
    seed: Seed = 0,
    limit: Annotated[int | None, Option(help="Only the first N routes.", metavar="N")] = None,
    steps: Steps = None,
    guidance: Guidance = None,
    fast: Fast = False,
    base_model: BaseModel = None,
) -> None:
    """Let a planner drive through a source's scenes, in closed loop.

    Here sim:N is the first N of 20 held-out routes with hazards.
    """
    from magicbev.workflows.drive import drive

    drawing: Any = {"steps": steps, "guidance": guidance, "fast": fast, "base_model": base_model}
    result = drive(source, out, head, images=images, model=model, split=split, seed=seed, limit=limit, **drawing)
    for name, figures in {head: result["overall"], **result["controls"]}.items():
        say(f"{name}: {_listed(figures)}")
    say(f"Wrote {out / 'report.html'}")


def probe(
    source: Source,
    out: Out,
    head: Head = "bevdet",
    judge: Annotated[
        str | None,
        Option(help="A second head, to confirm that what the first missed was there.", metavar="NAME[=WEIGHTS]"),
    ] = None,
    factor: Annotated[
        list[str] | None,
        Option(help="light, weather, pitch, height, class, distance or occlusion. By default all.", metavar="F"),
    ] = None,
    scenes: Annotated[int, Option(help="How many of the source's scenes.", metavar="N")] = 12,
    seeds: Annotated[int, Option(help="How many seeds for each.", metavar="N")] = 1,
    images: Images = "generated",
    model: Model = None,
    split: Split = None,
    seed: Seed = 0,
    steps: Steps = None,
    guidance: Guidance = None,
    fast: Fast = False,
    base_model: BaseModel = None,
) -> None:
    """Find where a head fails, by changing one factor at a time."""
    from magicbev.workflows.probe import probe

    options: Any = {"judge": judge, "factors": factor or (), "scenes": scenes, "seeds": seeds, "seed": seed}
    options |= {"steps": steps, "guidance": guidance, "fast": fast, "base_model": base_model}
    for row in probe(source, out, head, images=images, model=model, split=split, **options)["weaknesses"][:5]:
        say(
            f"{row['setting']}: "
            + _listed({key: row[key] for key in ("weakness", "low", "high", "missed", "confirmed")})
        )
    say(f"Wrote {out / 'report.html'}")


def verify(data: Data, out: Out, head: Head = "bevdet", split: Split = None, reference: Reference = None) -> None:
    """Check each label against its picture, and copy the samples that pass."""
    from magicbev.workflows.verify import verify

    result = verify(data, out, head, split=split, reference=reference)
    for label, counts in result["classes"].items():
        say(f"{label}: {_listed(counts)}")
    say(f"Accepted {result['accepted']} samples and rejected {result['rejected']}. Wrote {out / 'verify.json'}")


def study(recipe: Recipe, out: Out, overrides: Overrides = None) -> None:
    """Measure whether generated data helps a head, against real-only controls."""
    from magicbev.workflows.study import study

    figure, slices = next(iter(study(recipe, out, overrides or ())["figures"].items()))
    for name, own in slices.items():
        for arm, difference in own["differences"].items():
            say(f"{name} {figure}, {arm} less {own['baseline']}: {_listed(difference)}")
    say(f"Wrote {out / 'report.html'}")


def say_diversity(dataset: Path) -> None:
    """Of the variants that `generate` wrote there."""
    from magicbev.data.nuscenes.reader import read_record

    found = (read_record(dataset) or {})["diversity"]
    say(f"Diversity: {_listed({name: found[name] for name in ('new_boxes', 'colour_difference')})}")
    for kind in ("classes", "conditions"):
        say(f"Effective number of {kind}: {_listed({name: own['effective'] for name, own in found[kind].items()})}")


def _listed(figures: dict[str, Any]) -> str:
    known = {key: value for key, value in figures.items() if value is not None}
    return ", ".join(
        f"{key} {value}" if isinstance(value, int) else f"{key} {value:.3f}" for key, value in known.items()
    )
