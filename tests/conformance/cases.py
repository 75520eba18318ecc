"""The originals' recorded outputs, and the pseudo-random weights they were computed on."""

import gzip
import itertools
import json
import runpy
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from magicbev.scene import frames
from tests.conftest import shared

_WEIGHTS = runpy.run_path(str(shared("conformance/weights.py")))
uniform, state_dict = _WEIGHTS["uniform"], _WEIGHTS["state_dict"]


class Cases:
    """A folder with `cases.json`, `inputs.safetensors` and `expected.safetensors`."""

    def __init__(self, folder):
        self.folder = folder
        content = json.loads((folder / "cases.json").read_text())
        self.seed, self.generated, self.cases = content["seed"], content["generated"], content["cases"]

    def inputs(self, case):
        return {argument: self._tensor(name) for argument, name in self.cases[case]["inputs"].items()}

    def _tensor(self, name):
        if name not in self.generated:
            return load_file(self.folder / "inputs.safetensors")[name]
        recipe = self.generated[name]
        values = uniform(name, tuple(recipe["shape"]), self.seed).float()
        return (values > recipe["above"]).float() if "above" in recipe else recipe["scale"] * values

    def write_model(self, source, target):
        """Write a model's folder as MagicDrive saves it."""
        target.mkdir(parents=True)
        shutil.copyfile(source / "config.json", target / "config.json")
        fixed = source / "fixed.safetensors"
        weights = state_dict(source / "manifest.tsv.gz", self.seed, fixed if fixed.exists() else None)
        torch.save(weights, target / "diffusion_pytorch_model.bin")

    def manifest(self, source):
        """The lines that list a model's tensors."""
        return gzip.decompress((source / "manifest.tsv.gz").read_bytes()).decode().splitlines()[1:]

    def check(self, case, results):
        expected, outputs = load_file(self.folder / "expected.safetensors"), self.cases[case]["outputs"]
        assert outputs
        for name, output in outputs.items():
            assert list(results[name].shape) == output["shape"], name
            got = results[name].cpu().flatten()[:: output["stride"]]
            torch.testing.assert_close(got, expected[f"{case}/{name}"].flatten(), atol=output["atol"], rtol=0)


def pose(record):
    """A matrix from one of nuScenes' records."""
    return frames.pose(record["translation"], frames.rotation_from_quaternion(record["rotation"]))


def block_images(case, frame):
    """One frame's images, as BEVDet's and ViDAR's cases make them."""
    (height, width), block, images = case["image_size"], case["image_block"], []
    for name in case["cameras"]:
        coarse = uniform(f"image.{frame}.{name}.coarse", (height // block, width // block, 3), case["input_seed"])
        fine = uniform(f"image.{frame}.{name}.fine", (height, width, 3), case["input_seed"])
        coarse = (96 * coarse.float()).floor().repeat_interleave(block, 0).repeat_interleave(block, 1)
        images.append(Image.fromarray((128 + coarse + (32 * fine.float()).floor()).byte().numpy()))
    return images


class Trace:
    """Holds tensors against those that a case lists, as they pass through modules. Leaving it removes the hooks."""

    def __init__(self, listed, expected, tolerance):
        self.listed, self.expected, self.checked, self._hooks = listed, expected, set(), []
        self._tolerance = tolerance if callable(tolerance) else lambda name: tolerance

    def check(self, name, tensor):
        """A name that the case does not list is passed over."""
        if (stored := self.listed.get(name)) is None:
            return
        tensor = torch.as_tensor(tensor).detach().cpu()
        assert tensor.numel() == np.prod(stored["shape"]), name
        if stored.get("packed"):
            assert (np.unpackbits(self.expected[name])[: tensor.numel()] != tensor.flatten().numpy()).sum() <= 20, name
        else:
            ours, theirs = tensor.flatten()[:: stored["step"]], self.expected[name].flatten()
            np.testing.assert_allclose(ours, theirs, atol=self._tolerance(name), rtol=0, err_msg=name)
        self.checked.add(name)

    def on(self, module, look, first=0):
        """Call `look` with the number of each call of the module, its arguments and its result."""
        calls = itertools.count(first)
        self._hooks.append(module.register_forward_hook(lambda _, given, out: look(next(calls), given, out) and None))

    def outputs(self, module, name, first=0):
        self.on(module, lambda call, given, out: self.check(name.format(call), out), first)

    def inputs(self, module, name):
        self.on(module, lambda call, given, out: self.check(name.format(call), given[0]))

    def assert_complete(self, but=()):
        assert {name for name in self.listed if not name.startswith(but)} - self.checked == set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._hooks:
            self._hooks.pop().remove()
