"""Times every feature: python benchmarks/run.py [--quick] [--json FILE] [GROUP ...]

Each case runs in a process of its own, on the GPU if there is one. docs/performance.md has the method and the figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SCENES = HERE.parent / "magicbev/assets/scenes"
HEADS = ("bevdet", "uniad", "thinktwice", "vidar")
STEPS = 20


class Run:
    """The rows so far. This process imports no torch, since its children's peak memory starts from its own."""

    def __init__(self, options, folder):
        self.options, self.folder, self.rows = options, folder, {}
        self.case("matrix product", "measuring", "matrix_rate")
        self.machine = self.rows["matrix product"]

    def case(self, name, module, *arguments, python=sys.executable):
        """A function of the package `speed`."""
        output, _, peak = self._process([python, "-m", f"speed.{module}", *arguments])
        row = {"failed": True} if output is None else json.loads(output.splitlines()[-1])
        self.add(name, row | {"peak_gb": peak})

    def command(self, name, *arguments, repeats=1):
        """`magicbev`, from start to exit. OUT stands for a new folder."""
        runs = []
        for _ in range(repeats):
            out = tempfile.mkdtemp(dir=self.folder)
            runs.append(
                self._process([sys.executable, "-m", "magicbev", *(out if a == "OUT" else a for a in arguments)])
            )
        outputs, times, peaks = zip(*runs, strict=True)
        row = {"failed": True} if None in outputs else {"seconds": statistics.median(times)}
        self.add(f"{name}, command", row | {"peak_gb": max(peaks)})
        return out

    def add(self, name, row):
        self.rows[name] = row
        if "gflop" in row:
            machine = self.rows["matrix product"]
            row["share"] = row["gflop"] / row["seconds"] / (machine["gflop"] / machine["seconds"])
        shown = (f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items())
        print(f"{name}: {', '.join(shown)}", flush=True)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.rows, indent=1))

    def compare(self, name, slow, quick, key="seconds"):
        """The ratio, if both were measured."""
        if all(key in self.rows.get(each, ()) for each in (slow, quick)):
            self.add(name, {"ratio": self.rows[slow][key] / self.rows[quick][key]})

    def _process(self, command):
        start = time.perf_counter()
        with tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(map(str, command), cwd=HERE, stdout=subprocess.PIPE, stderr=errors, text=True)
            output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
            errors.seek(0)
            print(errors.read()[-2000:] if status else "", end="", file=sys.stderr)
        return None if status else output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def generator(run):
    options, on_gpu = run.options, "gpu_gb" in run.machine
    steps, ours = 3 if options.quick and not on_gpu else STEPS, ["compiled"] * on_gpu
    run.case("work", "generator", "work")
    run.case("networks alone", "generator", "networks")
    for scenes in (1, 4, 8) if on_gpu and not options.quick else (1,):
        exact, stock, original = (f"{who}, batch of {scenes}" for who in ("exact", "stock diffusers", "original"))
        run.case(exact, "generator", "drawing", steps, scenes, *ours)
        run.case(stock, "generator", "stock", steps if on_gpu else 3, scenes)
        if options.original:
            run.case(original, "original", "drawing", steps, scenes, options.configs, python=options.original)
        for key in ("seconds",) if on_gpu else ("step", "decoding"):
            run.compare(f"{exact} against stock diffusers ({key})", stock, exact, key)
        for key in ("seconds", "step", "decoding"):
            run.compare(f"{exact} against the original ({key})", original, exact, key)
    if on_gpu:
        run.case("exact, not compiled", "generator", "drawing", steps, 1)
    if steps == STEPS:
        work, exact = run.rows["work"], run.rows["exact, batch of 1"]
        if "seconds" in exact and "failed" not in work:
            run.add(
                "exact, whole",
                {"seconds": exact["seconds"], "gflop": STEPS * work["step_gflop"] + work["decoding_gflop"]},
            )
        run.case("fast", "generator", "drawing", STEPS // 2, 1, "fast", *ours)
        run.compare("fast against exact", "exact, batch of 1", "fast")


def training(run):
    """At the published recipe's batch on a GPU."""
    options, on_gpu = run.options, "gpu_gb" in run.machine
    scenes = 3 if on_gpu else 1
    run.case("training step", "generator", "training", scenes, *["compiled"] * on_gpu)
    if options.original:
        run.case("original's training step", "original", "training", scenes, options.configs, python=options.original)
    run.compare("training step against the original", "original's training step", "training step")


def rounding(run):
    """Half precision against float32, on the original's weights. A CPU is very slow at that."""
    if (options := run.options).original:
        run.case("original's rounding", "original", "rounding", run.folder, options.configs, python=options.original)
        run.case("rounding", "generator", "rounding", run.folder, *["compiled"] * ("gpu_gb" in run.machine))
        run.compare("the original's rounding against ours", "original's rounding", "rounding", "drift")


def heads(run):
    for name in ("bevdet", "thinktwice") if run.options.quick else HEADS:
        run.case(f"{name}, published size", "heads", "frame", name)


def features(run):
    run.command("help", "--help", repeats=9)
    for size, clips, frames in (("small", 1, 4), ("large", 3, 12))[: 1 if run.options.quick else 2]:
        data = run.command(
            f"simulate, {size}", "simulate", "--out", "OUT", f"--clips={clips}", f"--frames={frames}", "--seed=77"
        )
        run.case(f"simulate, {size}", "features", "workflow", "simulate", clips, frames)
        run.case(f"indexing, {size}", "features", "indexing", data)
        run.command(f"generate, {size}", "generate", data, "--out", "OUT", f"--limit={clips * frames // 4}")
        run.case(f"generate, {size}", "features", "workflow", "generate", data, clips * frames // 4)
        run.command(f"score, {size}", "score", data, "--out", "OUT")
        run.case(f"score, {size}", "features", "workflow", "score", data)
    run.command("demo", "demo", "--out", "OUT")
    run.command("video", "generate", data, "--out", "OUT", "--video", "--limit=4")
    for name, *modes in (("image",), ("image", "fast"), ("edit",), ("video",)):
        run.case(", ".join([name, *modes]), "features", name, data, *modes)
    for name in ("generator", *HEADS):
        run.case(f"loading {name}", "features", "loading", name)
    for name in HEADS:
        for what in ("inference", "training"):
            run.case(f"{name}, {what}", "features", "head", name, data, what)
    if not run.options.quick:
        run.case("score with four heads, large", "features", "workflow", "score", data, *HEADS)
        run.case("rendering", "features", "rendering")
        run.case("drive", "features", "workflow", "drive", SCENES / "cut_in.yaml")
        run.command("drive", "drive", SCENES / "cut_in.yaml", "--out", "OUT", "--images=rendered")


if __name__ == "__main__":
    groups = {each.__name__: each for each in (features, heads, generator, training, rounding)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of {', '.join(groups)}; by default the first three, and on a GPU all",
    )
    parser.add_argument("--quick", action="store_true", help="small inputs, and on a CPU three denoising steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where the rows go")
    parser.add_argument("--original", metavar="PYTHON", help="an interpreter in which MagicDrive's code imports")
    parser.add_argument(
        "--configs", type=os.path.abspath, metavar="DIR", help="its 224x400 checkpoint, for the configs"
    )
    settings = parser.parse_args()
    if set(settings.groups) - groups.keys() or bool(settings.original) != bool(settings.configs):
        parser.error(f"The groups are {', '.join(groups)}. --original and --configs go together.")
    with tempfile.TemporaryDirectory() as scratch:
        whole = Run(settings, scratch)
        for group in settings.groups or list(groups)[: None if "gpu_gb" in whole.machine else 3]:
            groups[group](whole)
    sys.exit(sum("failed" in row for row in whole.rows.values()))
