"""JSON lists that grow on disk, so that writing a large table takes no memory."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from magicbev.storage import atomic


class Spool:
    """One list, a row to a line."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._count = file, 0

    def __len__(self) -> int:
        return self._count

    def append(self, row: Any) -> None:
        """One more row."""
        self._file.write(",\n" * bool(self._count) + json.dumps(row))
        self._count += 1

    def extend(self, rows: Iterable[Any]) -> None:
        """Several."""
        for row in rows:
            self.append(row)

    def copy_to(self, file: IO[str]) -> None:
        """The whole list."""
        self._file.seek(0)
        file.write("[\n")
        shutil.copyfileobj(self._file, file)
        file.write("\n]")


class Spools(ExitStack):
    """A context that has a list for any name, in nameless files on the disk of `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._lists: dict[str, Spool] = {}

    def __getitem__(self, name: str) -> Spool:
        if name not in self._lists:
            self._lists[name] = Spool(self.enter_context(tempfile.TemporaryFile("w+", dir=self._folder)))  # noqa: SIM115
        return self._lists[name]

    @staticmethod
    def write(path: Path, content: Spool | dict[str, Any]) -> None:
        """A JSON file of one list, or of a dictionary some of whose values are lists."""
        with atomic(path) as aside, aside.open("w") as file:
            if isinstance(content, Spool):
                return content.copy_to(file)
            for number, (key, value) in enumerate(content.items()):
                file.write((",\n" if number else "{\n") + json.dumps(key) + ": ")
                value.copy_to(file) if isinstance(value, Spool) else file.write(json.dumps(value))
            file.write("\n}\n")
        return None
