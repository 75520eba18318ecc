"""What all checkpoints share: finding one in a folder or on the Hugging Face hub, and reading it safely."""

import codecs
import hashlib
import json
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch

from magicbev.errors import InputError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
RUN_RECORD, FINAL = "run.json", "final"
"""What marks the folder of a training run, and where its finished model is."""


def locate(name: str | Path, patterns: Sequence[str], **options: Any) -> Path:
    """The folder of a checkpoint. From the hub, only files that match `patterns` are fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / RUN_RECORD).exists() and not (path / FINAL).is_dir():
            raise InputError(f"The training run in {name} has not finished. Name one of its checkpoint folders.")
        return path / FINAL if (path / RUN_RECORD).exists() else path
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


def upload(
    save: Callable[[str], None], repo_id: str, private: bool | None = None, token: str | None = None, **commit: Any
) -> None:
    """Upload what `save` writes into a folder, as one commit, which takes `commit_message` and `create_pr`."""
    repo_id = huggingface_hub.create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        huggingface_hub.upload_folder(repo_id=repo_id, folder_path=folder, token=token, **commit)


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's configuration file."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Download or copy the checkpoint again.") from None


def require_match(source: object, missing: Iterable[str], unexpected: Iterable[str]) -> None:
    """Refuse weights that do not fill their model exactly, where the libraries only warn."""
    faults = [
        f"{len(keys)} {kind} ({', '.join(keys[:4])}{', ...' * (len(keys) > 4)})"
        for kind, keys in (("missing", sorted(missing)), ("unexpected", sorted(unexpected)))
        if keys
    ]
    if faults:
        raise InputError(f"The weights in {source} do not fit their config.json. Tensors: {' and '.join(faults)}.")


def read_pickle(path: Path) -> Any:
    """A file of `torch.save`, if it holds nothing but tensors, plain values, and NumPy numbers and arrays."""
    makers: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]]
    names = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in makers for core in ("core", "_core")]
    numbers: list[Any] = [*names, bytes, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhilqefdU")]
    try:
        with torch.serialization.safe_globals(numbers):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and could run code. It was not loaded."
        ) from None
    except (OSError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(f"Cannot read {path}. Download it again. ({str(error).partition('. ')[0]})") from None


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        array = np.zeros(1)
        makers: list[Any] = [array.__reduce__()[0], array.__reduce_ex__(5)[0], array[0].__reduce__()[0]]
        for each in [*makers, np.ndarray, np.dtype, codecs.encode]:
            if each.__name__ == name and module.partition(".")[0] in ("numpy", "_codecs"):
                return each
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def read_arrays(path: Path) -> Any:
    """A plain pickle, if it holds nothing but NumPy arrays and plain values."""
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file).load()
    except (OSError, pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"Cannot read {path} as NumPy arrays: {error}") from None


def weights_digest(model: torch.nn.Module) -> str:
    """Stands for all of a model's weights."""
    hashed = hashlib.sha256()
    for tensor in model.state_dict().values():
        hashed.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()
