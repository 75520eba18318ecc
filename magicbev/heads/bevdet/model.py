"""The head: images are lifted into a BEV, earlier frames are aligned beside it, and CenterPoint finds the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from magicbev.errors import InputError
from magicbev.heads.bevdet import losses, published, views
from magicbev.heads.bevdet.config import BEVDetConfig
from magicbev.heads.bevdet.decoding import decode
from magicbev.heads.bevdet.networks import BevEncoder, CameraAwareDepthNet, CenterHead, ImageEncoder, PlainDepthNet
from magicbev.heads.bevdet.views import Geometry
from magicbev.heads.contract import Example, Head
from magicbev.heads.layers.blocks import NORMS, Stages
from magicbev.heads.layers.pooling import pool
from magicbev.scene import Observation, Prediction, frames
from magicbev.scene.perception import SEGMENT_CELL, SEGMENT_REACH, SEGMENTS
from magicbev.storage import validate

_UNCHANGED = np.eye(3)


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
        self.depth_net = (PlainDepthNet if settings.depth_net == "plain" else CameraAwareDepthNet)(settings)
        shortcut = 1 if settings.slim else 3
        stages = Stages(width, [width], [settings.frame_blocks], NORMS[settings.norm], 1, shortcut)
        self.frame_encoder = stages[0] if self.history else nn.Identity()
        self.bev_encoder = BevEncoder(settings)
        self.center_head = CenterHead(settings)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_pretrained(cls, name: str | Path, **hub_options: Any) -> Self:
        """Load a folder or a hub id of ours, or one of BEVDet's published `.pth` files."""
        if Path(name).suffix != ".pth":
            return super().from_pretrained(name, **hub_options)
        config, weights = published.read(Path(name).expanduser())
        head = cls(**config)
        head.info = published.info(head.history)
        return head.filled(weights, name)

    def load_imagenet(self) -> None:
        """Start the backbone from ImageNet weights."""
        if self.config.backbone == "small":
            raise InputError("The small backbone has no ImageNet weights. Set imagenet to false.")
        self.image_encoder.load_imagenet()

    def describe_input(self) -> str:
        return "bicubic resize to cover {}x{}, cut from the top, intrinsics to match".format(*self.config.input_size)

    @torch.no_grad()
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        bevs, new_states, current = [], [], self.see(observations)
        for now, state in zip(current, states or [None] * len(current), strict=True):
            now = replace(now, bev=self.lift(now, now.geometry, now.geometry)[0])
            bevs.append(self._with_history(now, state or ()))
            new_states.append((now, *(state or ()))[: self.history] or None)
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

    def loss(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        config, settings = self.config, self.config.augmentation
        observations = [Observation.of(each.scene) for each in examples]
        image_changes = [
            each.rng and views.image_changes(each.rng, len(each.scene.rig), config.input_size, settings)
            for each in examples
        ]
        bev_changes = [views.bev_change(each.rng, settings) if each.rng else _UNCHANGED for each in examples]
        bevs, depths, depth_maps, targets = [], [], [], []
        current = self.see(observations, image_changes)
        for example, now, own_changes, change in zip(examples, current, image_changes, bev_changes, strict=True):
            scene, earlier = example.scene, [Observation.of(each) for each in example.history[: self.history]]
            bev, depth = self.lift(now, now.geometry, now.geometry, change)
            with torch.no_grad():
                past = self.see(earlier, [own_changes] * len(earlier)) if earlier else []
            bevs.append(self._with_history(replace(now, bev=bev), past, change))
            boxes = scene.boxes[scene.boxes.has_points]
            boxes = boxes.transformed(np.linalg.inv(now.geometry.world_from_labels) @ scene.world_from_ego)
            targets.append(losses.Targets.of(losses.changed(boxes, change), config))
            if config.depth_weight:
                # A sample without a sweep has no depth to learn from, and still counts for the rest.
                sweep = scene.recording.lidar() if scene.recording else None
                points = np.zeros((0, 3)) if sweep is None else sweep[:, :3]
                points = frames.transform(scene.world_from_ego @ scene.rig.ego_from_lidar, points)
                depths.append(depth)
                depth_maps.append(now.geometry.depth_map(points, config.input_size))

        maps = self.center_head(self.bev_encoder(torch.cat(bevs)))
        result = losses.detection_losses(maps, targets, config)
        if depths:
            result["depth"] = losses.depth_loss(torch.cat(depths), torch.cat(depth_maps).to(self.device), config)
        if config.segmentation:
            masks = [losses.segmentation_target(e.scene, c, config) for e, c in zip(examples, bev_changes, strict=True)]
            logits = maps["segmentation"]
            result["segmentation"] = losses.segmentation_loss(logits, logits.new_tensor(np.stack(masks)), config)
        return result

    def see(self, observations: Sequence[Observation], changes: Sequence[Any] | None = None) -> list[Frame]:
        """Each observation's image features, with optional augmentation (V, 3, 3) of each."""
        inputs, geometries = [], []
        for observation, own in zip(observations, changes or [None] * len(observations), strict=True):
            images, geometry = (
                views.input_images(observation, self.config, self.device, own),
                Geometry.of(observation, self.config, own),
            )
            inputs.append(torch.cat([images, self._horizon(geometry)], dim=1) if self.config.horizon_input else images)
            geometries.append(geometry)
        features = self.image_encoder(torch.cat(inputs).contiguous(memory_format=torch.channels_last))
        return [Frame(*pair) for pair in zip(features.split([len(each) for each in inputs]), geometries, strict=True)]

    def lift(
        self, frame: Frame, poses: Geometry, now: Geometry, change: np.ndarray = _UNCHANGED
    ) -> tuple[Tensor, Tensor]:
        """The BEV (1, C, y, x) of a frame whose cameras stand at `poses`, in the key frame `now`; and its depths."""
        # An earlier frame's depth net is told of the current cameras, as the published weights expect.
        logits, context = self.depth_net(
            frame.features, torch.tensor(now.camera_vectors(change), device=self.device).float()
        )
        depth = logits.float().softmax(dim=1)
        matrices = frame.geometry.key_from_pixel(poses.key_from_camera(now), change)
        bev = pool(depth, context, self.config.frustum.indices(matrices, self.device))
        bev = bev.asinh() if self.config.compress_bev else bev
        return self.frame_encoder(bev[None].contiguous(memory_format=torch.channels_last)), depth

    def _with_history(self, now: Frame, past: Sequence[Frame], change: np.ndarray = _UNCHANGED) -> Tensor:
        """The current BEV and the earlier ones, side by side. The current one stands in for those that are missing."""
        assert now.bev is not None
        with torch.no_grad():
            earlier = [self.aligned(frame, now.geometry, change) for frame in past[: self.history]]
        return torch.cat([now.bev, *earlier, *[now.bev.detach()] * (self.history - len(earlier))], dim=1)

    def aligned(self, frame: Frame, now: Geometry, change: np.ndarray = _UNCHANGED) -> Tensor:
        """An earlier frame's BEV in the current key frame."""
        then = frame.geometry
        if self.config.alignment == "lift":
            return self.lift(frame, then, now, change)[0]
        mounts = now.key_from_camera(now)
        same_rig = frame.bev is not None and np.allclose(mounts, then.key_from_camera(then), atol=1e-6)
        bev = frame.bev if frame.bev is not None and same_rig else self.lift(frame, now, now, change)[0]
        motion, flat = mounts[0] @ np.linalg.inv(then.key_from_camera(now)[0]), change[:2, :2]
        # BEVDet takes a cell to lie at its corner.
        start = -self.config.reach + (0 if self.config.convention == "bevdet" else self.config.cell / 2)
        axis = start + self.config.cell * np.arange(self.config.frustum.cells)
        places = frames.transform(motion, np.stack(np.meshgrid(axis, axis), axis=-1) @ np.linalg.inv(flat).T) @ flat.T
        grid = torch.tensor(2 * (places - start) / (axis[-1] - start) - 1, device=bev.device).float()
        return functional.grid_sample(bev.float(), grid[None], align_corners=True)

    def _horizon(self, geometry: Geometry) -> Tensor:
        """(V, 1, H, W) ten over the depth at which each pixel's ray meets the ground; negative above the horizon."""
        up = geometry.key_from_pixel(geometry.key_from_camera(geometry), _UNCHANGED)[:, 2]
        across, down, constant = torch.tensor(-10 * up[:, :3] / up[:, 3:].clip(min=0.1), device=self.device).float().T
        v, u = (torch.arange(side, device=self.device) + 0.5 for side in self.config.input_size)
        return (across[:, None, None] * u + down[:, None, None] * v[:, None] + constant[:, None, None])[:, None]

    def _masks(self, logits: Tensor) -> dict[str, np.ndarray]:
        axis = torch.arange(-SEGMENT_REACH, SEGMENT_REACH, SEGMENT_CELL, device=logits.device) / self.config.reach
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)
        shares = functional.grid_sample(logits[None].sigmoid(), grid[None], align_corners=False)[0].cpu().numpy()
        return {name: share > least for name, share, least in zip(SEGMENTS, shares, (0.5, 0.35), strict=True)}
