"""The encoder: images are lifted, earlier frames aligned beside them, and LiDAR fused in if there is any."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.heads.bevdet import views
from magicbev.heads.bevdet.networks import ImageEncoder, depth_net
from magicbev.heads.layers.blocks import NORMS, ConvBlock, FpnLss, ResidualBlock, Stages
from magicbev.heads.layers.pooling import pool
from magicbev.heads.layers.transfer import sent
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.inputs import MIRROR, VOXEL_FEATURES, Frame, Seen, Situation
from magicbev.heads.thinktwice.raster import IMAGE_CLASSES
from magicbev.heads.thinktwice.trunk import Excitation


class Cameras(NamedTuple):
    """The features (N, h, w, C) of a batch's N images."""

    features: Tensor
    place_from_ego: Tensor
    """(B, V, 3, 4) to x and y from 0 to 1, times depth. Zeros fill up the smaller rigs."""
    firsts: Tensor
    """(B,) where each sample's images start."""


class Encoded(NamedTuple):
    """A batch's BEV, the finer map that it came from, and the present images."""

    bev: Tensor
    fine: Tensor
    cameras: Cameras


class CameraBranch(nn.Module):
    """BEVDet's image encoder and depth net, under the names that they have there, and a segmentation beside them."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        self.config, camera = config, config.bevdet
        self.image_encoder, self.depth_net = ImageEncoder(camera), depth_net(camera)
        self.segmenter: nn.Module | None = None
        if config.segmentation_weight:
            hidden = ConvBlock(camera.neck_width, camera.bev_width, NORMS[camera.norm])
            self.segmenter = nn.Sequential(hidden, nn.Conv2d(camera.bev_width, len(IMAGE_CLASSES), 1))
            self.merge = nn.Conv2d(len(IMAGE_CLASSES), camera.bev_width, 3, padding=1)

    def forward(self, frame: Frame) -> Seen:
        config, geometry, device = self.config, frame.geometry, next(self.parameters()).device
        pixels, horizons, cameras = (
            sent(np.asarray(each), device)
            for each in (frame.pixels, geometry.horizons, geometry.camera_vectors(views.UNCHANGED))
        )
        features = self.image_encoder(views.network_input(pixels, horizons.float(), config.bevdet))
        (logits, context), segmentation = self.depth_net(features, cameras.float()), None
        if self.segmenter:
            segmentation = self.segmenter(features).float()
            context = context + self.merge(segmentation.detach().softmax(dim=1))
        grid_from_camera = np.linalg.inv(config.ego_from_grid) @ geometry.key_from_camera(geometry)
        indices = config.frustum.indices(geometry.key_from_pixel(grid_from_camera, views.UNCHANGED).round(7), device)
        depth = logits.float().softmax(dim=1)
        return Seen(context.permute(0, 2, 3, 1), pool(depth, context, indices).asinh(), depth, segmentation)


class Encoder(nn.Module):
    """Takes situations whose frames have been seen."""

    def __init__(self, config: ThinkTwiceConfig) -> None:
        super().__init__()
        self.config, norm, (fine, *coarser) = config, NORMS[config.norm], config.encoder_widths
        self.camera = CameraBranch(config)
        self.merge = ConvBlock(config.bevdet.bev_width * (1 + config.history), fine, norm, 1)
        self.lidar: nn.Module | None = None
        if config.lidar:
            self.lidar = ConvBlock(VOXEL_FEATURES * config.lidar_slices, fine, NORMS["group"])
        self.fuse = ResidualBlock(fine, fine, norm)
        self.stages = Stages(fine, coarser, (1, 1), norm, 2, 1)
        self.neck = FpnLss((fine, coarser[-1]), fine, norm, 1)
        self.output = nn.Sequential(ConvBlock(coarser[-1], config.bev_width, norm), Excitation(config.bev_width))

    def forward(self, situations: Sequence[Situation], seen: Sequence[Sequence[Seen]]) -> Encoded:
        lifts = [self._aligned(*pair) for pair in zip(situations, seen, strict=True)]
        fused = self.merge(torch.cat(lifts).contiguous(memory_format=torch.channels_last))
        sensed = [number for number, each in enumerate(situations) if each.voxels is not None]
        if self.lidar and sensed:
            voxels = sent(np.array([situations[number].voxels for number in sensed]), fused.device)
            fused = fused.index_add(0, sent(sensed, fused.device), self.lidar(voxels).to(fused.dtype))
        fused = self.fuse(fused)
        coarse = self.stages(fused)[-1]
        return Encoded(self.output(coarse), self.neck(fused, coarse), self._cameras(situations, seen))

    def _aligned(self, situation: Situation, seen: Sequence[Seen]) -> Tensor:
        """Every frame's lift on the present grid. The present one stands in for those that are missing."""
        config, lifts = self.config, [seen[0].lifted.float()] * (1 + self.config.history)
        grids = [frame.world_from_ego @ config.ego_from_grid for frame in situation.frames]
        for age, (grid, own) in enumerate(zip(grids[1:], seen[1:], strict=True), 1):
            matrix = (np.linalg.inv(grid) @ grids[0])[None, :2, [0, 1, 3]] / [1, 1, config.reach]
            places = functional.affine_grid(sent(matrix, lifts[0]), list(lifts[0].shape), align_corners=False)
            lifts[age] = functional.grid_sample(own.lifted.float(), places.float(), align_corners=False)
        return torch.cat(lifts, dim=1).flip(2) if situation.mirrored else torch.cat(lifts, dim=1)

    def _cameras(self, situations: Sequence[Situation], seen: Sequence[Sequence[Seen]]) -> Cameras:
        features, (height, width) = torch.cat([own[0].features for own in seen]).float(), self.config.bevdet.input_size
        counts = [len(own[0].features) for own in seen]
        matrices = np.zeros((len(situations), max(counts), 3, 4))
        for own, each, count in zip(matrices, situations, counts, strict=True):
            own[:count] = each.frames[0].pixel_from_ego @ (MIRROR if each.mirrored else np.eye(4))
        matrices /= np.array([width, height, 1])[:, None]
        return Cameras(features, sent(matrices, features), sent(np.cumsum([0, *counts[:-1]]), features))
