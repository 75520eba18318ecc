"""The studio in a real Chromium. MAGICBEV_TEST_SCREENSHOTS names a folder to keep a picture of each stage in."""

import os
import re
import shutil
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from magicbev import Scene
from magicbev.studio.server import serve
from magicbev.workflows.workbench import Workbench
from tests import tiny

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SHOTS = os.environ.get("MAGICBEV_TEST_SCREENSHOTS")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def studio(drives, tmp_path_factory):
    """Started where the environment asks Gradio for all that we refuse."""
    out = tmp_path_factory.mktemp("studio")
    (out / "secret.txt").write_text("secret")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SERVER_NAME": "127.0.0.2", "ALLOWED_PATHS": str(out), "TEMP_DIR": str(out)}.items():
            patch.setenv(f"GRADIO_{name}", value)
        patch.chdir(out)
        blocks = serve(Workbench([drives], out / "out", None if SHOTS else tiny.pipeline()))
        yield blocks, out
        blocks.close()


@pytest.fixture
def page(studio):
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as driver:
        page, url, outside = driver.chromium.launch(executable_path=CHROMIUM).new_page(), studio[0].local_url, []
        page.set_viewport_size({"width": 1500, "height": 860})
        page.route(lambda to: not to.startswith(url), lambda route: (outside.append(route.request.url), route.abort()))
        page.goto(url)
        expect(page.get_by_label("Status")).to_have_value(re.compile("none selected"))
        yield page
        assert outside == []


def shot(page, name):
    if SHOTS:
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(SHOTS, f"{name}.png"))


def click(page, tool, x, y, said):
    page.get_by_label(tool, exact=True).check()
    image = page.locator("#layout img")
    box = image.bounding_box()
    side = min(box["width"], box["height"])
    image.click(position={"x": box["width"] / 2 - y / 84 * side, "y": box["height"] / 2 - x / 84 * side})
    expect(page.get_by_label("Status")).to_have_value(re.compile(said))


def generated(page):
    before = page.locator("#views img").first.get_attribute("src") if page.locator("#views img").count() else ""
    page.get_by_role("button", name="Generate", exact=True).click()
    if SHOTS:  # the built-in model is slow enough to watch
        expect(page.get_by_text("Denoising").first).to_be_visible()
        shot(page, "progress")
    expect(page.locator("#views img")).not_to_have_attribute("src", before)


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return Path(shutil.copy(download.value.path(), download.value.suggested_filename))


def test_edit_generate_compare_play_and_download(page):
    shot(page, "dataset")
    page.get_by_label("Scene", exact=True).click()
    page.get_by_role("option", name="Example: cut in").click()
    expect(page.get_by_label("Prompt")).to_have_value("day, suburb")
    shot(page, "example")
    generated(page)
    click(page, "Select", 22, -3.5, r"Box 0 \(car\)")
    click(page, "Move", 15, -3.5, r"1[45]\.\d m ahead")
    click(page, "Turn", 15, 30, r"turned (89|90|91)°")
    click(page, "Add", -12, 0, r"Box 2 \(car\): 1[12]\.\d m behind")
    click(page, "Add", 8, 7, r"Box 3 \(car\)")
    click(page, "Delete", -12, 0, "3 objects.*Generate to see")
    shot(page, "edited")
    page.get_by_label("Redraw only what changed").check()
    generated(page)
    shot(page, "generated")
    page.get_by_role("tab", name="Before and after").click()
    expect(page.locator("#compared img")).to_have_count(2)
    shot(page, "compared")

    scene = Scene.from_file(downloaded(page, "Download the scene file"))
    np.testing.assert_allclose(scene.boxes.centers[[0, 2], :2], [[15, -3.5], [8, 7]], atol=0.3)
    assert len(zipfile.ZipFile(downloaded(page, "Download the images")).namelist()) == 6
    page.get_by_role("tab", name="Clip").click()
    for _ in range(3):  # Gradio undoes a change that is made in the instant after a tab opens
        page.get_by_label("range slider for Frames").press("Home")
        page.wait_for_timeout(700)
    expect(page.get_by_label("number input for Frames")).to_have_value("2")
    page.get_by_role("button", name="Generate a clip").click()
    page.wait_for_function("document.querySelector('#clip video')?.currentTime > 0", timeout=60_000)
    assert page.evaluate("document.querySelector('#clip video').duration") == 1  # two frames
    shot(page, "clip")


def test_a_files_text_stays_text(page, tmp_path):
    markup = "<img src=x id=planted><b>bold</b>"
    for name, content in (("good", f"prompt: '{markup}'"), ("bad", f"boxes: [{{label: '{markup}', center: [1, 2]}}]")):
        (tmp_path / f"{name}.yaml").write_text(content)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Open a scene file").click()
        chooser.value.set_files(tmp_path / f"{name}.yaml")
        expect(page.get_by_label("Prompt")).to_have_value(markup)
    expect(page.get_by_text(f"bad.yaml: boxes[0].label: Unknown label '{markup}'")).to_be_visible()
    shot(page, "mistake")
    assert page.locator("#planted").count() == 0


def test_it_serves_this_machine_its_own_output_alone(studio):
    def status(path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(blocks.local_url + path, headers=headers)).status
        except urllib.error.HTTPError as error:
            return error.code

    blocks, folder = studio
    (folder / "out").mkdir(exist_ok=True)
    (folder / "out/own.txt").write_text("own")
    assert blocks.local_url.startswith("http://127.0.0.1:") and not blocks.share and not blocks.analytics_enabled
    paths = folder / "out/own.txt", folder / "secret.txt", "secret.txt", folder / "out/../secret.txt"
    assert [status(f"gradio_api/file={path}") for path in paths] == [200, 403, 403, 403]
    assert status("", Host="elsewhere.example") == 400
