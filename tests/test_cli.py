"""The commands and example programs, as users run them."""

import os
import re
import runpy
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from magicbev import Scene
from magicbev.cli.main import main
from magicbev.storage import ASSETS
from magicbev.viz import overview
from magicbev.viz.drawing import CLASS_COLOURS
from tests.conftest import ROOT
from tests.test_rig import rig_of


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_help_imports_no_model_library():
    script = "import sys, magicbev.cli.main; print({'torch', 'numpy', 'diffusers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_demo_needs_neither_the_hub_nor_the_devkit(tmp_path):
    script = "import sys; sys.modules['nuscenes'] = None; from magicbev.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "demo", "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Denoising: 100%" in done.stderr and str(tmp_path / "demo-boxes.png") in done.stdout
    plain, boxed = (np.array(Image.open(tmp_path / name)) for name in ("demo.png", "demo-boxes.png"))
    assert plain.shape == boxed.shape and 0 < (plain != boxed).mean() < 0.1
    assert "install the extra" in done.stderr and not (tmp_path / "report.html").exists()


def test_the_demo_ends_with_a_report_and_can_be_run_again(tmp_path, capsys):
    (tmp_path / "report.html").write_text("old")
    assert run("demo", "--out", tmp_path) == 0 and capsys.readouterr().out.endswith(f"{tmp_path / 'report.html'}\n")
    assert "mAP" in (tmp_path / "report.html").read_text() and len(list(tmp_path.iterdir())) == 3


def test_simulate_then_generate_then_convert(tiny_model, tmp_path):
    assert run("simulate", "--out", tmp_path / "sim", "--clips", 1, "--frames", 2) == 0
    assert run("convert", tiny_model, "--out", tmp_path / "model", "--half") == 0
    assert (
        run("generate", tmp_path / "sim", "--out", tmp_path / "out", "--model", tmp_path / "model", "--limit", 1) == 0
    )
    assert [len(list(tmp_path.glob(f"{name}/samples/*/*.jpg"))) for name in ("sim", "out")] == [12, 6]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("boxes: [{label: tram, center: [1, 2]}]", [], "Unknown label 'tram'"),
        ("boxes: [{label: car, center: [.nan, 2]}]", [], "finite number"),
        ("boxes: [{label: car, center: [1, 2], size: [4, -2, 1]}]", [], "size[1]: Input should be greater than"),
        ("map: {raster: map.npy}", [], "shape (8, n, n)"),
        ("prompt: rain", ["--model", "flymin/MagicDrive-424x800-450ep"], "Check the name and your connection"),
        ("prompt: rain", ["--device", "abacus"], "Try cpu or cuda"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path, content, options, message):
    (tmp_path / "scene.yaml").write_text(content)
    np.save(tmp_path / "map.npy", np.zeros((200, 200)))
    said = run("generate", tmp_path / "scene.yaml", "--out", tmp_path / "out", *options)
    assert said.startswith("Error: ") and message in said and "\n" not in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("program", sorted(ROOT.glob("pipelines/*.py")), ids=lambda path: path.name)
def test_example_programs_write_pictures(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(program), *["2"] * (program.stem == "video")])
    runpy.run_path(str(program), run_name="__main__")
    pictures = [np.array(Image.open(path)) for path in tmp_path.rglob("*.png")]
    pictures += [f.to_ndarray() for path in tmp_path.rglob("*.mp4") for f in av.open(path).decode(video=0)]
    assert pictures and all(picture.std() > 10 for picture in pictures)


def test_the_readmes_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert Image.open("front.png").size == (400, 224)


@pytest.mark.parametrize("cameras", [1, 3, 7])
def test_the_overview_takes_any_rig(cameras):
    scene = Scene.from_file(ASSETS / "scenes/curve.yaml")
    scene = Scene("<b>text</b>", scene.bev_map, scene.boxes, rig_of(*np.arange(cameras) * 50))
    picture = np.array(overview(scene, [Image.new("RGB", (400, 224), (0, 0, 255))] * cameras))
    assert (picture == (0, 0, 255)).all(axis=-1).sum() / (400 * 224) == pytest.approx(cameras, rel=0.1)
    assert (picture == CLASS_COLOURS[0]).all(axis=-1).sum() > 300


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(route, tmp_path):
    """Of the last commit. Dependencies come from this environment, and the package from the install alone."""
    pip, source = [sys.executable, "-m", "pip"], f"git+{ROOT.resolve().as_uri()}"
    if route == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        source = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", source], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    home = subprocess.check_output([sys.executable, "-c", "import magicbev; print(magicbev.__file__)"], **outside)
    subprocess.run([tmp_path / "site/bin/magicbev", "demo"], check=True, **outside)
    assert str(tmp_path) in home.decode() and (tmp_path / "out/demo/demo.png").exists()
