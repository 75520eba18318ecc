"""From pixels to features: a ResNet with deformable convolutions and a pyramid, or BEVDet's encoder and lift."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models, ops

from magicbev.convolution import use_wide_convs
from magicbev.heads.bevdet import views
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.networks import ImageEncoder, depth_net
from magicbev.heads.bevformer.config import EncoderConfig
from magicbev.heads.bevformer.convolution import DeformableConv
from magicbev.heads.bevformer.shots import Shot
from magicbev.heads.layers.folding import ResNet
from magicbev.heads.layers.pooling import pool
from magicbev.heads.layers.transfer import sent
from magicbev.scene.perception import MAP_REACH

_MULTIPLE = 32


class ResNetPyramid(nn.Module):
    """Caffe's ResNet, which takes BGR bytes and strides in each block's first convolution, under a four-level FPN."""

    levels = 4

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self._name = config.backbone
        self.resnet = resnet = ResNet(config.backbone, norm_layer=ops.FrozenBatchNorm2d)
        for first in (resnet.layer2[0], resnet.layer3[0], resnet.layer4[0]):
            first.conv1.stride, first.conv2.stride = (2, 2), (1, 1)
        for block in (*resnet.layer3, *resnet.layer4):
            block.conv2 = DeformableConv(block.conv2.in_channels)
        for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4):
            block.bn3.weight.fill_(0.1)  # or, untrained and with its norms frozen, it would overflow
        self.width = width = config.width
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in (512, 1024, 2048))
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, stride, 1) for stride in (1, 1, 1, 2))
        use_wide_convs(self)

    def load_imagenet(self) -> None:
        """Start from torchvision's ImageNet weights, made to take BGR bytes and deformable kernels at half strength."""
        weights = models.get_model(self._name, weights="IMAGENET1K_V1").state_dict()
        weights["conv1.weight"] = (weights["conv1.weight"] / torch.tensor(views.SPREAD)[:, None, None]).flip(1)
        for name, part in self.resnet.named_modules():
            if isinstance(part, DeformableConv):
                weights[f"{name}.weight"] *= 2
        self.resnet.load_state_dict({key: weights.get(key, own) for key, own in self.resnet.state_dict().items()})

    def forward(self, shot: Shot, device: torch.device) -> tuple[list[Tensor], tuple[int, int], None]:
        """Each level's features (V, C, h, w), and the size of the image that they cover."""
        height, width = shot.pixels.shape[1:3]
        padding, mean = (0, -width % _MULTIPLE, 0, -height % _MULTIPLE), sent(views.MEAN[::-1], device).float()
        pixels = sent(shot.pixels, device)
        # On a CPU, one camera at a time is as fast and takes a sixth of the memory.
        parts = pixels.split(1 if pixels.is_cpu else len(pixels))
        pyramids = [self.pyramid(functional.pad((part.flip(-1) - mean).permute(0, 3, 1, 2), padding)) for part in parts]
        return (
            [torch.cat(level) for level in zip(*pyramids, strict=True)],
            (height + padding[3], width + padding[1]),
            None,
        )

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """At strides 8, 16, 32 and 64."""
        pairs = zip(self.laterals, self.resnet(images), strict=True)
        levels = [lateral(features) for lateral, features in pairs]
        for level in (1, 0):
            levels[level] = levels[level] + functional.interpolate(levels[level + 1], levels[level].shape[2:])
        levels = [output(level) for output, level in zip(self.outputs[:3], levels, strict=True)]
        return [*levels, self.outputs[3](levels[-1])]


class LiftingBackbone(nn.Module):
    """BEVDet's image encoder and depth net, under the names that they have there."""

    levels = 1

    def __init__(self, bevdet: BEVDetConfig, cells: int) -> None:
        super().__init__()
        self.config, self.width = bevdet, bevdet.neck_width
        self.image_encoder, self.depth_net = ImageEncoder(bevdet), depth_net(bevdet)
        self.frustum = replace(bevdet.frustum, reach=MAP_REACH, cell=MAP_REACH / cells, as_bevdet=False)

    def forward(self, shot: Shot, device: torch.device) -> tuple[list[Tensor], tuple[int, int], Tensor]:
        """The features, the size that they cover, and their lift (1, C, y, x) into cells half as wide as the BEV's."""
        geometry = shot.geometry
        pixels, horizons, cameras = (
            sent(each, device) for each in (shot.pixels, geometry.horizons, geometry.camera_vectors(views.UNCHANGED))
        )
        features = self.image_encoder(views.network_input(pixels, horizons.float(), self.config))
        logits, context = self.depth_net(features, cameras.float())
        indices = self.frustum.indices(shot.raised_from_pixel, device)
        return [features], self.config.input_size, pool(logits.float().softmax(dim=1), context, indices).asinh()
