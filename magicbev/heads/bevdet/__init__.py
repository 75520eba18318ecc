"""BEVDet and BEVDet4D (Huang et al., 2021 and 2022), in plain PyTorch."""

from magicbev.heads.bevdet.model import BEVDet

__all__ = ["BEVDet"]
