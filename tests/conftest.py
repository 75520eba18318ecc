import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from magicbev.workflows.generate import generate
from tests import tiny

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("MAGICBEV_TEST_DATA", ROOT.parent / "shared"))
DEVICE = os.environ.get("MAGICBEV_TEST_DEVICE", "cpu")
"""Where the conformance cases run whole pipelines and heads."""
torch.backends.cudnn.allow_tf32 = False


def shared(relative):
    """A path in the outside test data, or a skip that says what is missing."""
    if not (SHARED / relative).exists():
        pytest.skip(f"needs {relative} under MAGICBEV_TEST_DATA ({SHARED})", allow_module_level=True)
    return SHARED / relative


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep indices and prepared samples out of the user's cache, and every test off the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture
def pipe():
    return tiny.pipeline()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.pipeline().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """A dataset of two clips of eight small frames."""
    return tiny.write_drives(tmp_path_factory.mktemp("data") / "drives", (3, 5))


@pytest.fixture(scope="session")
def drawn_drive(drives, tmp_path_factory):
    """The first of those as generated video."""
    out = tmp_path_factory.mktemp("data") / "video"
    return generate(drives, out, tiny.video_pipeline(), video=True, steps=1, limit=8)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """A folder that stands in for the hub."""
    root = tmp_path / "hub"

    def download(repo_id, allow_patterns, **options):
        files = [str(path.relative_to(root / repo_id)) for path in (root / repo_id).rglob("*") if path.is_file()]
        if not files:
            raise ConnectionError("no route to host")
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (copy := tmp_path / "downloads" / repo_id / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / repo_id / name, copy)
        return str(tmp_path / "downloads" / repo_id)

    def upload(repo_id, folder_path, **options):
        shutil.copytree(folder_path, root / repo_id)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "upload_folder", upload)
    monkeypatch.setattr(huggingface_hub, "create_repo", lambda repo_id, **options: SimpleNamespace(repo_id=repo_id))
    return root


@pytest.fixture
def excerpt():
    return shared("data/nuscenes-excerpt")


@pytest.fixture
def minival():
    return shared("data/nuscenes-minival-tables")


@pytest.fixture
def lyft():
    return shared("data/lyft-tables")


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def run_on_two_processes(*program):
    """`accelerate launch --cpu` starts only one without MPI, so go through torch's launcher."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launch, "--nproc-per-node=2", *program], env=os.environ | {"ACCELERATE_USE_CPU": "true"}, check=True
    )
