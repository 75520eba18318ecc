"""UniAD's settings. The defaults are the published sizes and the second stage's."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from magicbev.heads.bevformer.config import BevFormerConfig

Share = Annotated[float, Field(ge=0, le=1)]


class UniADConfig(BevFormerConfig):
    """The keyword arguments of `UniAD`."""

    accidents: bool = False
    """Keep those that UniAD's published weights depend on. The encoder's go by `convention`."""
    forecasting: bool = True
    """Motion, occupancy and planning. The first stage of training has none."""
    history: Annotated[NonNegativeInt, Field(le=16)] = 2

    track_queries: PositiveInt = 900
    track_layers: PositiveInt = 6
    proposals: bool = False
    """Start the track queries at the peaks of a heat map, in place of learned ones, which take far longer to learn."""
    birth_score: Share = 0.4
    keep_score: Share = 0.35
    least_overlaps: tuple[Share, Share] = (0.5, 0.3)
    """In training, the IoU with its label above which a track is carried on, and above which it is forecast."""

    map_queries: PositiveInt = 300
    map_layers: PositiveInt = 6
    map_levels: PositiveInt = 1
    """The published weights declare 4, though there is one map."""
    mask_layers: tuple[PositiveInt, PositiveInt] = (4, 6)
    """For lines, and for the drivable area."""

    motion_layers: PositiveInt = 3
    smooth_targets: bool = True
    velocity_prior: bool = False
    """Learn only how paths depart from constant velocity, and occupancy from those. The planner sees the CAN bus."""
    occupancy_cells: PositiveInt = 200
    occupancy_expansion: PositiveInt = 8
    plan_layers: PositiveInt = 3
    avoid_collisions: bool = True

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.occupancy_cells % 8:
            raise ValueError("occupancy_cells must be a multiple of 8")
        if self.proposals and self.track_queries > self.cells**2:
            raise ValueError("there are more track_queries than cells to propose")
        return self
