"""A seeded driving simulator: the stand-in for nuScenes on which built-in weights are trained and measured."""

from magicbev.data.simulator.drive import IMAGE_SIZE, VERSION, Drive
from magicbev.data.simulator.sets import (
    HELD_OUT_FRAMES,
    HELD_OUT_SEEDS,
    ROUTE_SECONDS,
    held_out,
    routes,
    simulate,
    training_clip,
)

__all__ = [
    "HELD_OUT_FRAMES",
    "HELD_OUT_SEEDS",
    "IMAGE_SIZE",
    "ROUTE_SECONDS",
    "VERSION",
    "Drive",
    "held_out",
    "routes",
    "simulate",
    "training_clip",
]
