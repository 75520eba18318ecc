"""Heads by name."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from magicbev import hub
from magicbev.errors import InputError, unknown
from magicbev.heads.contract import Head
from magicbev.storage import ASSETS


@dataclass(frozen=True)
class Bundled:
    """A head that ships with the package."""

    path: str
    published: str
    """How to get weights that judge real images."""


BUNDLED = {
    "bevdet": Bundled(
        "magicbev.heads.bevdet:BEVDet",
        "--head bevdet=bevdet-r50-4d-depth-cbgs.pth, with that file or another of branch dev2.1's from the table at "
        "https://github.com/HuangJunJie2017/BEVDet",
    ),
    "uniad": Bundled(
        "magicbev.heads.uniad:UniAD",
        "--head uniad=uniad_base_e2e.pth, with that file and motion_anchor_infos_mode6.pkl in one folder, from the "
        "releases of https://github.com/OpenDriveLab/UniAD",
    ),
    "thinktwice": Bundled(
        "magicbev.heads.thinktwice:ThinkTwice",
        "--head thinktwice=FOLDER, with weights that you train by perception/thinktwice/nuscenes.yaml. The published "
        "ones fit only CARLA's rig.",
    ),
    "vidar": Bundled(
        "magicbev.heads.vidar:ViDAR",
        "--head vidar=FILE.pth, with the nus-1-8-3future checkpoint from the table at "
        "https://github.com/OpenDriveLab/ViDAR",
    ),
}


def head_class(name: str) -> Any:
    """The class of a bundled head, or a user's own named as `module:Class`."""
    if name not in BUNDLED and ":" not in name:
        raise unknown("head", name, [*BUNDLED, "my_module:MyHead"])
    module, _, attribute = (BUNDLED[name].path if name in BUNDLED else name).partition(":")
    # A console script, unlike `python`, does not look in the current folder.
    before, sys.path = sys.path, [*sys.path, str(Path.cwd())]
    try:
        kind = getattr(import_module(module), attribute, None)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"Cannot import the head {name}: {error}. Run from its folder, or set PYTHONPATH.") from error
    finally:
        sys.path = before
    if not (isinstance(kind, type) and issubclass(kind, Head)):
        raise InputError(f"{module} has no class {attribute} that derives from magicbev.heads.Head.")
    return kind


def load_head(name: str, weights: str | Path | None = None, **hub_options: Any) -> Head:
    """A head, ready to predict.

    Args:
        name: `bevdet`, `uniad`, `thinktwice`, `vidar`, or `module:Class` for your own.
        weights: a folder, a hub id or a published file. Without one, a bundled head has its built-in weights,
            and your own class is made without arguments.
    """
    kind = head_class(name)
    weights = ASSETS / name if name in BUNDLED and weights in (None, "builtin") else weights
    return kind().eval() if weights is None else kind.from_pretrained(weights, **hub_options)


def load_any(source: str) -> Head:
    """Whichever bundled head a folder or a hub id holds. A head's name stands for its built-in weights."""
    if source in BUNDLED:
        return load_head(source)
    name = str(hub.read_json(hub.locate(source, ["config.json"]) / "config.json").get("head")).lower()
    if name not in BUNDLED:
        raise InputError(f"{source} holds none of magicbev's heads, so there is no encoder to take.")
    return load_head(name, source)
