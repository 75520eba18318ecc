"""ViDAR: forecasts LiDAR from images."""

from magicbev.heads.vidar.model import ViDAR

__all__ = ["ViDAR"]
