"""BEVDet's settings. The defaults are the published single-frame ResNet-50's sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from magicbev.heads.layers.pooling import Frustum
from magicbev.storage import Spec

Range = tuple[float, float]


class Augmentation(Spec):
    """Of each camera's image, and of the lifted points and labels together."""

    image_scale: Range = (0.864, 1.25)
    image_rotation_deg: NonNegativeFloat = 5.4
    image_flip: bool = True
    bev_scale: Range = (0.95, 1.05)
    bev_rotation_deg: NonNegativeFloat = 22.5
    bev_flip: bool = True


class BEVDetConfig(Spec):
    """The keyword arguments of `BEVDet`."""

    convention: Literal["ego", "bevdet"] = "ego"
    """`bevdet` keeps the accidents that published weights depend on."""
    input_size: tuple[PositiveInt, PositiveInt] = (256, 704)
    backbone: Literal["resnet18", "resnet34", "resnet50", "resnet101", "swin_t", "swin_s", "swin_b", "small"] = (
        "resnet50"
    )
    small_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (24, 48, 96)
    """Of the `small` backbone, at strides 4, 8 and 16."""
    neck: Literal["fpn", "fpn_lss"] = "fpn"
    neck_width: PositiveInt = 256
    norm: Literal["batch", "instance"] = "batch"
    slim: bool = False
    """1x1 convolutions on skip paths and into the necks, where the published models have 3x3."""
    horizon_input: bool = False
    """Show the `small` backbone how steeply each ray falls, which on level ground tells depth."""
    depth_net: Literal["plain", "camera_aware"] = "plain"
    depths: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 60.0, 1.0)
    reach: PositiveFloat = 51.2
    cell: PositiveFloat = 0.8
    heights: Range = (-5.0, 3.0)
    bev_width: PositiveInt = 64
    compress_bev: bool = False
    """Take the asinh of pooled sums, so that near cells, which hold hundreds of pixels, do not drown distant ones."""
    history: Annotated[NonNegativeInt, Field(le=16)] = 0
    """Earlier frames to stack beside the current one: 1 makes it BEVDet4D."""
    alignment: Literal["lift", "warp"] = "lift"
    """Lift earlier features again from where their cameras were, or resample the BEV they gave, which is faster."""
    frame_blocks: PositiveInt = 2
    """In the extra encoder that each frame's BEV passes when there is a history."""
    encoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (128, 256, 512)
    encoder_blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 2, 2)
    decoder_widths: tuple[PositiveInt, PositiveInt] = (512, 256)
    head_width: PositiveInt = 64
    segmentation: bool = False
    min_score: NonNegativeFloat = 0.1

    detection_weight: PositiveFloat = 1.0
    box_weight: PositiveFloat = 0.25
    velocity_weight: NonNegativeFloat = 1.0
    depth_weight: NonNegativeFloat = 0.0
    """Above zero, LiDAR supervises depth."""
    segmentation_weight: NonNegativeFloat = 1.0
    augmentation: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if any(side % self.stride for side in self.input_size):
            raise ValueError(f"input_size must be a multiple of {self.stride}")
        if self.horizon_input and self.backbone != "small":
            raise ValueError("horizon_input needs the small backbone")
        return self

    @property
    def stride(self) -> int:
        """Input pixels to a side of an image feature."""
        return 8 if self.backbone == "small" else 16

    @property
    def frustum(self) -> Frustum:
        """Where image features go."""
        features = self.input_size[0] // self.stride, self.input_size[1] // self.stride
        as_bevdet = self.convention == "bevdet"
        return Frustum(self.input_size, features, self.depths, self.reach, self.cell, self.heights, as_bevdet)
