"""ViDAR's settings. The defaults are the published sizes."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from magicbev.heads.bevformer.config import BevFormerConfig


class ViDARConfig(BevFormerConfig):
    """The keyword arguments of `ViDAR`. A forecast starts afresh from `history` frames before the present."""

    latent_layer: NonNegativeInt | None = 2
    decoder_layers: NonNegativeInt = 3
    """With none, it gives the present alone."""
    heights: PositiveInt = 16
    """Voxels from 5 m below the LiDAR to 3 m above it."""
    ray_step: PositiveFloat = 1.0
    """In voxels."""
    slots: Literal[1, 5] = 5
    """With five, the present BEV also learns the three sweeps before it and the one after."""
    trained_steps: NonNegativeInt = 3
    most_rays: PositiveInt = 20_000
    """Of each sweep, in training."""
    dense_weight: NonNegativeFloat = 1.0
    movers: bool = False
    """Carry what moves along a flow that the boxes' velocities teach. ViDAR itself needs no labels."""
    moving_rays: NonNegativeInt = 0
    """Further rays of each sweep, in training, from those that end in a moving box."""
