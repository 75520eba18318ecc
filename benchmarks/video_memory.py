"""The peak memory of `generate --video` on a short and a long clip: python benchmarks/video_memory.py [OPTION ...]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCENE, RATE = Path(__file__).parent.parent / "pipelines/overtaking.yaml", 40

peaks = []
for frames in (16, 160):
    with tempfile.TemporaryDirectory() as out:
        options = ["--video", f"--frame-rate={RATE}", f"--limit={frames}", "--out", out, *sys.argv[1:]]
        process = subprocess.Popen([sys.executable, "-m", "magicbev", "generate", SCENE, *options])
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peaks.append(usage.ru_maxrss / 1024)
print(f"{peaks[0]:.0f} MiB at 16 frames and {peaks[1]:.0f} MiB at 160: {peaks[1] / peaks[0]:.2f} times as much")
