"""Writing scenes and their images as a dataset that the nuScenes devkit opens.

Each sample's files are written first, and then its entry in a journal. The tables appear only once every sample has an
entry. So a dataset is either whole or plainly unfinished, and an unfinished one goes on where it stopped.
"""

import glob
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

import magicbev
from magicbev.data.nuscenes import maps, tables
from magicbev.data.nuscenes.index import LIDAR
from magicbev.data.nuscenes.reader import RECORD, RECORD_VERSION, Capture, Dataset, FileRecording
from magicbev.journal import Journal, Team
from magicbev.scene import Clip, Scene, sensing
from magicbev.scene.raycast import Solids
from magicbev.spool import Spools
from magicbev.storage import atomic, digest

Key = tuple[int, int]
"""A clip's index and a frame's."""

_OWN_VERSION = "v1.0-magicbev"
_BLANK_MASK = "maps/blank.png"


class DatasetWriter:
    """A context in which to `add` each of the `pending` samples. Leaving it without an error finishes the dataset.

    Args:
        job: the settings that decide the dataset's content. They are recorded, and only the same job may resume.
        source: the dataset that the clips are from, whose names, tokens, maps, LiDAR and CAN bus are kept.
        journal: in place of a new one, that of a job which is already open and will call `finish` itself.
    """

    def __init__(
        self,
        out: Path,
        clips: Sequence[Clip],
        job: dict[str, Any],
        source: Dataset | None = None,
        team: Team | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.out, self.job, self.source, self.journal = out, job, source, journal or Journal(out, job, team)
        self.clips = [replace(clip, token=clip.token or digest("scene", clip.name, job)) for clip in clips]
        self.summary: Callable[[], dict[str, Any]] = dict
        """Gives what else to record, once all samples are written."""
        self._tables = out / (source.version if source else _OWN_VERSION)

    def __enter__(self) -> Self:
        self._open = self.journal.open(self.finish)
        self._open.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    @property
    def keys(self) -> list[Key]:
        """Of all its samples."""
        return [(index, frame) for index, clip in enumerate(self.clips) for frame in range(len(clip))]

    def has(self, key: Key) -> bool:
        """Whether this sample is written."""
        return self.journal.has("{}-{}".format(*key))

    def pending(self) -> list[Key]:
        """This process's samples that are not written yet."""
        return [key for key in self.journal.own(self.keys) if not self.has(key)]

    def add(self, key: Key, scene: Scene, images: Sequence[Image.Image] | None, details: dict[str, Any]) -> None:
        """Write one sample, with images of `scene.rig` or else its own. `details` go into the dataset's record."""
        clip, recording = self.clips[key[0]], scene.recording
        scene = replace(self._placed(key[0], scene), token=scene.token or digest("sample", clip.token, key[1]))
        captures = _captures(clip, scene)
        lidar = recording.lidar() if recording else sensing.sweep(scene.rig, Solids.cuboids(scene.boxes))
        is_synthetic = lidar is not None and (recording is None or recording.synthetic_lidar)
        details = details | {
            name: True for name, holds in (("synthetic_lidar", is_synthetic), ("in_lapse", scene.in_lapse)) if holds
        }
        scene = replace(scene, boxes=sensing.measured(scene, lidar))

        if images is None and isinstance(recording, FileRecording):
            for name in scene.rig.names:
                shutil.copyfile(recording.root / recording.captures[name].filename, self._file(captures[name].filename))
        else:
            images = scene.images() if images is None else images
            scene.rig.require_sizes(images)
            for name, image in zip(scene.rig.names, images, strict=True):
                image.save(self._file(captures[name].filename), "JPEG", quality=95, subsampling=0)
        if lidar is not None:
            self._file(captures[LIDAR].filename).write_bytes(lidar.tobytes())
        entry = {"rows": tables.sample_rows(clip, scene, captures), "description": scene.prompt}
        entry |= {"position": scene.world_from_ego[:2, 3].tolist(), "details": {"token": scene.token, **details}}
        self.journal.write("{}-{}".format(*key), entry)

    def finish(self) -> None:
        """Write the maps, the record and the tables. Only one clip's rows are in memory at a time."""
        if self._tables.exists():
            return
        logs = [clip.log or _own_log(clip) for clip in self.clips]
        masks: dict[str, list[str]] = {}
        for token in dict.fromkeys(log["token"] for log in logs):
            masks.setdefault(self.source.masks[token] if self.source else _BLANK_MASK, []).append(token)
        self._write_maps(masks)
        with Spools(self.journal.folder) as spools:
            for name, rows in tables.linked(self._rows(logs, masks, spools["details"].append)):
                spools[name].extend(rows)
            header = {"format_version": RECORD_VERSION, "magicbev": magicbev.__version__}
            spools.write(self.out / RECORD, header | self.job | self.summary() | {"samples": spools["details"]})
            with atomic(self._tables) as aside:
                for name in tables.NAMES:
                    spools.write(aside / f"{name}.json", spools[name])

    def _rows(
        self, logs: list[dict[str, str]], masks: dict[str, list[str]], note: Callable[[Any], None]
    ) -> Iterator[list[tables.Tables]]:
        priors = ({"token": digest("map", name), "filename": name, "log_tokens": own} for name, own in masks.items())
        yield [{"log": logs, "map": [row | {"category": "semantic_prior"} for row in priors]}]
        for number, (clip, log) in enumerate(zip(self.clips, logs, strict=True)):
            entries = list(self._entries(number))
            for entry in entries:
                note(entry["details"])
            row = {"token": clip.token, "name": clip.name, "log_token": log["token"]}
            yield [{"scene": [row | {"description": entries[0]["description"]}]}, *(each["rows"] for each in entries)]

    def _entries(self, clip: int) -> Iterator[dict[str, Any]]:
        return (self.journal.read(f"{clip}-{frame}") for frame in range(len(self.clips[clip])))

    def _write_maps(self, masks: dict[str, list[str]]) -> None:
        if self.source is None:
            # The devkit insists on a mask of the drivable area, which the vector map has made obsolete.
            Image.new("L", (16, 16)).save(self._file(_BLANK_MASK))
            drives = (
                (self._placed(index, clip[0]), np.array([entry["position"] for entry in self._entries(index)]))
                for index, clip in enumerate(self.clips)
            )
            with Spools(self.journal.folder) as spools:
                spools.write(self.out / f"maps/expansion/{maps.LOCATION}.json", maps.expansion(drives, spools))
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
