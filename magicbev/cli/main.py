"""The `magicbev` command. Each subcommand imports its workflow when it runs, so that `--help` is instant."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from magicbev.cli import judging
from magicbev.cli.judging import say
from magicbev.cli.options import (
    BaseModel,
    ControlNet,
    Fast,
    Guidance,
    Heads,
    Model,
    Out,
    Overrides,
    Recipe,
    Seed,
    Source,
    Split,
    Steps,
)
from magicbev.errors import InputError, require_extra

app = typer.Typer(
    help="Generate surround-view driving images from a prompt, a BEV map and 3D boxes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(out: Annotated[Path, Option(help="Where the pictures go.", metavar="DIR")] = Path("out/demo")) -> None:
    """Draw an example scene with the built-in model, and score it."""
    from magicbev.workflows.demo import demo

    for path in demo(out):
        print(f"Wrote {path}")


@app.command()
def generate(
    source: Source,
    out: Out,
    model: Model = None,
    split: Split = None,
    prompt: Annotated[str | None, Option(help="Replaces each scene's own.", metavar="P")] = None,
    seed: Seed = 0,
    every: Annotated[int, Option(help="Only every Nth frame of each clip.", metavar="N")] = 1,
    limit: Annotated[int | None, Option(help="Only the first N samples.", metavar="N")] = None,
    variants: Annotated[
        int | None, Option(help="Draw K variants of each clip, with other weather and added rare classes.", metavar="K")
    ] = None,
    retries: Annotated[int, Option(help="Draw what the judge rejects again, up to N times.", metavar="N")] = 0,
    judge: Annotated[str, Option(help="The head for --retries.", metavar="NAME[=WEIGHTS]")] = "bevdet",
    steps: Steps = None,
    guidance: Guidance = None,
    fast: Fast = False,
    compile: Annotated[
        bool | None, Option(help="Compile the networks. By default on a GPU, for a long job.", show_default=False)
    ] = None,
    native_size: Annotated[
        bool, Option("--native-size", help="Write images at the model's size, not the source dataset's.")
    ] = False,
    batch_size: Annotated[int, Option(help="Samples drawn at once. It does not change the images.", metavar="N")] = 1,
    video: Annotated[bool, Option("--video", help="Draw each clip as one world, and write an MP4 of it.")] = False,
    frame_rate: Annotated[
        float | None, Option(help="Of the video. By default the model's, or else the source's.", metavar="HZ")
    ] = None,
    keep_first: Annotated[bool, Option("--keep-first", help="Start each clip from the source's own images.")] = False,
    device: Annotated[str | None, Option(help="By default the GPU, if there is one.", metavar="D")] = None,
    base_model: BaseModel = None,
    controlnet: ControlNet = None,
) -> None:
    """Draw a source's layouts into a nuScenes-format dataset.

    If it is stopped, the same command goes on where it was.
    """
    from magicbev.workflows.generate import generate

    generate(
        source,
        out,
        model,
        split=split,
        prompt=prompt,
        seed=seed,
        every=every,
        limit=limit,
        variants=variants,
        retries=retries,
        judge=judge,
        steps=steps,
        guidance=guidance,
        fast=fast,
        compile=compile,
        native_size=native_size,
        batch_size=batch_size,
        video=video,
        frame_rate=frame_rate,
        keep_first=keep_first,
        device_map=device,
        base_model=base_model,
        controlnet=controlnet,
    )
    if variants:
        judging.say_diversity(out)
    say(f"Wrote {out}. See {out / ('videos' if video else 'preview.png')}")


@app.command()
def simulate(
    out: Out,
    clips: Annotated[int, Option(help="How many drives, each in a town of its own.", metavar="N")],
    frames: Annotated[int, Option(help="Frames a clip, at 2 Hz.", metavar="F")] = 20,
    seed: Seed = 0,
    eventful: Annotated[
        bool, Option("--eventful", help="With hazards, and a driver who strays and recovers. For training planners.")
    ] = False,
) -> None:
    """Render simulator clips into a nuScenes-format dataset."""
    from magicbev.workflows.simulate import simulate

    simulate(out, clips, frames, seed, eventful)
    print(f"Wrote {out}. See {out / 'preview.png'}")


@app.command()
def convert(
    model: Annotated[str, Argument(help="A MagicDrive checkpoint, or one of ours: a folder or a hub id.")],
    out: Out,
    half: Annotated[bool, Option("--half", help="Store float16, at half the size.")] = False,
    patch: Annotated[bool, Option("--patch", help="Store only what differs from the built-in image model.")] = False,
    base_model: BaseModel = None,
    controlnet: ControlNet = None,
) -> None:
    """Save a checkpoint as one self-contained folder."""
    from magicbev.workflows.convert import convert

    print(f"Wrote {convert(model, out, half, patch, base_model=base_model, controlnet=controlnet)}")


@app.command()
def train(
    recipe: Recipe,
    out: Annotated[Path, Option(help="A new folder, or that of a run to resume.", metavar="DIR")],
    overrides: Overrides = None,
    steps: Annotated[int | None, Option(help="Short for steps=N.", metavar="N")] = None,
) -> None:
    """Train a generator, an autoencoder or a head from a recipe."""
    from accelerate import PartialState

    from magicbev.workflows.train import train

    model = train(recipe, out, [*(overrides or []), *([] if steps is None else [f"steps={steps}"])])
    PartialState().print(f"Wrote {model}")
    PartialState().destroy_process_group()


@app.command()
def ingest(
    manifest: Annotated[Path, Argument(help="A YAML or JSON list of cameras, classes and drives.")], out: Out
) -> None:
    """Turn your own images, calibration, poses and boxes into a dataset."""
    from magicbev.workflows.ingest import ingest

    ingest(manifest, out)
    print(f"Wrote {out}. Check that the boxes fit in {out / 'preview.png'}")


for command in (judging.score, judging.predict, judging.drive, judging.probe, judging.verify, judging.study):
    app.command()(command)


@app.command()
def studio(
    sources: Annotated[list[str] | None, Argument(help="Scene files or datasets to offer beside the examples.")] = None,
    out: Annotated[Path, Option(help="Where its pictures and clips go.", metavar="DIR")] = Path("out/studio"),
    model: Model = None,
    head: Heads = None,
    split: Split = None,
    port: Annotated[int | None, Option(help="By default the first free one from 7860.", metavar="N")] = None,
    base_model: BaseModel = None,
) -> None:
    """Edit and draw scenes in the browser."""
    require_extra("studio", "The studio")
    from magicbev.studio.server import serve
    from magicbev.workflows.workbench import Workbench

    page = serve(Workbench(sources or [], out, model, head or [], split, base_model=base_model), port)
    print(f"Open {page.local_url} in a browser. Ctrl+C stops it.", flush=True)
    page.block_thread()


@app.command()
def doctor(
    data: Annotated[list[str] | None, Argument(help="Dataroots, or other sources, to open.")] = None,
    model: Annotated[list[str] | None, Option(help="A generator to try. Repeat for more.", metavar="M")] = None,
    head: Heads = None,
    split: Split = None,
    base_model: BaseModel = None,
    controlnet: ControlNet = None,
) -> None:
    """Check this machine, and try your data and checkpoints on it."""
    from magicbev.workflows.doctor import Finding, doctor

    def show(finding: Finding) -> None:
        print(f"{finding.state:8}{finding.subject}: {finding.text}", flush=True)

    findings = doctor(data or (), model or (), head or (), split, show, base_model=base_model, controlnet=controlnet)
    if faults := sum(finding.state == "FAULT" for finding in findings):
        raise InputError(f"{faults} of the checks failed. Each says above how to mend it.")
    print("All is well.")


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. What the user can mend is one line, without a traceback."""
    log = logging.getLogger("magicbev")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="magicbev")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
