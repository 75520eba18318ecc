"""Long jobs that can be killed and run again, and shared among processes."""

import errno
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

from magicbev.errors import InputError
from magicbev.storage import remove_leftovers, require_empty, write_json

UNFINISHED = ".unfinished"

T = TypeVar("T")


class Team:
    """The processes that share a job: here one alone. An `Accelerator` is a team too."""

    process_index, num_processes, is_main_process = 0, 1, True

    def wait_for_everyone(self) -> None:
        """Return once all have called this."""


class Journal:
    """A hidden folder in `out`, with an entry for each piece of work that is done. It goes when the job is.

    Args:
        job: the settings that decide the result. Only the same job may resume.
    """

    def __init__(self, out: Path, job: dict[str, Any], team: Team | None = None) -> None:
        self.out, self.job, self.team = out, json.loads(json.dumps(job)), team or Team()
        self.folder = out / UNFINISHED

    @staticmethod
    def check(out: Path) -> None:
        """Refuse a folder that holds anything but an unfinished job."""
        if not (out / UNFINISHED).is_dir():
            require_empty(out)

    @contextmanager
    def open(self, finish: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Every process works in this block. After it, the main one alone calls `finish`."""
        try:
            with self._held() if self.team.is_main_process else self._shared():
                yield
                self.team.wait_for_everyone()
                if self.team.is_main_process:
                    finish()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"The disk of {self.out} is full. Free some space and repeat the command: it goes on where it stopped."
            ) from None
        self.team.wait_for_everyone()

    def own(self, keys: Sequence[T]) -> Sequence[T]:
        """This process's share of the work."""
        return keys[self.team.process_index :: self.team.num_processes]

    def results(self, work: Callable[[int], Any], count: int, title: str, unit: str) -> Iterator[Any]:
        """What `work` gives for each number, as JSON holds it. What an earlier run has done is not done again."""
        own = self.own(range(count))
        pending = [number for number in own if not self.has(f"{unit}-{number}")]
        shown = {"initial": len(own) - len(pending), "unit": unit, "disable": not self.team.is_main_process}
        for number in tqdm(pending, title, len(own), **shown):
            self.write(f"{unit}-{number}", work(number))
        self.team.wait_for_everyone()
        return (self.read(f"{unit}-{number}") for number in range(count))

    def has(self, name: str) -> bool:
        """Whether this piece is done."""
        return (self.folder / f"{name}.json").exists()

    def read(self, name: str) -> Any:
        """A piece's entry."""
        return json.loads((self.folder / f"{name}.json").read_bytes())

    def write(self, name: str, entry: Any) -> None:
        """Mark a piece as done."""
        write_json(self.folder / f"{name}.json", entry)

    @contextmanager
    def _shared(self) -> Iterator[None]:
        self.team.wait_for_everyone()
        yield

    @contextmanager
    def _held(self) -> Iterator[None]:
        self.check(self.out)
        is_new, is_done = not self.out.exists(), False
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock", timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another process is writing {self.out}. Wait for it, or choose another --out.") from None
        try:
            with lock:
                self._require_same_job()
                for folder in (self.out, *filter(Path.is_dir, self.out.iterdir())):
                    remove_leftovers(folder)
                with self._shared():
                    yield
            is_done = True
        finally:
            own = self.folder / "lock", self.folder / "job.json"
            is_blank = all(path.is_dir() or path in own for path in self.out.rglob("*"))
            for folder in self.out.iterdir() if is_blank else [self.folder] * is_done:
                shutil.rmtree(folder)
            if is_blank and is_new:
                self.out.rmdir()

    def _require_same_job(self) -> None:
        if not self.has("job"):
            self.write("job", self.job)
        begun = self.read("job")
        if changed := [key for key in begun | self.job if begun.get(key) != self.job.get(key)]:
            was = ", ".join(f"{key} {begun.get(key)!r}" for key in changed)
            raise InputError(
                f"{self.out} was begun with {was}. Repeat that command to finish it, or choose another --out."
            )
