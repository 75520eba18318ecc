"""ThinkTwice's settings. The defaults are near the published sizes, with a range that suits 3 s on nuScenes."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.layers.pooling import Frustum
from magicbev.scene import frames
from magicbev.scene.perception import ROUTE_METRES
from magicbev.storage import Spec

Share = Annotated[float, Field(ge=0, le=1)]


class ThinkTwiceConfig(Spec):
    """The keyword arguments of `ThinkTwice`."""

    bevdet: BEVDetConfig = BEVDetConfig(depth_net="camera_aware", bev_width=128, depth_weight=1.0)
    """Its image encoder, depth net, depth loss and image augmentation."""
    cells: PositiveInt = 96
    cell: PositiveFloat = 0.6
    behind: PositiveFloat = 9.6
    """The grid is square, and reaches this far behind the car."""
    history: Annotated[NonNegativeInt, Field(le=8)] = 1
    """Earlier frames, whose images and sweeps are aligned with the present ones."""
    lidar: bool = True
    lidar_slices: PositiveInt = 16
    encoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (128, 256, 256)
    norm: Literal["batch", "group"] = "batch"
    bev_width: PositiveInt = 32
    """Of the BEV that is imagined and distilled, which has a quarter of the cells to a side."""
    width: PositiveInt = 256
    heads: PositiveInt = 8
    layers: NonNegativeInt = 5
    look_heights: tuple[float, ...] = (0.0, 0.5, 1.0, 1.5, 2.5, 4.0)
    look_points: PositiveInt = 8
    look: bool = True
    prediction: bool = True
    """Either may be turned off in weights that were trained with some `part_dropout`."""
    target_metres: Annotated[PositiveInt, Field(le=ROUTE_METRES)] = 15
    """How far along the route the target point is."""

    teacher_only: bool = False
    """Train the teacher and nothing else, which reads no images."""
    lidar_share: Share = 0.5
    """Of training samples. The rest teach it to drive without."""
    part_dropout: Share = 0.0
    """The chance that a sample goes without Look, and likewise without Prediction."""
    misled_share: Share = 0.0
    """Of training samples, whose layers start from the coarse plan for another sample's BEV.

    The coarse head soon knows a small set by heart, and layers that see no mistake learn to change nothing.
    """
    augment: bool = True
    """The images. Samples are mirrored either way."""
    segmentation_weight: NonNegativeFloat = 1.0
    """Of the images, by the LiDAR points in them. At zero there is no such branch."""
    layout_weight: NonNegativeFloat = 1.0
    """Of the BEV, by the teacher's raster."""
    distillation_weight: NonNegativeFloat = 0.25

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.cells % 4 or self.bevdet.bev_width % self.heads or self.bev_width % 2 or self.width % 4:
            raise ValueError("cells and width must be multiples of 4, bev_width of 2, and bevdet.bev_width of heads")
        if self.bevdet.convention != "ego":
            raise ValueError("its BEVDet must be one that magicbev trained")
        return self

    @property
    def reach(self) -> float:
        """Metres from the grid's centre to its edge."""
        return self.cells * self.cell / 2

    @property
    def ego_from_grid(self) -> np.ndarray:
        """Where that centre is. Rows follow y, and columns x."""
        return frames.planar_pose(self.reach - self.behind, 0, 0)

    @property
    def frustum(self) -> Frustum:
        """Where image features go."""
        return replace(self.bevdet.frustum, reach=self.reach, cell=self.cell)
