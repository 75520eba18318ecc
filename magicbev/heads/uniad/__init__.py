"""UniAD: tracks, maps, forecasts and plans from images."""

from magicbev.heads.uniad.model import UniAD

__all__ = ["UniAD"]
