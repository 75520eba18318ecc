"""Perception models that judge scenes, under one contract."""

from magicbev.heads.contract import Example, Head, HeadInfo
from magicbev.heads.registry import load_head

__all__ = ["Example", "Head", "HeadInfo", "load_head"]
