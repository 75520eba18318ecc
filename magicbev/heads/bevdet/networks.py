"""BEVDet's networks: the image encoder, the depth nets, the BEV encoder and the CenterPoint head."""

import torch
from torch import Tensor, nn
from torchvision import models

from magicbev.errors import InputError
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.layers.blocks import NORMS, ConvBlock, Fpn, FpnLss, Norm, ResidualBlock, Stages, upsampled
from magicbev.heads.layers.folding import ResNet
from magicbev.scene import CLASSES
from magicbev.scene.perception import SEGMENTS

CODE = {"offset": 2, "height": 1, "size": 3, "heading": 2, "velocity": 2}
"""The maps that describe a box at its centre cell, and their widths."""

_LAST_WIDTHS = {"resnet18": 512, "resnet34": 512, "swin_t": 768, "swin_s": 768, "swin_b": 1024}
_RARE = -2.19  # the logit of 0.1, at which heat maps start


class ImageEncoder(nn.Module):
    """A backbone's last two stages, joined by a neck at the finer one's stride."""

    def __init__(self, config: BEVDetConfig) -> None:
        super().__init__()
        norm, self._name = NORMS[config.norm], config.backbone
        self.backbone: nn.Module
        if config.backbone == "small":
            stem, *widths = config.small_widths
            self.stem = nn.Sequential(nn.Conv2d(3 + config.horizon_input, stem, 6, 4, 1), nn.ReLU(inplace=True))
            self.backbone = Stages(stem, widths, (2, 2), norm, 2, 1)
        else:
            self.backbone = self._torchvision(None)
            last = _LAST_WIDTHS.get(config.backbone, 2048)
            widths = [last // 2, last]
        lss = config.neck == "fpn_lss"
        self.neck = (
            FpnLss(widths, config.neck_width, norm, 1 if config.slim else 3) if lss else Fpn(widths, config.neck_width)
        )

    def load_imagenet(self) -> None:
        """Start a ResNet or Swin backbone from torchvision's ImageNet weights."""
        if self._name == "small":
            raise InputError("The small backbone has no ImageNet weights. Set imagenet to false.")
        self.backbone.load_state_dict(self._torchvision("IMAGENET1K_V1").state_dict())

    def _torchvision(self, weights: str | None) -> nn.Module:
        if self._name.startswith("swin"):
            return models.get_model(self._name, weights=weights).features
        return ResNet(self._name, weights=weights)

    def stages(self, images: Tensor) -> list[Tensor]:
        """The finer and the coarser feature map."""
        if self._name == "small":
            return self.backbone(self.stem(images))
        if self._name.startswith("resnet"):
            return self.backbone(images)[-2:]
        outputs = [images := layer(images) for layer in self.backbone.children()]
        # Swin's stages alternate with its merging layers, and put channels last.
        return [outputs[i].permute(0, 3, 1, 2) for i in (-3, -1)]

    def forward(self, images: Tensor) -> Tensor:
        return self.neck(*self.stages(images))


class PlainDepthNet(nn.Conv2d):
    """Depth logits and context from one 1x1 convolution."""

    def __init__(self, config: BEVDetConfig) -> None:
        super().__init__(config.neck_width, config.frustum.bins + config.bev_width, 1)
        self._split = [config.frustum.bins, config.bev_width]

    def forward(self, features: Tensor, cameras: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(features).split(self._split, dim=1)


class CameraAwareDepthNet(nn.Module):
    """BEVDepth's: the calibration gates the features, and depth has a deep branch of its own."""

    def __init__(self, config: BEVDetConfig) -> None:
        super().__init__()
        width, norm = config.neck_width, NORMS[config.norm]
        self.camera_norm = nn.BatchNorm1d(27)
        self.reduce = ConvBlock(width, width, norm, bias=True)
        self.depth_gate, self.context_gate = _gate(width), _gate(width)
        self.context = nn.Conv2d(width, config.bev_width, 1)
        blocks = (ResidualBlock(width, width, norm) for _ in range(3))
        self.depth = nn.Sequential(*blocks, _Aspp(width, norm), nn.Conv2d(width, config.frustum.bins, 1))

    def forward(self, features: Tensor, cameras: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(cameras.device.type, enabled=False):
            cameras = self.camera_norm(cameras)
        features = self.reduce(features)
        depth, context = (features * gate(cameras)[..., None, None] for gate in (self.depth_gate, self.context_gate))
        return self.depth(depth), self.context(context)


def depth_net(config: BEVDetConfig) -> nn.Module:
    """The kind that the settings name."""
    return (PlainDepthNet if config.depth_net == "plain" else CameraAwareDepthNet)(config)


def _gate(width: int) -> nn.Sequential:
    first, second = (nn.Linear(inputs, width) for inputs in (27, width))
    return nn.Sequential(
        first, nn.ReLU(), second, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.Sigmoid()
    )


class _Aspp(nn.Module):
    """Atrous spatial pyramid pooling."""

    def __init__(self, width: int, norm: Norm, inner: int = 96) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            ConvBlock(width, inner, norm, *each) for each in ((1, 1), (3, 6), (3, 12), (3, 18))
        )
        self.overall = ConvBlock(width, inner, nn.BatchNorm2d, 1)
        self.join = ConvBlock(5 * inner, width, norm, 1)
        self.dropout = nn.Dropout(0.5)

    def forward(self, features: Tensor) -> Tensor:
        branches = [branch(features) for branch in self.branches]
        overall = self.overall(features.mean(dim=(2, 3), keepdim=True)).expand_as(branches[0])
        return self.dropout(self.join(torch.cat([*branches, overall], dim=1)))


class BevEncoder(nn.Module):
    """Down to an eighth of the grid, and back up."""

    def __init__(self, config: BEVDetConfig) -> None:
        super().__init__()
        norm, widths, size = NORMS[config.norm], config.encoder_widths, 1 if config.slim else 3
        wide, narrow = config.decoder_widths
        self.stages = Stages(config.bev_width * (1 + config.history), widths, config.encoder_blocks, norm, 2, size)
        self.neck = FpnLss((widths[0], widths[-1]), wide, norm, size)
        self.output = nn.Sequential(ConvBlock(wide, narrow, norm), nn.Conv2d(narrow, narrow, 1))

    def forward(self, bev: Tensor) -> Tensor:
        fine, _, coarse = self.stages(bev)
        return self.output(upsampled(self.neck(fine, coarse), bev.shape[2:]))


class CenterHead(nn.Module):
    """A heat map of centres for each class, the box code, and optionally segmentation logits."""

    def __init__(self, config: BEVDetConfig) -> None:
        super().__init__()
        norm, width, size = NORMS[config.norm], config.head_width, 1 if config.slim else 3
        outputs = {"heatmap": len(CLASSES), **CODE} | ({"segmentation": len(SEGMENTS)} if config.segmentation else {})
        self.shared = ConvBlock(config.decoder_widths[1], width, norm)
        last = {name: nn.Conv2d(width, count, size, padding=size // 2) for name, count in outputs.items()}
        self.branches = nn.ModuleDict(
            {name: nn.Sequential(ConvBlock(width, width, norm, size), last[name]) for name in last}
        )
        nn.init.constant_(last["heatmap"].get_parameter("bias"), _RARE)

    def forward(self, bev: Tensor) -> dict[str, Tensor]:
        shared = self.shared(bev)
        return {name: branch(shared).float() for name, branch in self.branches.items()}
