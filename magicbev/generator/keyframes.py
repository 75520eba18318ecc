"""Tables of which frames each frame's self-attention looks at. A frame that is listed twice counts twice."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from magicbev.errors import InputError, unknown

_RATE = 6  # MagicDrive's keyframes: 2 Hz in clips of 12 Hz

Keyframes = str | Sequence[Sequence[int]]
"""A table's name, or for each frame the frames that it looks at."""


def _magicdrive(frame: int, frames: int) -> list[int]:
    last = (frames - 1) // _RATE * _RATE
    if frame % _RATE:
        key = min(frame // _RATE * _RATE, last - _RATE)
        return [key, key + _RATE, frame - 1, frame]
    if frame == 0:
        return [0, 0, _RATE, 2 * _RATE]
    if frame == last < frames - 1:
        return [frame - 2 * _RATE, frame - _RATE, frame, frame]
    return [frame - _RATE, frame, frame, frame + _RATE]


TABLES: dict[str, Callable[[int, int], list[int]]] = {
    "none": lambda frame, frames: [frame],
    "first": lambda frame, frames: [0],
    "first_and_previous": lambda frame, frames: [0, frame - 1],
    "previous_and_own": lambda frame, frames: [frame - 1, frame],
    "magicdrive": _magicdrive,
}


def keyframe_table(keyframes: Keyframes, length: int, frames: int) -> Tensor:
    """(frames, K) for the first `frames` of a window of `length`. The nearest frame stands in for one outside it."""
    if isinstance(keyframes, str):
        if keyframes not in TABLES:
            raise unknown("keyframe table", keyframes, TABLES)
        keyframes = [TABLES[keyframes](frame, length) for frame in range(length)]
    elif (
        len(keyframes) != length
        or len({len(row) for row in keyframes}) > 1
        or not all(len(row) and 0 <= min(row) <= max(row) < length for row in keyframes)
    ):
        raise InputError(f"A keyframe table needs {length} rows of equal length, of frames from 0 to {length - 1}.")
    return torch.tensor(keyframes)[:frames].clamp(0, frames - 1)
