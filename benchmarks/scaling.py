"""The time and peak memory of `generate` on 1, 16 and 160 samples: python benchmarks/scaling.py SOURCE [OPTION ...]"""

import os
import subprocess
import sys
import tempfile
import time


def run(samples):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "magicbev", "generate", *sys.argv[1:], f"--limit={samples}", "--out", out]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


(start_up, _), (short, least), (long, most) = map(run, (1, 16, 160))
print(f"{(short - start_up) / 15:.2f} s a sample at 16, and {(long - start_up) / 159:.2f} s at 160")
print(f"{least:.0f} MiB at 16, and {most:.0f} MiB at 160: {most / least:.2f} times as much")
