"""Finding a checkpoint: built in, in a folder, or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from magicbev.errors import InputError
from magicbev.storage import ASSETS

BUILTIN = ASSETS / "generator"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def locate(name: str | Path, patterns: Sequence[str], **options: Any) -> Path:
    """The folder of a checkpoint. From the hub, only files that match `patterns` are fetched."""
    if str(name) == "builtin":
        return BUILTIN
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if isinstance(name, Path) or path.exists() or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise InputError(f"There is no model folder {name}. Give builtin, a folder, or a hub id such as owner/name.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), **options))
    except Exception as error:  # the client's errors, and those of its HTTP library, share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub. Check the name and your "
            f"connection, run `hf auth login` if it is private, or download it elsewhere and give its folder. ({cause})"
        ) from error
