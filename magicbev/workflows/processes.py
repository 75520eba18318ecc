"""The processes that `accelerate launch` started, or this one alone."""

from datetime import timedelta
from typing import Any

from accelerate import Accelerator, InitProcessGroupKwargs

_PATIENCE = timedelta(days=7)  # one may finish its share of a long job well before another


def team() -> Any:
    """A `journal.Team`, with this process's `device`."""
    return Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=_PATIENCE)])
