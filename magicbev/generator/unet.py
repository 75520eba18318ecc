"""The denoiser."""

from collections.abc import Sequence

from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d_blocks import get_up_block
from torch import Tensor, nn
from torch.nn import functional

from magicbev.generator.context import Context
from magicbev.generator.trunk import SD_ATTENTION_LEVELS, SD_WIDTHS, Trunk, context_for


class MultiViewUNet(Trunk):
    """Stable Diffusion's UNet, under its parameter names, with attention across views in each transformer block.

    Args:
        attention_levels: which levels, counted from the finest, have transformer blocks. The mid block always has one.
        modulation_dim: if set, the timestep and the mean text embedding scale and shift every ResNet block, through an
            embedding of this width. A small model learns light and weather far sooner so than by attention alone.
        neighbour_attention: `add`, `concat`, `self`, or None for views that do not see each other.
        connector: how that attention joins the residual stream: `zero_linear`, `gated` or `none`.
        temporal_frames: the longest window of a video model, whose blocks also attend across frames.
        causal: whether that attention looks only back.
    """

    @register_to_config
    def __init__(
        self,
        latent_channels: int = 4,
        block_out_channels: Sequence[int] = SD_WIDTHS,
        attention_levels: Sequence[int] = SD_ATTENTION_LEVELS,
        layers_per_block: int = 2,
        num_attention_heads: int = 8,
        cross_attention_dim: int = 768,
        norm_num_groups: int = 32,
        modulation_dim: int | None = None,
        neighbour_attention: str | None = "add",
        connector: str = "zero_linear",
        temporal_frames: int | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.build_trunk()
        widths = block_out_channels
        self.up_blocks = nn.ModuleList(
            get_up_block(
                "CrossAttnUpBlock2D" if level in attention_levels else "UpBlock2D",
                num_layers=layers_per_block + 1,
                in_channels=widths[max(level - 1, 0)],
                out_channels=widths[level],
                prev_output_channel=widths[min(level + 1, len(widths) - 1)],
                add_upsample=level > 0,
                attention_head_dim=widths[level] // num_attention_heads,
                **self.block_settings,
            )
            for level in reversed(range(len(widths)))
        )
        self.conv_norm_out = nn.GroupNorm(norm_num_groups, widths[0])
        self.conv_out = nn.Conv2d(widths[0], latent_channels, 3, padding=1)
        self.use_view_blocks(neighbour_attention, connector, temporal_frames, causal)

    def forward(self, sample: Tensor, timestep: Tensor, context: Context, residuals: Sequence[Tensor] = ()) -> Tensor:
        """The prediction for latents (R, C, h, w), at one timestep or one a row, given the ControlNet's residuals."""
        skips, time = self.descend(self.conv_in(sample), timestep, context)
        if residuals:
            skips = [skip + residual for skip, residual in zip(skips, residuals, strict=True)]
        hidden, per_block = skips.pop(), self.config.layers_per_block + 1
        for block in self.up_blocks:
            skips, own = skips[:-per_block], skips[-per_block:]
            size = skips[-1].shape[2:] if skips else None
            hidden = block(hidden, own, time, upsample_size=size, **context_for(block, context))
        return self.conv_out(functional.silu(self.conv_norm_out(hidden)))
