"""The head: images are lifted into a BEV, earlier frames are aligned beside it, and CenterPoint finds the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional

from magicbev.convolution import use_wide_convs
from magicbev.heads import upstream
from magicbev.heads.bevdet import losses, published, views
from magicbev.heads.bevdet.batch import Batch, Views, collate
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.decoding import decode
from magicbev.heads.bevdet.networks import BevEncoder, CenterHead, ImageEncoder, depth_net
from magicbev.heads.bevdet.views import UNCHANGED, Geometry
from magicbev.heads.contract import CROPPED, Example, Head
from magicbev.heads.layers.blocks import NORMS, Stages
from magicbev.heads.layers.pooling import PoolIndices, pool
from magicbev.heads.layers.transfer import sent
from magicbev.scene import Observation, Prediction
from magicbev.scene.perception import SEGMENT_CELL, SEGMENT_REACH, SEGMENTS
from magicbev.storage import validate


@dataclass(frozen=True, eq=False)
class Frame:
    """One moment's image features (V, C, h, w). A state is the latest few, the newest first."""

    features: Tensor
    geometry: Geometry
    bev: Tensor | None = None
    """What they gave when they were current."""


class BEVDet(Head):
    """Detects nuScenes' ten classes from any rig's images. Its keyword arguments are those of `BEVDetConfig`."""

    config: BEVDetConfig

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = settings = validate(BEVDetConfig, config, "bevdet")
        self.history, width = settings.history, settings.bev_width
        self.image_encoder = ImageEncoder(settings)
        self.depth_net = depth_net(settings)
        shortcut = 1 if settings.slim else 3
        stages = Stages(width, [width], [settings.frame_blocks], NORMS[settings.norm], 1, shortcut)
        self.frame_encoder = stages[0] if self.history else nn.Identity()
        self.bev_encoder = BevEncoder(settings)
        self.center_head = CenterHead(settings)
        use_wide_convs(self)

    @classmethod
    def from_pretrained(cls, name: str | Path, **hub_options: Any) -> Self:
        """Load a folder or a hub id of ours, or one of BEVDet's published `.pth` files."""
        if Path(name).suffix != ".pth":
            return super().from_pretrained(name, **hub_options)
        return upstream.loaded(cls, *published.read(Path(name).expanduser()), name)

    def load_imagenet(self) -> None:
        """Start the backbone from ImageNet weights."""
        self.image_encoder.load_imagenet()

    def camera_weights(self) -> dict[str, Tensor]:
        """Those of the image encoder and the depth net, which other heads may start from."""
        return {key: each for key, each in self.state_dict().items() if key.startswith(("image_encoder", "depth_net"))}

    def describe_input(self) -> str:
        return CROPPED.format(*self.config.input_size)

    @torch.no_grad()
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        bevs, new_states, current = [], [], self.see(observations)
        for now, state in zip(current, states or [None] * len(current), strict=True):
            bev = self.lift(now, now.geometry, now.geometry)
            earlier = [self.aligned(frame, now.geometry) for frame in (state or ())[: self.history]]
            # The current BEV stands in for those that are missing.
            bevs.append(torch.cat([bev, *earlier, *[bev] * (self.history - len(earlier))], dim=1))
            new_states.append((replace(now, bev=bev), *(state or ()))[: self.history] or None)
        maps = self.center_head(self.bev_encoder(torch.cat(bevs)))

        predictions = []
        for index, (observation, now) in enumerate(zip(observations, current, strict=True)):
            own = {name: batch[index] for name, batch in maps.items()}
            boxes, scores = decode(own, self.config)
            boxes = boxes.transformed(np.linalg.inv(observation.world_from_ego) @ now.geometry.world_from_labels)
            predictions.append(
                Prediction(boxes, scores, self._masks(own["segmentation"]) if "segmentation" in own else None)
            )
        return predictions, new_states

    def collate(self, examples: Sequence[Example]) -> Batch:
        return collate(examples, self.config)

    def loss(self, examples: Sequence[Example] | Batch) -> dict[str, Tensor]:
        config = self.config
        batch = send_to_device(examples if isinstance(examples, Batch) else self.collate(examples), self.device)
        bevs, depth = self._lift_views(batch.now)
        with torch.no_grad():
            earlier = bevs[:0] if batch.past is None else self._lift_views(batch.past)[0]
            earlier = earlier if batch.warps is None else _warped(earlier, batch.warps)
            history = torch.cat([bevs, earlier])[batch.history].flatten(1, 2)
        maps = self.center_head(self.bev_encoder(torch.cat([bevs, history], dim=1)))

        result = losses.detection_losses(maps, batch.targets, config)
        if batch.depths is not None:
            result["depth"] = losses.depth_loss(depth, batch.depths, config)
        if batch.masks is not None:
            result["segmentation"] = losses.segmentation_loss(maps["segmentation"], batch.masks, config)
        return result

    def see(self, observations: Sequence[Observation]) -> list[Frame]:
        """Each observation's image features."""
        geometries = [Geometry.of(observation, self.config) for observation in observations]
        pixels = np.concatenate([views.input_pixels(each, self.config) for each in observations])
        horizons = np.concatenate([geometry.horizons for geometry in geometries])
        features = self._features(sent(pixels, self.device), sent(horizons, self.device).float())
        parts = features.split([len(observation.rig) for observation in observations])
        return [Frame(*pair) for pair in zip(parts, geometries, strict=True)]

    def lift(self, frame: Frame, poses: Geometry, now: Geometry) -> Tensor:
        """The BEV (1, C, y, x) of a frame whose cameras stand at `poses`, in the key frame `now`."""
        # An earlier frame's depth net is told of the current cameras, as the published weights expect.
        cameras = sent(now.camera_vectors(UNCHANGED), self.device).float()
        matrices = frame.geometry.key_from_pixel(poses.key_from_camera(now), UNCHANGED)
        return self._splat(frame.features, cameras, self.config.frustum.indices(matrices, self.device))[0]

    def aligned(self, frame: Frame, now: Geometry) -> Tensor:
        """An earlier frame's BEV in the current key frame."""
        then = frame.geometry
        if self.config.alignment == "lift":
            return self.lift(frame, then, now)
        same_rig = np.allclose(now.key_from_camera(now), then.key_from_camera(then), atol=1e-6)
        bev = frame.bev if frame.bev is not None and same_rig else self.lift(frame, now, now)
        return _warped(bev, sent(then.warp(now, UNCHANGED, self.config)[None], bev.device))

    def _features(self, pixels: Tensor, horizons: Tensor) -> Tensor:
        return self.image_encoder(views.network_input(pixels, horizons, self.config))

    def _lift_views(self, seen: Views) -> tuple[Tensor, Tensor]:
        indices = self.config.frustum.batch_indices(seen.matrices, seen.owners, seen.frames)
        return self._splat(self._features(seen.pixels, seen.horizons), seen.cameras, indices)

    def _splat(self, features: Tensor, cameras: Tensor, indices: PoolIndices) -> tuple[Tensor, Tensor]:
        """BEVs (B, C, y, x), and the depth distributions that gave them."""
        logits, context = self.depth_net(features, cameras)
        depth = logits.float().softmax(dim=1)
        bevs = pool(depth, context, indices)
        return self.frame_encoder(bevs.asinh() if self.config.compress_bev else bevs), depth

    def _masks(self, logits: Tensor) -> dict[str, np.ndarray]:
        axis = torch.arange(-SEGMENT_REACH, SEGMENT_REACH, SEGMENT_CELL, device=logits.device) / self.config.reach
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)
        shares = functional.grid_sample(logits[None].sigmoid(), grid[None], align_corners=False)[0].cpu().numpy()
        return {name: share > least for name, share, least in zip(SEGMENTS, shares, (0.5, 0.35), strict=True)}


def _warped(bevs: Tensor, grids: Tensor) -> Tensor:
    return functional.grid_sample(bevs.float(), grids, align_corners=True).to(bevs.dtype)
