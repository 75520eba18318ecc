"""What the heads over this encoder share."""

from pathlib import Path
from typing import Any, Self

from torch import Tensor

from magicbev.errors import InputError
from magicbev.heads.bevdet import BEVDet
from magicbev.heads.bevformer import published
from magicbev.heads.bevformer.backbone import ResNetPyramid
from magicbev.heads.bevformer.config import BevFormerConfig, EncoderConfig
from magicbev.heads.bevformer.encoder import BevEncoder
from magicbev.heads.contract import CROPPED, Head
from magicbev.heads.registry import load_any


class BevFormerHead(Head):
    """A head that takes video, and whose encoder may be another's."""

    config: BevFormerConfig

    def __init__(self, config: BevFormerConfig) -> None:
        super().__init__()
        self.config, self.history, self.encoder = config, config.history, BevEncoder(config)

    def describe_input(self) -> str:
        return CROPPED.format(*self.config.image_size)

    def load_imagenet(self) -> None:
        """Start the ResNet from ImageNet weights."""
        if not isinstance(self.encoder.backbone, ResNetPyramid):
            raise InputError("For BEVDet's image encoder, set encoder_from to a trained BEVDet, in place of imagenet.")
        self.encoder.backbone.load_imagenet()

    @classmethod
    def over_encoder(cls, source: str, **config: Any) -> Self:
        """An untrained head over a trained encoder, whose settings are its defaults.

        Args:
            source: a published `.pth` of BEVFormer, UniAD or ViDAR, a UniAD or ViDAR of ours, or a BEVDet, which gives
                its image encoder and depth net. A bundled head's name stands for its built-in weights.
        """
        if Path(source).suffix == ".pth":
            settings, weights = cls._published_start(Path(source).expanduser())
        else:
            settings, weights = _start_from_ours(source)
        head = cls(**settings | config)
        own = head.state_dict()
        if not weights.keys() <= own.keys():
            raise InputError(f"The encoder of {source} does not fit these settings. Leave the encoder's out of config.")
        return head.filled(own | weights, source)

    @classmethod
    def _published_start(cls, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, weights = published.read(path)
        return settings, _of_encoder(weights)


def _start_from_ours(source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    trained = load_any(source)
    if isinstance(trained, BevFormerHead):
        settings = {name: trained.saved_config[name] for name in EncoderConfig.model_fields}
        return settings, _of_encoder(trained.state_dict())
    if not isinstance(trained, BEVDet):
        raise InputError(f"{source} holds no BEVDet, UniAD or ViDAR whose encoder could be taken.")
    weights = trained.camera_weights()
    return {"bevdet": trained.saved_config}, {f"encoder.backbone.{key}": each for key, each in weights.items()}


def _of_encoder(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in weights.items() if key.startswith("encoder.")}
