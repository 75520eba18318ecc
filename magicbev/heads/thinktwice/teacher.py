"""The privileged teacher, which plans from the true layout. Its features are what the student is to see and foresee."""

from torch import Tensor, nn

from magicbev.heads.layers.blocks import NORMS, Stages
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.raster import CHANNELS
from magicbev.heads.thinktwice.trunk import CoarseHead, Stage


class Teacher(nn.Module):
    """Takes rasters (B, 7, y, x)."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        self.stages = Stages(len(CHANNELS), [config.bev_width] * 2, (1, 1), NORMS["group"], 2, 3)
        self.coarse = CoarseHead(config)

    def see(self, rasters: Tensor) -> Tensor:
        """Its BEVs."""
        return self.stages(rasters)[-1]

    def forward(self, rasters: Tensor, state: Tensor) -> tuple[Stage, Tensor]:
        """Its plan, and the coarse head's extras."""
        return self.coarse(self.see(rasters), state)[::2]
