"""What the benchmarks of the built-in models share: parts of the held-out set, scored in memory."""

import tempfile
from dataclasses import replace

from magicbev.data.sources import open_source
from magicbev.scene import sensing
from magicbev.workflows.score import score

SOURCE = open_source("sim:48")


def runs(frames, every=1):
    """So many frames in a row of every so many clips, starting at various times."""
    starts = ((clip, 5 * number % (len(clip) + 1 - frames)) for number, clip in enumerate(SOURCE.clips[::every]))
    return [replace(clip, frames=list(map(sensing.observed, clip.frames[at : at + frames]))) for clip, at in starts]


def redrawn(clips, draw):
    """The clips with the images that `draw` gives for each one's scenes."""
    pairs = (zip(clip.frames, draw(number, clip.frames), strict=True) for number, clip in enumerate(clips))
    return [
        replace(clip, frames=[s.with_images(views) for s, views in own]) for clip, own in zip(clips, pairs, strict=True)
    ]


def scored(clips, heads=("bevdet",), **record):
    """`score`'s result. `record` is what a dataset's would say."""
    with tempfile.TemporaryDirectory() as out:
        return score(replace(SOURCE, clips=clips, record=record), out, heads)


def interval(figure):
    return "{value:.3f} ({low:.3f} to {high:.3f})".format(**figure)
