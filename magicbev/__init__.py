"""Surround-view driving images from a prompt, a BEV map and 3D boxes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magicbev.errors import InputError
    from magicbev.generator.pipeline import MagicBEVPipeline
    from magicbev.generator.video import MagicBEVVideoPipeline
    from magicbev.heads import load_head
    from magicbev.scene import BevMap, Boxes, Clip, Rig, Scene

__version__ = "0.1.0"
__all__ = [
    "BevMap",
    "Boxes",
    "Clip",
    "InputError",
    "MagicBEVPipeline",
    "MagicBEVVideoPipeline",
    "Rig",
    "Scene",
    "load_head",
]

_HOMES = {
    "InputError": "errors",
    "MagicBEVPipeline": "generator.pipeline",
    "MagicBEVVideoPipeline": "generator.video",
    "load_head": "heads",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `magicbev --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'magicbev' has no attribute {name!r}")
    return getattr(import_module(f"magicbev.{_HOMES.get(name, 'scene')}"), name)
