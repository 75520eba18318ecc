"""How far variants are from their source, and from each other."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image
from scipy.stats import entropy

from magicbev.scene import Scene, captions

_THUMBNAIL, _MOVED = (8, 4), 1.0


def gist(source: Scene, variant: Scene, images: Sequence[Image.Image]) -> dict[str, Any]:
    """What `diversity` needs of one sample, as JSON holds it."""
    old, new = source.boxes, variant.boxes
    apart = np.linalg.norm(new.centers[:, None] - old.centers, axis=-1) + _MOVED * (new.labels[:, None] != old.labels)
    pairs = {"source": source, "variants": variant}
    return {
        "classes": {name: scene.boxes.names for name, scene in pairs.items()},
        "conditions": {name: [" ".join(captions.light_and_sky(scene.prompt))] for name, scene in pairs.items()},
        "new": int((apart.min(axis=1, initial=np.inf) >= _MOVED).sum()),
        "thumbnail": b"".join(image.resize(_THUMBNAIL, Image.Resampling.BOX).tobytes() for image in images).hex(),
    }


def diversity(frames: Iterable[Sequence[dict[str, Any]]]) -> dict[str, Any]:
    """From the gists of each source frame's variants. A count's `effective` number is e to its entropy."""
    counts: dict[str, Any] = {kind: {"source": Counter(), "variants": Counter()} for kind in ("classes", "conditions")}
    new, differences, pairs = 0, 0.0, 0
    for variants in frames:
        for own in variants:
            new += own["new"]
            for kind, sets in counts.items():
                for name, counter in sets.items():
                    counter.update(own[kind][name])
        for first, second in pairwise(np.frombuffer(bytes.fromhex(own["thumbnail"]), np.uint8) for own in variants):
            differences, pairs = differences + np.abs(first / 255 - second / 255).mean(), pairs + 1
    result: dict[str, Any] = {"new_boxes": new / max(counts["classes"]["variants"].total(), 1)}
    result["colour_difference"] = differences / pairs if pairs else None
    for kind, sets in counts.items():
        result[kind] = {
            name: {"effective": _effective(own), "counts": dict(sorted(own.items()))} for name, own in sets.items()
        }
    return result


def _effective(counts: Counter[str]) -> float:
    return float(np.exp(entropy(list(counts.values())))) if counts else 0.0
