"""The originals' recorded outputs, and the pseudo-random weights they were computed on."""

import gzip
import json
import runpy
import shutil

import torch
from safetensors.torch import load_file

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
