"""The end of a job: its warnings in the log, and its result on disk."""

import logging
from pathlib import Path
from typing import Any

from magicbev.storage import write_json

logger = logging.getLogger(__name__)


def conclude(path: Path, result: dict[str, Any], indent: int | None = 1) -> None:
    """The main process alone calls this."""
    for warning in result["protocol"]["warnings"]:
        logger.warning(warning)
    write_json(path, result, indent=indent)
