"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str, Argument(help="A scene file, a nuScenes dataroot, MagicDrive's demo samples, or sim:N for N simulator clips.")
]
Data = Annotated[str, Argument(help="A nuScenes-format dataroot, or sim:N for N held-out simulator clips.")]
Recipe = Annotated[Path, Argument(help="A YAML recipe.")]
Overrides = Annotated[list[str] | None, Argument(help="Changes to the recipe, as key=value.")]

Out = Annotated[Path, Option(help="A new or empty folder.", metavar="DIR")]
Split = Annotated[str | None, Option(help="An official nuScenes split, such as val.", metavar="S")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
BaseModel = Annotated[
    str | None, Option(help="A folder or hub id of Stable Diffusion 1.5, for a MagicDrive checkpoint.", metavar="M")
]
ControlNet = Annotated[
    str | None, Option(help="The image model whose ControlNet a MagicDrive video model takes.", metavar="M")
]
Model = Annotated[str | None, Option(help="builtin, a folder or a hub id. A real dataset requires it.", metavar="M")]
Steps = Annotated[int | None, Option(help="Denoising steps. By default the model's.", metavar="N")]
Guidance = Annotated[float | None, Option(help="Guidance scale. By default the model's.", metavar="G")]
Fast = Annotated[bool, Option("--fast", help="Approximate: half the steps, most of which reuse the guidance.")]
Images = Annotated[str, Option(help="generated, or rendered for the simulator's own pictures.", metavar="KIND")]
Heads = Annotated[
    list[str] | None,
    Option(help="bevdet, uniad, thinktwice, vidar or module:Class. Repeat for more.", metavar="NAME[=WEIGHTS]"),
]
Head = Annotated[str, Option(help="A bundled head or module:Class, with optional weights.", metavar="NAME[=WEIGHTS]")]
Reference = Annotated[
    str | None,
    Option(help="The source of the layouts, with true images. Generated data finds its own.", metavar="DATA"),
]
