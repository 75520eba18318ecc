"""Past each stated limit comes a refusal, before the memory that it would take is asked for."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

CAMERA = {"name": "front", "position": [0, 0, 1.5], "yaw_deg": 0}
CASES = {
    "boxes.yaml": ("boxes:\n" + "  - {label: car, center: [1, 2]}\n" * 20_000, "at most 2000"),
    "cameras.json": (json.dumps({"rig": [CAMERA | {"name": f"c{n}"} for n in range(33)]}), "1 to 32 cameras"),
    "pixels.json": (json.dumps({"rig": [CAMERA | {"width": 10**9}]}), "8192 pixels"),
    "frames.yaml": ("duration: 1e12", "less than or equal to 600"),
    "size.yaml": ("prompt: " + "x" * 2**22, "limit of 4 MiB"),
    "nesting.yaml": ("boxes: " + "[" * 33 + "]" * 33, "limit of 32 levels"),
    "list.yaml": ("- " * 10**6, "limit of 32 levels"),
    "nesting.json": ("[" * 10**6, "limit of 32 levels"),
    "raster.yaml": ("map: {raster: map.npy}", "4096 cells"),
    "huge.png": (None, "8192 pixels"),
}
PROGRAM = """
import json, pathlib, resource
from magicbev import Clip, InputError
from magicbev.data.nuscenes.reader import read_image

held = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**28,) * 2)
said = {}
for path in pathlib.Path().glob("*.[yjp]*"):
    try:
        (read_image if path.suffix == ".png" else Clip.from_file)(path)
    except InputError as error:
        said[path.name] = str(error)
print(json.dumps(said))
"""


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (content, _) in CASES.items():
        (folder / name).write_text(content or "")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (folder / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    np.lib.format.open_memmap(folder / "map.npy", "w+", np.uint8, (8, 12_000, 12_000))  # all holes, on disk
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=folder))


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
@pytest.mark.parametrize("name", CASES)
def test_the_refusal_names_the_file_and_the_limit(said, name):
    assert name in said[name] and CASES[name][1] in said[name] and len(said[name]) < 300
