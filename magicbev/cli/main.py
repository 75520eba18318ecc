"""The `magicbev` command. Each subcommand imports its workflow when it runs, so that `--help` is instant."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from magicbev.errors import InputError

app = typer.Typer(
    help="Generate surround-view driving images from a prompt, a BEV map and 3D boxes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Out = Annotated[Path, Option(help="A new or empty folder.", metavar="DIR")]
Split = Annotated[str | None, Option(help="An official nuScenes split, such as val.", metavar="S")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
BaseModel = Annotated[
    str | None, Option(help="A folder or hub id of Stable Diffusion 1.5, for a MagicDrive checkpoint.", metavar="M")
]
ControlNet = Annotated[
    str | None, Option(help="The image model whose ControlNet a MagicDrive video model takes.", metavar="M")
]


@app.command()
def demo(out: Annotated[Path, Option(help="Where the pictures go.", metavar="DIR")] = Path("out/demo")) -> None:
    """Draw an example scene with the built-in model, and score it."""
    from magicbev.workflows.demo import demo

    for path in demo(out):
        print(f"Wrote {path}")


@app.command()
def generate(
    source: Annotated[
        str, Argument(help="A scene file, a nuScenes dataroot, or sim:N for N held-out simulator clips.")
    ],
    out: Out,
    model: Annotated[
        str | None, Option(help="builtin, a folder or a hub id. A real dataset requires it.", metavar="M")
    ] = None,
    split: Split = None,
    prompt: Annotated[str | None, Option(help="Replaces each scene's own.", metavar="P")] = None,
    seed: Seed = 0,
    every: Annotated[int, Option(help="Only every Nth frame of each clip.", metavar="N")] = 1,
    limit: Annotated[int | None, Option(help="Only the first N samples.", metavar="N")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps. By default the model's.", metavar="N")] = None,
    guidance: Annotated[float | None, Option(help="Guidance scale. By default the model's.", metavar="G")] = None,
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
        steps=steps,
        guidance=guidance,
        native_size=native_size,
        batch_size=batch_size,
        video=video,
        frame_rate=frame_rate,
        keep_first=keep_first,
        device_map=device,
        base_model=base_model,
        controlnet=controlnet,
    )
    print(f"Wrote {out}. See {out / ('videos' if video else 'preview.png')}")


@app.command()
def score(
    data: Annotated[str, Argument(help="A nuScenes-format dataroot, or sim:N for N held-out simulator clips.")],
    out: Out,
    head: Annotated[
        list[str] | None,
        Option(
            help="bevdet (the default) or module:Class, with optional weights. Repeat for more.",
            metavar="NAME[=WEIGHTS]",
        ),
    ] = None,
    split: Split = None,
    reference: Annotated[
        str | None,
        Option(help="The same samples with their true images. Generated data finds its own.", metavar="DATA"),
    ] = None,
    results: Annotated[Path | None, Option(help="A nuScenes submission to score.", metavar="FILE")] = None,
    fid: Annotated[bool, Option("--fid", help="Add FID. Downloads Inception's weights.")] = False,
    dino: Annotated[bool, Option("--dino", help="Add the Frechet distance on DINOv2. Downloads its weights.")] = False,
) -> None:
    """Check whether images show what their labels say."""
    from magicbev.cards import HEADLINES
    from magicbev.workflows.score import score

    result = score(data, out, head or (), split=split, reference=reference, results=results, fid=fid, dino=dino)
    for name, figures in result["heads"].items():
        for figure in HEADLINES:
            if known := {key: value for key, value in figures.get(figure, {}).items() if value is not None}:
                print(f"{name} {figure}: " + ", ".join(f"{key} {value:.3f}" for key, value in known.items()))
    for figure, values in result["images"].items():
        print(f"{figure}: " + ", ".join(f"{key} {value:.3g}" for key, value in values.items() if value is not None))
    print(f"Wrote {out / 'report.html'}")


@app.command()
def simulate(
    out: Out,
    clips: Annotated[int, Option(help="How many drives, each in a town of its own.", metavar="N")],
    frames: Annotated[int, Option(help="Frames a clip, at 2 Hz.", metavar="F")] = 20,
    seed: Seed = 0,
) -> None:
    """Render simulator clips into a nuScenes-format dataset."""
    from magicbev.workflows.simulate import simulate

    simulate(out, clips, frames, seed)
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
    recipe: Annotated[Path, Argument(help="A YAML recipe.")],
    out: Annotated[Path, Option(help="A new folder, or that of a run to resume.", metavar="DIR")],
    overrides: Annotated[list[str] | None, Argument(help="Changes to the recipe, as key=value.")] = None,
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


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. What the user can mend is one line, without a traceback."""
    log = logging.getLogger("magicbev")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="magicbev")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
