"""The encoder's settings. The defaults are BEVFormer-base's sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.scene.perception import MAP_REACH
from magicbev.storage import Spec

LOW, SPAN = (-MAP_REACH, -MAP_REACH, -5.0), (2 * MAP_REACH, 2 * MAP_REACH, 8.0)
"""The lowest corner and the sides of the space that a BEV covers, in the frame of `Rig.ego_from_bev`."""


class EncoderConfig(Spec):
    """The settings that go with an encoder's weights."""

    convention: Literal["magicbev", "bevformer", "vidar"] = "magicbev"
    """The last two keep the accidents that those projects' weights depend on. UniAD's are BEVFormer's."""
    input_size: tuple[PositiveInt, PositiveInt] = (900, 1600)
    backbone: Literal["resnet50", "resnet101"] = "resnet101"
    bevdet: BEVDetConfig | None = None
    """In place of the ResNet, this BEVDet's image encoder. The queries then start from what its depth net lifts."""
    cells: PositiveInt = 200
    width: PositiveInt = 256
    heads: PositiveInt = 8
    layers: PositiveInt = 6
    image_points: PositiveInt = 8
    """What each head reads in each level of a camera's features."""
    pillar: tuple[float, float, float, float] = (-4.5, -13 / 6, 1 / 6, 2.5)
    """The heights at which a cell is projected. The ground is near -1.84."""
    latent_layer: NonNegativeInt | None = None
    """The layer that has ViDAR's latent rendering."""
    latent_groups: PositiveInt = 16
    latent_step: PositiveFloat = 1.0
    """In cells, which is twice ViDAR's `grid_step`."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.width % self.heads or self.width % 8 or self.cells % 4 or self.image_points % 4:
            raise ValueError("width must be a multiple of heads and of 8, and cells and image_points multiples of 4")
        if self.latent_layer is not None and (self.latent_layer >= self.layers or self.width % self.latent_groups):
            raise ValueError("latent_layer must be less than layers, and width a multiple of latent_groups")
        return self

    @property
    def image_size(self) -> tuple[int, int]:
        """What images are resized to."""
        return self.bevdet.input_size if self.bevdet else self.input_size


class BevFormerConfig(EncoderConfig):
    """And those of training that both heads have."""

    history: Annotated[NonNegativeInt, Field(le=16)] = 4
    """Earlier frames in a sample."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    augment: bool = True
    """Change the images' colours, and hide a grid of their pixels."""
