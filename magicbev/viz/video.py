"""Pictures into an MP4, one at a time."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from magicbev.storage import atomic

# x264 would otherwise hold dozens of frames, and its analysis of them, to look ahead.
_SETTINGS = {"crf": "20", "tune": "zerolatency"}


def write_video(path: str | Path, pictures: Iterable[Image.Image], frame_rate: float) -> None:
    """H.264, which browsers play. The pictures must be of one size."""
    with atomic(Path(path)) as aside, av.open(aside, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(frame_rate).limit_denominator(1000), _SETTINGS)
        for number, picture in enumerate(pictures):
            if not number:
                codec = stream.codec_context
                codec.width, codec.height = (side + side % 2 for side in picture.size)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
