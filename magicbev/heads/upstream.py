"""What the converters of published checkpoints share."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from magicbev import hub
from magicbev.heads.contract import HeadInfo


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights of an mmcv checkpoint, and its notes, such as the text of its `config`."""
    content = hub.read_pickle(path)
    content = content if isinstance(content, dict) else {}
    return content.get("state_dict", content), content.get("meta") or {}


def renamed(weights: dict[str, Tensor], renames: dict[str, str]) -> dict[str, Tensor]:
    """With each pattern replaced in turn. A name that comes to nothing is dropped."""
    result, patterns = {}, [(re.compile(pattern), replacement) for pattern, replacement in renames.items()]
    for key, tensor in weights.items():
        for pattern, replacement in patterns:
            key = pattern.sub(replacement, key)
        result[key] = tensor
    result.pop("", None)
    return result


def info(authors: str, temporal: bool = True) -> HeadInfo:
    """The record that the published files lack."""
    interval, trained_on = 0.5 if temporal else None, f"nuScenes train, by {authors}'s authors"
    return HeadInfo(imagery="real", frame_interval=interval, fields_of_view=(64, 91), trained_on=trained_on)
