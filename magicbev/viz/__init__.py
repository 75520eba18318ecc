"""Pictures of scenes."""

from magicbev.viz.overview import overview

__all__ = ["overview"]
