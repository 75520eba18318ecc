"""The half of Stable Diffusion's UNet that the ControlNet repeats, from diffusers' own blocks."""

from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.attention import AttentionMixin
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2DCrossAttn, get_down_block
from torch import Tensor, nn

from magicbev.generator.attention import ViewBlock
from magicbev.generator.context import Context

SD_WIDTHS = (320, 640, 1280, 1280)
SD_ATTENTION_LEVELS = (0, 1, 2)
TRUNK_KEYS = (
    "latent_channels",
    "block_out_channels",
    "attention_levels",
    "layers_per_block",
    "num_attention_heads",
    "cross_attention_dim",
    "norm_num_groups",
    "modulation_dim",
)
"""The configuration that a UNet and its ControlNet must share."""


class Trunk(ModelMixin, AttentionMixin, ConfigMixin, PeftAdapterMixin):
    """Time embedding, down blocks and mid block, built from the subclass's `TRUNK_KEYS`."""

    _supports_gradient_checkpointing = True
    _no_split_modules = ("ViewBlock", "ResnetBlock2D")
    _repeated_blocks = ("ViewBlock",)

    def build_trunk(self) -> None:
        """Add the layers, once the configuration is registered."""
        widths = self.config.block_out_channels
        self.conv_in = nn.Conv2d(self.config.latent_channels, widths[0], 3, padding=1)
        self.time_proj = Timesteps(widths[0], flip_sin_to_cos=True, downscale_freq_shift=0)
        self.time_embedding = TimestepEmbedding(widths[0], self.block_settings["temb_channels"])
        modulation = self.config.modulation_dim
        self.text_proj = nn.Linear(self.config.cross_attention_dim, modulation) if modulation else None
        self.down_blocks = nn.ModuleList(
            get_down_block(
                "CrossAttnDownBlock2D" if level in self.config.attention_levels else "DownBlock2D",
                num_layers=self.config.layers_per_block,
                in_channels=widths[max(level - 1, 0)],
                out_channels=width,
                add_downsample=level < len(widths) - 1,
                downsample_padding=1,
                attention_head_dim=width // self.config.num_attention_heads,
                **self.block_settings,
            )
            for level, width in enumerate(widths)
        )
        self.mid_block = UNetMidBlock2DCrossAttn(widths[-1], **self.block_settings)

    @property
    def block_settings(self) -> dict[str, Any]:
        """Arguments that all of diffusers' blocks take."""
        return {
            "temb_channels": self.config.modulation_dim or 4 * self.config.block_out_channels[0],
            "resnet_time_scale_shift": "scale_shift" if self.config.modulation_dim else "default",
            "resnet_eps": 1e-5,
            "resnet_act_fn": "silu",
            "resnet_groups": self.config.norm_num_groups,
            "num_attention_heads": self.config.num_attention_heads,
            "cross_attention_dim": self.config.cross_attention_dim,
        }

    def use_view_blocks(self, *settings: Any) -> None:
        """Put our transformer block, with these further arguments, in place of each of diffusers'."""
        heads, context_width = self.config.num_attention_heads, self.config.cross_attention_dim
        for module in list(self.modules()):
            if hasattr(module, "transformer_blocks"):
                module.transformer_blocks[0] = ViewBlock(module.inner_dim, heads, context_width, *settings)

    def descend(self, hidden: Tensor, timestep: Tensor, context: Context) -> tuple[list[Tensor], Tensor]:
        """From `conv_in`'s output to every skip connection and the mid block's output, and the time embedding."""
        time = self.time_embedding(self.time_proj(timestep.reshape(-1)).to(hidden.dtype))
        if self.text_proj is not None:
            time = time + self.text_proj(context.mean_text)
        features = [hidden]
        for block in self.down_blocks:
            hidden, skips = block(hidden, time, **context_for(block, context))
            features += skips
        return [*features, self.mid_block(hidden, time, context)], time


def context_for(block: nn.Module, context: Context) -> dict[str, Context]:
    """The keyword argument that carries the context, for the blocks that take one."""
    return {"encoder_hidden_states": context} if hasattr(block, "attentions") else {}
