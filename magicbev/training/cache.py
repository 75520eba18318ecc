"""Tensors that are costly to make, kept in the user's cache folder under everything that they depend on."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from magicbev.storage import atomic, cache_folder, digest


class Cache:
    """A file of tensors for each key. Several processes may fill it at once."""

    def __init__(self, *depends_on: object) -> None:
        self._folder = cache_folder() / "samples" / digest(*depends_on)

    def __contains__(self, key: object) -> bool:
        return self._path(key).exists()

    def get(self, key: object) -> dict[str, Tensor] | None:
        """The tensors, unless they are missing or a crash has cut their file short."""
        try:
            return load_file(self._path(key))
        except (FileNotFoundError, SafetensorError):
            return None

    def put(self, key: object, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keep the tensors, and return them as `get` will."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        with atomic(self._path(key)) as aside:
            save_file(tensors, aside)
        return tensors

    def _path(self, key: object) -> Path:
        return self._folder / f"{digest(key)}.safetensors"
