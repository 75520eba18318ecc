"""What the converters of published checkpoints share."""

import re
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from magicbev import hub
from magicbev.heads.contract import Head, HeadInfo
from magicbev.scene.perception import STEP

H = TypeVar("H", bound=Head)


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


def loaded(kind: type[H], config: dict[str, Any], weights: dict[str, Tensor], source: object) -> H:
    """The head of a published file, with the record that such files lack."""
    head = kind(**config)
    interval, trained_on = STEP if head.history else None, f"nuScenes train, by {kind.__name__}'s authors"
    head.info = HeadInfo(imagery="real", frame_interval=interval, fields_of_view=(64, 91), trained_on=trained_on)
    return head.filled(weights, source)
