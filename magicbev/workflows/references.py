"""The true images that go with generated data."""

from pathlib import Path

from magicbev.data.sources import Source, open_any, open_source
from magicbev.errors import InputError
from magicbev.scene import Clip, Scene


def open_reference(data: Source, name: str | Path | None, warnings: list[str]) -> Source | None:
    """The source that is named, or else the one that `data` was generated from, if its images are there and alike."""
    if name is not None:
        other = open_any(name, data.split)
        if other.imagery is None:
            raise InputError(f"{name} is only a layout, and has no images to serve as a reference.")
    elif data.record.get("source_imagery"):
        try:
            other = open_source(data.record["source"], data.record["split"])
            other.clips[0][0].images()
        except InputError as error:
            warnings.append(f"There is no reference, because the source's images cannot be read. {error}")
            return None
    else:
        return None
    if other.imagery != data.imagery:
        message = f"The reference's imagery is {other.imagery} and the data's {data.imagery}, so no head suits both."
        warnings.append(message if name else f"{message} It is left out.")
        return other if name else None
    return other


class Counterparts:
    """Finds a sample in a reference."""

    def __init__(self, reference: Source) -> None:
        self._clips = {clip.name: clip for clip in reference.clips}

    def of(self, clip: Clip, scene: Scene) -> Scene | None:
        """The reference's scene of the same moment and layout."""
        other = self._clips.get(clip.name)
        at = None if other is None else other.index_at(scene.timestamp)
        found = None if other is None or at is None else other[at]
        return found if found and found.token == scene.token else None


def leaks(data: Source) -> list[str]:
    """A warning, if the generator that drew `data` was trained on any of its scenes."""
    if not (seen := data.record.get("seen_by_generator")):
        return []
    return [
        f"The generator was trained on {seen} of the source's clips, so these figures flatter it. Use held-out scenes."
    ]
