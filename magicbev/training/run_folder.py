"""A run's folder: `checkpoint-STEP/`, `final/`, `metrics.jsonl` and `pictures/`. Only the main process writes."""

import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from magicbev import hub
from magicbev.errors import InputError
from magicbev.storage import atomic, remove_leftovers, require_empty, write_json
from magicbev.training.recipe import MAY_CHANGE, Recipe

FORMAT_VERSION = 1
STATE = "state.pt"
_METRICS = "metrics.jsonl"


class RunFolder:
    """Refuses a folder that holds anything but a run of the same recipe."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self._recipe = path, recipe.model_dump(mode="json")
        self._lock = FileLock(path / ".lock", timeout=0)
        if not (path / hub.RUN_RECORD).exists():
            require_empty(path)
            return
        record = hub.read_json(path / hub.RUN_RECORD)
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer magicbev. Upgrade to resume it.")
        begun = record["recipe"]
        changed = [
            key for key, value in self._recipe.items() if key not in MAY_CHANGE and begun.get(key, value) != value
        ]
        if changed and self.checkpoints():
            was = "; ".join(f"{key} was {begun[key]}, and is now {self._recipe[key]}" for key in changed)
            raise InputError(f"{path} holds a run of another recipe: {was}. Choose another --out, with start_from.")

    def checkpoints(self) -> list[Path]:
        """The whole ones, the oldest first."""
        found = (path for path in self.path.glob("checkpoint-*") if path.name.partition("-")[2].isdigit())
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def latest_state(self) -> dict[str, Any] | None:
        """What the newest checkpoint resumes from."""
        checkpoints = self.checkpoints()
        return hub.read_pickle(checkpoints[-1] / STATE) if checkpoints else None

    def begin(self, step: int) -> None:
        """Take the folder, and clear away what a killed run wrote after the checkpoint of `step`."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        write_json(self.path / hub.RUN_RECORD, {"format_version": FORMAT_VERSION, "recipe": self._recipe}, indent=1)
        remove_leftovers(self.path)
        with (self.path / _METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line, _ in zip(file, range(step), strict=False)))

    def end(self) -> None:
        """Give the folder up."""
        self._lock.release()

    def log(self, figures: dict[str, Any]) -> None:
        """Add one step's line. What is not finite is null."""
        line = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        with (self.path / _METRICS).open("a") as file:
            print(json.dumps(line), file=file)

    def save(self, state: dict[str, Any], export: Callable[[Path], None], keep: int) -> None:
        """Write a checkpoint whole, and only then remove old ones."""
        with atomic(self.path / f"checkpoint-{state['step']:06}") as aside:
            export(aside)
            torch.save(state, aside / STATE)
            for path in (self.path / _METRICS, *(path for path in aside.rglob("*") if path.is_file())):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        for old in self.checkpoints()[:-keep]:
            self._remove(old)

    def finish(self) -> None:
        """Make `final/` the newest checkpoint's model."""
        with atomic(self.path / hub.FINAL) as aside:
            shutil.copytree(self.checkpoints()[-1], aside, ignore=shutil.ignore_patterns(STATE))
            self._remove(self.path / hub.FINAL)

    def _remove(self, folder: Path) -> None:
        """Renamed first, so that half of one never passes for a whole."""
        if folder.exists():
            shutil.rmtree(folder.rename(folder.with_name(f".00000000-{folder.name}")))
