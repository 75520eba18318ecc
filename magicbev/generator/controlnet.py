"""The BEV ControlNet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from diffusers.configuration_utils import register_to_config
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn
from torch.nn import functional

from magicbev.errors import unknown
from magicbev.generator.attention import zeroed
from magicbev.generator.context import Context
from magicbev.generator.encoders import BoxEncoder, CameraEncoder, GeometryEncoder, MapEncoder
from magicbev.generator.layout import Layout, Slot
from magicbev.generator.links import MOTION_LINKS, LinkEncoder, sampling_grid
from magicbev.generator.trunk import SD_ATTENTION_LEVELS, SD_WIDTHS, Trunk


@dataclass(frozen=True, eq=False)
class Conditioning:
    """An encoded layout and prompt: all that does not change between denoising steps."""

    context: Context
    hint: Tensor
    """(R, C, h, w), added to the ControlNet's first feature map."""
    grids: dict[str, Tensor]
    """Where each kind of link reads."""


class BevControlNet(Trunk):
    """Turns a layout into the tokens that both networks attend to, and into residuals for the UNet.

    Args:
        convention: `ego`, or `magicdrive` for the layouts that published weights were trained on.
        map_cells: cells to a side of the 100 m raster.
        map_pooled_size: the latent's size, for a map encoder that pools to it.
        geometry_channels: widths of the geometry input's encoder, or None for a model without that input.
        overlap_channels, motion_channels: likewise, for the links to other views and to the frame before.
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
        convention: str = "ego",
        class_token_dim: int = 768,
        box_channels: Sequence[int] = (768, 512, 512),
        map_cells: int = 200,
        map_channels: Sequence[int] = (16, 32, 96, 256),
        map_pooled_size: Sequence[int] | None = None,
        geometry_channels: Sequence[int] | None = None,
        overlap_channels: Sequence[int] | None = None,
        motion_channels: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if convention not in (conventions := ("ego", "magicdrive")):
            raise unknown("layout convention", convention, conventions)
        self.build_trunk()
        self.use_view_blocks()
        width = block_out_channels[0]
        self.camera_encoder = CameraEncoder(cross_attention_dim, round_to_half=convention == "magicdrive")
        self.box_encoder = BoxEncoder(class_token_dim, box_channels, cross_attention_dim)
        self.map_encoder = MapEncoder(map_channels, width, map_pooled_size)
        self.geometry_encoder = GeometryEncoder(geometry_channels, width) if geometry_channels else None
        links = {"overlaps": (1, overlap_channels), "motion": (MOTION_LINKS, motion_channels)}
        self.link_encoders = nn.ModuleDict(
            {kind: LinkEncoder(count, latent_channels, own, width) for kind, (count, own) in links.items() if own}
        )
        # Each level's layers, then its downsampler; in the last level the mid block takes the downsampler's place.
        widths = [width, *(each for each in block_out_channels for _ in range(layers_per_block + 1))]
        self.output_convs = nn.ModuleList(zeroed(nn.Conv2d(each, each, 1)) for each in widths)

    @apply_forward_hook
    def encode(self, layout: Layout, text: Tensor, frames: int = 1) -> Conditioning:
        """Encode a layout with its scenes' text embeddings (B, T, C), whose device and type it takes.

        Each `frames` scenes in a row are one clip.
        """
        views, device = layout.cameras.shape[1], text.device
        camera = self.camera_encoder(layout.cameras.to(device), layout.null_cameras.to(device))
        boxes = self.box_encoder(
            layout.corners.to(device), layout.labels.to(device), layout.slots.to(device) == Slot.BOX
        )
        tokens = torch.cat([camera[:, :, None], text[:, None].expand(-1, views, -1, -1), boxes], dim=2)
        attended = functional.pad(layout.slots != Slot.FILLER, (1 + text.shape[1], 0), value=True)

        hint = self.map_encoder(layout.maps.to(text)).repeat_interleave(views, dim=0)
        if self.geometry_encoder is not None:
            pictures = (layout.required(name).flatten(0, 1).to(text) for name in ("projections", "rays"))
            hint = hint + self.geometry_encoder(*pictures)
        grids = {
            kind: sampling_grid(layout.required(kind).to(device), frames, back=int(kind == "motion"))
            for kind in self.link_encoders
        }
        context = Context.of(tokens.flatten(0, 1), layout.neighbours, attended.flatten(0, 1))
        return Conditioning(replace(context, mean_text=text.mean(dim=1).repeat_interleave(views, dim=0)), hint, grids)

    def forward(self, sample: Tensor, timestep: Tensor, conditioning: Conditioning) -> list[Tensor]:
        """A residual for each of the UNet's skip connections, then one for its mid block."""
        hidden = self.conv_in(sample) + conditioning.hint
        for kind, encoder in self.link_encoders.items():
            hidden = hidden + encoder(hidden, sample, timestep, conditioning.grids[kind], conditioning.context)
        features, _ = self.descend(hidden, timestep, conditioning.context)
        return [conv(feature) for conv, feature in zip(self.output_convs, features, strict=True)]
