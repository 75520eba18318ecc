"""Writing scenes and their images as a dataset that the nuScenes devkit opens.

Each sample's files are written first, and then its entry in a journal. The tables appear only once every sample has an
entry. So a dataset is either whole or plainly unfinished, and an unfinished one goes on where it stopped.
"""

import glob
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

import magicbev
from magicbev.data.nuscenes import maps, tables
from magicbev.data.nuscenes.index import LIDAR
from magicbev.data.nuscenes.reader import RECORD, RECORD_VERSION, UNFINISHED, Capture, Dataset, FileRecording
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene, sensing
from magicbev.scene.raycast import Solids
from magicbev.storage import atomic, digest, require_empty, write_json

Key = tuple[int, int]
"""A clip's index and a frame's."""

_OWN_VERSION = "v1.0-magicbev"
_BLANK_MASK = "maps/blank.png"


class DatasetWriter:
    """A context in which to `add` each of the `pending` samples. Leaving it without an error finishes the dataset.

    Args:
        job: the settings that decide the dataset's content. They are recorded, and only the same job may resume.
        source: the dataset that the clips are from, whose names, tokens, maps, LiDAR and CAN bus are kept.
    """

    def __init__(self, out: Path, clips: Sequence[Clip], job: dict[str, Any], source: Dataset | None = None) -> None:
        self.out, self.job, self.source = out, json.loads(json.dumps(job)), source
        self.clips = [replace(clip, token=clip.token or digest("scene", clip.name, job)) for clip in clips]
        self._tables = out / (source.version if source else _OWN_VERSION)
        self._journal = out / UNFINISHED
        self._lock = FileLock(self._journal / "lock", timeout=0)

    @staticmethod
    def check(out: Path) -> None:
        """Refuse a folder that holds anything but an unfinished dataset."""
        if not (out / UNFINISHED).is_dir():
            require_empty(out)

    def __enter__(self) -> Self:
        self.check(self.out)
        self._is_new = not self.out.exists()
        self._journal.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing {self.out}. Wait for it, or choose another --out.") from None
        if not (path := self._journal / "job.json").exists():
            write_json(path, self.job)
        begun = json.loads(path.read_bytes())
        if changed := [key for key in begun | self.job if begun.get(key) != self.job.get(key)]:
            self._lock.release()
            was = ", ".join(f"{key} {begun.get(key)!r}" for key in changed)
            raise InputError(
                f"{self.out} was begun with {was}. Repeat that command to finish it, or choose another --out."
            )
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None and not self._tables.exists():
                self._finish()
        finally:
            self._lock.release()
        nothing_written = [path.name for path in self.out.iterdir()] == [UNFINISHED]
        if error is None or nothing_written:
            shutil.rmtree(self._journal)
        if nothing_written and self._is_new:
            self.out.rmdir()

    def pending(self) -> list[Key]:
        """The samples that are not written yet."""
        return [] if self._tables.exists() else [key for key in self._keys() if not self._entry(key).exists()]

    def add(self, key: Key, scene: Scene, images: Sequence[Image.Image], details: dict[str, Any]) -> None:
        """Write one sample. `images` must be those of `scene.rig`; `details` go into the dataset's record."""
        if [list(image.size[::-1]) for image in images] != scene.rig.image_sizes.tolist():
            raise InputError("The images are not of the rig's sizes, so its intrinsics would be wrong for them.")
        clip = self.clips[key[0]]
        scene = replace(self._placed(key[0], scene), token=scene.token or digest("sample", clip.token, key[1]))
        captures = _captures(clip, scene)
        lidar = scene.recording.lidar() if scene.recording else sensing.sweep(scene.rig, Solids.cuboids(scene.boxes))
        if lidar is not None and (scene.recording is None or scene.recording.synthetic_lidar):
            details = details | {"synthetic_lidar": True}
        scene = replace(scene, boxes=sensing.measured(scene, lidar))

        for name, image in zip(scene.rig.names, images, strict=True):
            image.save(self._file(captures[name].filename), "JPEG", quality=95, subsampling=0)
        if lidar is not None:
            lidar.tofile(self._file(captures[LIDAR].filename))
        entry = {"rows": tables.sample_rows(clip, scene, captures), "description": scene.prompt}
        entry |= {"position": scene.world_from_ego[:2, 3].tolist(), "details": {"token": scene.token, **details}}
        write_json(self._entry(key), entry)

    def _finish(self) -> None:
        entries = [[self._read((c, f)) for f in range(len(clip))] for c, clip in enumerate(self.clips)]
        logs = [clip.log or _own_log(clip) for clip in self.clips]
        masks: dict[str, list[str]] = {}
        for token in dict.fromkeys(log["token"] for log in logs):
            masks.setdefault(self.source.masks[token] if self.source else _BLANK_MASK, []).append(token)
        self._write_maps(entries, masks)
        general: tables.Tables = {
            "log": logs,
            "map": [
                {"token": digest("map", name), "category": "semantic_prior", "filename": name, "log_tokens": tokens}
                for name, tokens in masks.items()
            ],
            "scene": [
                {
                    "token": clip.token,
                    "name": clip.name,
                    "log_token": log["token"],
                    "description": own[0]["description"],
                }
                for clip, log, own in zip(self.clips, logs, entries, strict=True)
            ],
        }
        samples = [entry for own in entries for entry in own]
        header = {"format_version": RECORD_VERSION, "magicbev": magicbev.__version__}
        write_json(
            self.out / RECORD, header | self.job | {"samples": [entry["details"] for entry in samples]}, indent=1
        )
        with atomic(self._tables) as aside:
            for name, rows in tables.merge([general, *(entry["rows"] for entry in samples)]).items():
                write_json(aside / f"{name}.json", rows)

    def _write_maps(self, entries: list[list[dict[str, Any]]], masks: dict[str, list[str]]) -> None:
        if self.source is None:
            # The devkit insists on a mask of the drivable area, which the vector map has made obsolete.
            Image.new("L", (16, 16)).save(self._file(_BLANK_MASK))
            paths = (np.array([entry["position"] for entry in own]) for own in entries)
            scenes = (self._placed(index, clip[0]) for index, clip in enumerate(self.clips))
            write_json(
                self.out / f"maps/expansion/{maps.LOCATION}.json", maps.expansion(zip(scenes, paths, strict=True))
            )
            return
        root = self.source.root
        names = [*masks, *{f"maps/expansion/{Path(clip.log['location']).name}.json" for clip in self.clips}]
        for clip in self.clips:
            names += [f"can_bus/{path.name}" for path in root.glob(f"can_bus/{glob.escape(clip.name)}_*.json")]
        for name in names:
            if (root / name).is_file():
                shutil.copyfile(root / name, self._file(name))

    def _placed(self, clip: int, scene: Scene) -> Scene:
        """The scene in the dataset's world frame."""
        if self.source is not None:
            return scene
        plot, exposures = maps.plot(clip, len(self.clips)), scene.world_from_exposures
        moved = None if exposures is None else plot @ exposures
        return replace(scene, world_from_ego=plot @ scene.world_from_ego, world_from_exposures=moved)

    def _keys(self) -> Iterator[Key]:
        return ((index, frame) for index, clip in enumerate(self.clips) for frame in range(len(clip)))

    def _entry(self, key: Key) -> Path:
        return self._journal / f"{key[0]}-{key[1]}.json"

    def _read(self, key: Key) -> dict[str, Any]:
        return json.loads(self._entry(key).read_bytes())

    def _file(self, name: str) -> Path:
        (self.out / name).parent.mkdir(parents=True, exist_ok=True)
        return self.out / name


def _captures(clip: Clip, scene: Scene) -> dict[str, Capture]:
    """A source's own tokens and file names, so that lists made from it still hold; otherwise new ones."""
    kept = scene.recording.captures if isinstance(scene.recording, FileRecording) else {}
    captures = {}
    for channel in (*scene.rig.names, LIDAR):
        suffixes = (".pcd.bin", ".bin") if channel == LIDAR else (".jpg", ".jpeg")
        token = digest("sample_data", scene.token, channel)
        name = f"samples/{channel}/{digest(clip.token)[:12]}__{channel}__{int(scene.timestamp)}{suffixes[0]}"
        capture = kept.get(channel, Capture(token, name, scene.timestamp))
        captures[channel] = capture if capture.filename.endswith(suffixes) else replace(capture, filename=name)
    return captures


def _own_log(clip: Clip) -> dict[str, str]:
    unknown = {"vehicle": "magicbev", "date_captured": ""}
    return {"token": digest("log", clip.token), "logfile": clip.name, "location": maps.LOCATION, **unknown}
