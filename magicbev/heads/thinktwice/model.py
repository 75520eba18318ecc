"""The head: an encoder, a coarse plan, and layers that each think it over."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from magicbev.convolution import use_wide_convs
from magicbev.errors import InputError
from magicbev.heads.bevdet import BEVDet
from magicbev.heads.bevdet.losses import depth_loss
from magicbev.heads.contract import CROPPED, Example, Head
from magicbev.heads.layers.transfer import sent
from magicbev.heads.registry import load_any
from magicbev.heads.thinktwice import inputs, losses
from magicbev.heads.thinktwice.config import ThinkTwiceConfig
from magicbev.heads.thinktwice.decoder import DecoderLayer
from magicbev.heads.thinktwice.encoder import Encoded, Encoder
from magicbev.heads.thinktwice.inputs import Frame, Seen, Situation, Sweep
from magicbev.heads.thinktwice.raster import CHANNELS
from magicbev.heads.thinktwice.samples import Labels, Reader, Sample
from magicbev.heads.thinktwice.teacher import Teacher
from magicbev.heads.thinktwice.trunk import CoarseHead, Stage
from magicbev.scene import Observation, Prediction, vehicle
from magicbev.storage import overlaid, validate


class Moment(NamedTuple):
    """A state is the latest few of these, the newest first."""

    frame: Frame
    sweep: Sweep | None


class ThinkTwice(Head):
    """Plans along the observation's `route`. Its keyword arguments are those of `ThinkTwiceConfig`."""

    config: ThinkTwiceConfig
    needs_route = True
    future = 16
    """More than it plans, to know where a slow car's route leads."""

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = settings = validate(ThinkTwiceConfig, config, "thinktwice")
        self.history, self.takes_lidar = max(settings.history, 2), settings.lidar  # a speed is made of three poses
        self.encoder, self.coarse, self.teacher = Encoder(settings), CoarseHead(settings), Teacher(settings)
        self.layers = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.layers))
        self.layout = nn.Conv2d(settings.encoder_widths[0], len(CHANNELS), 1)
        self.layout.get_parameter("bias").data[3:5] = -3
        self._reader = Reader(settings)
        use_wide_convs(self)

    @classmethod
    def over_encoder(cls, source: str, **config: Any) -> Self:
        """An untrained head over the image encoder and the depth net of a BEVDet that magicbev trained."""
        trained = load_any(source)
        if not isinstance(trained, BEVDet):
            raise InputError(f"ThinkTwice takes its image encoder from a BEVDet, and {source} is not one.")
        head = cls(**overlaid({"bevdet": trained.saved_config}, config))
        weights = {f"encoder.camera.{key}": each for key, each in trained.camera_weights().items()}
        return head.filled(head.state_dict() | weights, source)

    def load_imagenet(self) -> None:
        """Start the backbone from ImageNet weights."""
        self.encoder.camera.image_encoder.load_imagenet()

    def describe_input(self) -> str:
        return CROPPED.format(*self.config.bevdet.input_size)

    @torch.no_grad()
    def predict(
        self, observations: Sequence[Observation], states: Sequence[Any] | None = None
    ) -> tuple[list[Prediction], list[Any]]:
        pairs = zip(observations, states or [None] * len(observations), strict=True)
        situations, new_states = zip(*(self.situation(*pair) for pair in pairs), strict=True)
        last = self.stages(situations)[-1]
        plans, shares = (each.double().cpu().numpy() for each in (last.waypoints, last.betas.mean))
        controls = vehicle.LEAST_CONTROL + shares * (vehicle.MOST_CONTROL - vehicle.LEAST_CONTROL)
        predictions = [Prediction(plan=plan, controls=own) for plan, own in zip(plans, controls, strict=True)]
        return predictions, list(new_states)

    @torch.no_grad()
    def situation(self, observation: Observation, state: Sequence[Moment] | None) -> tuple[Situation, Any]:
        """What `stages` takes, with the images already seen, and the new state."""
        config, lidar, frame = self.config, observation.lidar, Frame.of(observation, self.config)
        sweep = None if lidar is None or not config.lidar else Sweep.of(lidar, observation.rig, frame.world_from_ego)
        moments = (
            Moment(replace(frame, pixels=None, seen=Seen(*self.encoder.camera(frame)[:2])), sweep),
            *(state or ()),
        )
        voxels = None if sweep is None else inputs.voxels([each.sweep for each in moments if each.sweep], config)
        speed = (observation.can_bus or {}).get("vel", [0])[0]
        told = inputs.state(speed, observation.route[config.target_metres], observation.command)
        return Situation([each.frame for each in moments], voxels, told), moments[: config.history] or None

    def stages(self, situations: Sequence[Situation], look: bool = True, prediction: bool = True) -> list[Stage]:
        """The coarse plan, and then each layer's."""
        encoded, state = self.encoder(situations, [self._seen(each) for each in situations]), self._state(situations)
        first, embedded, _ = self.coarse(encoded.bev, state)
        parts = sent([look and self.config.look, prediction and self.config.prediction], state)
        stages = [first]
        for layer in self.layers:
            stages.append(layer(stages[-1], encoded, state, embedded, self.coarse.flatten, parts.expand(len(state), 2)))
        return stages

    def collate(self, examples: Sequence[Example]) -> list[Sample]:
        return [self._reader.sample(example) for example in examples]

    def loss(self, examples: Sequence[Example | Sample]) -> dict[str, Tensor]:
        samples = [each if isinstance(each, Sample) else self._reader.sample(each) for each in examples]
        config, situations = self.config, [each.situation for each in samples]
        state = self._state(situations)
        columns = zip(*(each.labels for each in samples), strict=True)
        labels: Any = Labels(*(sent(own, self.device).float() for own in columns))  # type: ignore[arg-type]
        taught, extras = self.teacher(labels.rasters[:, 0], state)
        result = {}
        if next(self.teacher.parameters()).requires_grad:
            own = losses.driving([taught], labels) | losses.extras(extras, labels, state)
            result = {f"teacher {name}": loss for name, loss in own.items()}
        if config.teacher_only:
            return result | {"teacher speed": result["teacher speed"] + self.idle(self)}

        seen = [self._seen(each) for each in situations]
        encoded = self.encoder(situations, seen)
        first, embedded, extras = self.coarse(encoded.bev, state)
        # Where the driver's future is unknown, the teacher's stands in.
        truth = labels.waypoints.where(labels.waypoints.isfinite(), taught.waypoints.detach())
        given = first._replace(waypoints=truth, controls=taught.controls.detach())
        free, forced = self._both_passes(self._misled(first, state), given, encoded, state, embedded)
        result |= losses.driving([first, *free], labels) | losses.extras(extras, labels, state)
        result["distillation"] = config.distillation_weight * losses.distillation([first, *free, *forced], taught)
        if forced:
            with torch.no_grad():
                futures = self.teacher.see(labels.rasters[:, 1:].flatten(0, 1)).unflatten(0, (len(state), -1))
            result |= losses.forcing(forced, given, futures, labels)
            result["futures"] = config.distillation_weight * result["futures"]
        layout = losses.layout(self.layout(encoded.fine), labels.rasters[:, 0])
        result["layout"] = config.layout_weight * layout + self.idle(self.encoder.lidar)
        return result | self._image_losses(samples, [own[0] for own in seen])

    def _misled(self, first: Stage, state: Tensor) -> Stage:
        if not (self.training and self.config.misled_share):
            return first
        is_misled = torch.rand(len(state), 1, 1, 1, device=state.device) < self.config.misled_share
        return self.coarse(first.bev.roll(1, dims=0).where(is_misled, first.bev), state)[0]

    def _both_passes(
        self, first: Stage, given: Stage, encoded: Encoded, state: Tensor, embedded: Tensor
    ) -> tuple[list[Stage], list[Stage]]:
        """The layers on their own plans, and with teacher forcing, as one batch."""
        count, cameras = len(state), encoded.cameras
        parts = (torch.rand(count, 2, device=state.device) >= self.config.part_dropout * self.training).float()
        parts *= sent([self.config.look, self.config.prediction], parts)
        state, embedded, parts, bev, summary, fine, matrices, firsts = (
            torch.cat([each, each])
            for each in (state, embedded, parts, first.bev, first.summary, encoded.fine, *cameras[1:])
        )
        encoded = Encoded(bev, fine, cameras._replace(place_from_ego=matrices, firsts=firsts))
        stage, free, forced = Stage(first.waypoints, first.controls, bev, summary), [], []
        for layer in self.layers:
            waypoints, controls = (torch.cat([stage[i][:count], given[i]]) for i in (0, 1))  # type: ignore[index,list-item]
            before = stage._replace(waypoints=waypoints, controls=controls)
            stage = layer(before, encoded, state, embedded, self.coarse.flatten, parts)
            free.append(Stage(*(each[:count] for each in stage)))
            forced.append(Stage(*(each[count:] for each in stage)))
        return free, forced

    def _image_losses(self, samples: Sequence[Sample], seen: Sequence[Seen]) -> dict[str, Tensor]:
        config, result = self.config, {}
        targets = [each.image_targets for each in samples if each.image_targets]
        if not targets or self._camera_is_frozen:
            return {}
        depths, classes = (torch.cat(own).to(self.device) for own in zip(*targets, strict=True))
        if config.bevdet.depth_weight:
            result["depth"] = depth_loss(
                torch.cat([each.depth for each in seen if each.depth is not None]), depths, config.bevdet
            )
        if logits := [each.segmentation for each in seen if each.segmentation is not None]:
            result["segmentation"] = config.segmentation_weight * losses.segmentation(torch.cat(logits), classes)
        return result

    @property
    def _camera_is_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.encoder.camera.parameters())

    def _seen(self, situation: Situation) -> list[Seen]:
        """Earlier frames get no gradient. What frozen image networks see of a frame is kept in place of its pixels."""
        seen = []
        for age, frame in enumerate(situation.frames):
            if frame.seen is None and self._camera_is_frozen:
                frame.seen, frame.pixels = Seen(*(each.half() for each in self.encoder.camera(frame)[:2])), None
            with torch.set_grad_enabled(torch.is_grad_enabled() and not age):
                seen.append(frame.seen or self.encoder.camera(frame))
        return seen

    def _state(self, situations: Sequence[Situation]) -> Tensor:
        return sent([each.state for each in situations], self.device).float()
