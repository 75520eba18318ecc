"""What the studio does, without a browser."""

import numpy as np
import pytest

from magicbev import Clip, InputError, Scene
from magicbev.data.sources import open_source
from magicbev.scene import frames
from magicbev.scene.draft import Draft
from magicbev.workflows.workbench import Workbench
from tests import tiny
from tests.test_forecasting import small

FILE = """
ego: {velocity: 4}
boxes:
  - {label: car, center: [10, 0], velocity: 6}
  - {label: bus, center: [20, 5], waypoints: [[2, 20, 15]]}
  - {label: truck, center: [-20, 0]}
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "scene.yaml").write_text(FILE)
    return path


def clicked(draft, *clicks):
    for tool, *place in clicks:
        draft.click(tool, np.array(place, float), "barrier")
    return draft


def test_edits_hold_through_the_clip_and_the_rest_goes_on_as_it_did(path):
    edits = ("Move", 11, 0), ("Move", 10, -4), ("Turn", 10, -30), ("Delete", -20, 0), ("Add", 30, 0)
    draft = clicked(Draft(Clip.from_file(path)), *edits)
    last = draft.played()[-1]
    places = dict(zip(last.boxes.names, frames.transform(last.world_from_ego, last.boxes.centers[:, :2]), strict=True))
    np.testing.assert_allclose([places.pop(name) for name in ("car", "bus", "barrier")], [[10, -16], [20, 15], [30, 0]])
    assert not places and draft.selected == 2
    for _ in range(4):
        draft.undo()
    assert draft.scene.boxes.names == ["car", "bus", "truck"]
    with pytest.raises(InputError, match="nothing to undo"):
        draft.undo()


def test_a_click_on_the_ground_changes_nothing_until_something_is_selected(path):
    draft = Draft(Clip.from_file(path))
    before = draft.scene
    assert clicked(draft, ("Move", 0, 30), ("Delete", 0, 30), ("Select", 20, 5), ("Move", 10, 0)).scene is before
    assert draft.selected == 0 and clicked(Draft(Clip("empty", [Scene()])), ("Turn", 1, 1)).selected is None


def test_it_draws_what_generate_does_and_can_redraw_a_part(path, pipe, tmp_path):
    bench, told = Workbench([path], tmp_path / "out", pipe, [small("bevdet"), small("thinktwice")]), []
    draft, recorded = bench.open(bench.sources["1: scene.yaml"])
    first = bench.draw(draft, "fog", 3, None, lambda *done: told.append(done))
    (expected,) = bench.painter.draw([Scene.from_file(bench.scene_file(draft, "fog"))], [3])
    assert recorded is None and told == [(1, 2), (2, 2)] and first.predictions[1].plan is not None
    assert np.abs(np.array(first.scene.images(), float) - np.array(expected)).max() <= 1
    second = bench.draw(clicked(draft, ("Delete", 10, 0)), "fog", 3, first, print)
    changed = (np.array(first.scene.images()) != np.array(second.scene.images())).any(axis=(1, 2, 3))
    assert changed.tolist() == [False, True, False, False, False, False]


def test_a_dataset_sample_opens_with_its_images(drives, excerpt, tmp_path):
    bench = Workbench([drives], tmp_path, tiny.pipeline(), [small("bevdet")])
    draft, recorded = bench.open(bench.sources["1: drives"], 11)
    assert draft.scene.token == open_source(drives).clips[1][3].token and len(draft.played()) == 5
    assert np.array_equal(recorded.scene.images(), draft.clip[0].images())
    with pytest.raises(InputError, match="from 0 to 15"):
        bench.open(bench.sources["1: drives"], 16)
    real = bench.open(open_source(excerpt))
    with pytest.raises(InputError, match="These images are real"):
        bench.draw(real[0], "", 0, real[1], print)
    with pytest.raises(InputError, match="--model"):
        Workbench([excerpt], tmp_path)
