"""The manual: its Python runs, its commands and files are ones that magicbev takes, and its links lead somewhere."""

import re
import shlex

import numpy as np
import pytest
import typer

import magicbev
from magicbev import MagicBEVPipeline, MagicBEVVideoPipeline, Scene
from magicbev.cli.main import app
from magicbev.data.own import Manifest
from magicbev.data.sources import open_source
from magicbev.storage import ASSETS, read_typed, validate
from magicbev.training.recipe import load_recipe
from tests import tiny
from tests.conftest import ROOT
from tests.test_forecasting import small

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("perception/*/*.md"), *ASSETS.glob("*/README.md")]


def pages(language=""):
    chosen = sorted(page for page in PAGES if not language or blocks(page, language))
    return pytest.mark.parametrize("page", chosen, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pages("python")
def test_python_runs(page, drives, tmp_path, monkeypatch, fake_hub, request):
    """With small models in place of those that it names, and the names that its text introduces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MagicBEVPipeline, "from_pretrained", lambda name: tiny.pipeline())
    monkeypatch.setattr(MagicBEVVideoPipeline, "from_pretrained", lambda name: tiny.video_pipeline())
    monkeypatch.setattr(magicbev, "load_head", lambda name, weights=None: small(name), raising=False)
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    (tmp_path / "scene.yaml").symlink_to(ASSETS / "scenes/curve.yaml")
    (tmp_path / "out/own-rig-score").mkdir(parents=True)
    (tmp_path / "out/own-rig-score/score.json").write_text('{"protocol": {"samples": 1, "imagery": ""}, "heads": {}}')
    code, clip = blocks(page, "python"), open_source(drives).clips[0]
    if any("data/nuscenes" in block for block in code):
        (tmp_path / "data").mkdir()
        (tmp_path / "data/nuscenes").symlink_to(request.getfixturevalue("excerpt"))
    names = {"pipe": tiny.pipeline(), "clip": clip, "scene": clip[0], "images": clip[0].images(), "rig": clip[0].rig}
    names |= {
        "origin": clip[0].rig.ego_from_lidar[:3, 3],
        "directions": np.eye(3),
        "MagicBEVPipeline": MagicBEVPipeline,
    }
    for block in code:
        exec(block, names)


@pages("sh")
def test_commands_parse_and_name_files_that_exist(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines if not re.search(r"\.\.\.|\[--", line)):
        ours = ("benchmarks/", "magicbev/", "perception/", "pipelines/", "train/")
        assert all((ROOT / word).exists() for word in words if word.startswith(ours)), words
        entries = {"train/generator.py": ["train"], "train/head.py": ["train"], "magicbev": []}
        for index in [index for index, word in enumerate(words) if word in entries][:1]:
            name, *arguments = *entries[words[index]], *words[index + 1 :]
            given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
            if "recipe" in given:
                load_recipe(ROOT / given["recipe"], given["overrides"] or ())


@pages("yaml")
def test_files_are_read(page, tmp_path):
    for block in blocks(page, "yaml"):
        (path := tmp_path / "typed.yaml").write_text(block)
        if "drives" in (content := read_typed(path)):
            assert validate(Manifest, content, path).cameras
        else:
            assert load_recipe(path).steps if "task" in content else len(Scene.from_file(path).boxes)


@pages()
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
