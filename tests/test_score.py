import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch_fidelity import feature_extractor_inceptionv3

from magicbev import Boxes, InputError
from magicbev.data.sources import open_source
from magicbev.heads import Head, HeadInfo
from magicbev.heads.bevdet import BEVDet
from magicbev.metrics import frechet
from magicbev.metrics.detection import ERRORS
from magicbev.scene import Observation, Prediction
from magicbev.scene.perception import true_segmentation
from magicbev.storage import ASSETS
from magicbev.workflows.generate import generate
from magicbev.workflows.judging import Follower, Judge
from magicbev.workflows.score import score
from magicbev.workflows.simulate import simulate
from tests import tiny
from tests.conftest import ROOT, run_on_two_processes, shared
from tests.test_heads import FULL
from tests.test_rig import rig_of


class Oracle(Head):
    """Knows the labels of a source, and notes the states it is given."""

    def __init__(self, source=None, interval=None):
        super().__init__()
        self.info, self.given = HeadInfo(frame_interval=interval), []
        scenes = [scene for clip in open_source(source).clips for scene in clip] if source else []
        self.known = {
            scene.world_from_ego.round(2).tobytes() + bytes(str(scene.timestamp), "ascii"): scene for scene in scenes
        }

    def predict(self, observations, states=None):
        (seen,), (state,) = observations, states
        self.given.append(state)
        scene = self.known.get(seen.world_from_ego.round(2).tobytes() + bytes(str(seen.timestamp), "ascii"))
        if scene is None:
            return [Prediction(Boxes())], [seen.timestamp]
        boxes = scene.boxes[scene.boxes.notes["lidar_points"] != 0]
        return [Prediction(boxes, np.full(len(boxes), 0.9), true_segmentation(scene))], [seen.timestamp]


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("data") / "<i>rendered", clips=3, frames=2)


@pytest.fixture(scope="module")
def generated(rendered, tmp_path_factory):
    return generate(rendered, tmp_path_factory.mktemp("data") / "generated", tiny.pipeline(), prompt="Night")


@pytest.mark.parametrize(
    ("results", "metrics"),
    [("results_nusc", "metrics_summary"), ("camera_top30_results", "camera_top30_metrics_summary")],
)
def test_real_submissions_reproduce_their_metrics(minival, tmp_path, results, metrics):
    folder = shared("data/detection-results")
    expected = json.loads((folder / f"{metrics}.json").read_text())
    result = score(minival, tmp_path, split="mini_val", results=folder / f"{results}.json")
    figures, classes = result["heads"]["results"], result["breakdowns"]["results"]["class"]
    assert figures["official mAP"]["value"] == pytest.approx(expected["mean_ap"], abs=1e-9)
    assert figures["official NDS"]["value"] == pytest.approx(expected["nd_score"], abs=1e-9)
    for name, error in ERRORS.items():
        assert figures[f"official {name}"]["value"] == pytest.approx(expected["tp_errors"][error], abs=1e-9)
    assert classes["trailer"]["value"] is None and figures["mAP"]["value"] > figures["official mAP"]["value"]
    for label, own in classes.items():
        if own["labels"]:
            assert own["value"] == pytest.approx(expected["mean_dist_aps"][label], abs=1e-9)
            errors = {key: value for key, value in expected["label_tp_errors"][label].items() if not np.isnan(value)}
            assert own["errors"] == pytest.approx(errors, abs=1e-9)


def test_a_perfect_head_and_its_controls(rendered, tmp_path):
    head = Oracle(rendered, interval=0.5)
    result = score(rendered, tmp_path / "out", [head])
    figures = result["heads"]["Oracle"]
    assert result == json.loads((tmp_path / "out/score.json").read_text())
    assert [figures["mAP"][key] for key in ("value", "low", "high")] == pytest.approx([1, 1, 1])
    assert figures["mAP"]["shuffled"] < 0.1 and figures["mAP"]["reference"] is None
    assert figures["road IoU"]["value"] == 1 > 0.8 > figures["road IoU"]["shuffled"]
    assert result["images"]["consistency"]["value"] > 0.8 and "Too few" in result["protocol"]["warnings"][0]
    assert head.given[::2] == [None] * 3 and None not in head.given[1::2]
    again = score(rendered, tmp_path / "again", results=tmp_path / "out/submission-Oracle.json")
    assert again["heads"]["results"]["NDS"] == pytest.approx(figures["NDS"], abs=0.02)

    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;i&gt;rendered" in page and "<i>" not in page and "say nothing about nuScenes" in page
    assert page.count('src="data:image/jpeg') == 3 and "://" not in page


def test_generated_data_finds_its_reference_and_is_judged_frame_by_frame(rendered, generated, tmp_path):
    head = Oracle(interval=0.5)
    result = score(generated, tmp_path, [head])
    assert result["protocol"]["reference"] == str(rendered) and head.given == [None] * 18
    assert "generated independently" in result["protocol"]["heads"]["Oracle"]["frames"]
    assert result["heads"]["Oracle"]["mAP"]["reference_reduced"] == 0
    assert list(result["breakdowns"]["Oracle"]["condition"]) == ["night"]
    assert result["images"]["consistency"]["value"] < result["images"]["consistency"]["reference"] - 0.2


def test_a_temporal_head_gets_the_frame_one_interval_back(rendered):
    head, scene = Oracle(interval=0.5), open_source(rendered).clips[0][0]
    follower = Follower(head, temporal=True)
    for seconds in (0, 0.25, 0.5, 0.75, 1.3, 3):
        follower.predict(Observation.of(replace(scene, timestamp=seconds * 1e6)))
    assert head.given == [None, None, 0, 0.25e6, 0.75e6, None]


def test_a_head_off_its_rig_or_imagery_is_doubted():
    head = Oracle()
    head.info = HeadInfo(imagery="real", fields_of_view=(64, 90))
    judge = Judge("head", "", head)
    assert judge.doubts("real", [rig_of(0)]) == []
    assert [
        "real imagery" in doubt or "off its training rig" in doubt
        for doubt in judge.doubts("simulator", [rig_of(0, fov_deg=35)])
    ] == [True] * 2


def test_built_in_weights_refuse_real_images_unless_named(excerpt, tmp_path):
    with pytest.raises(InputError, match=r"only the simulator.*github\.com/HuangJunJie2017/BEVDet"):
        score(excerpt, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    BEVDet(**FULL).save_pretrained(tmp_path / "mine")
    result = score(excerpt, tmp_path / "out", [f"bevdet={tmp_path / 'mine'}"], split="mini_val")
    assert result["protocol"]["samples"] == 2 and "48x80" in result["protocol"]["heads"]["bevdet"]["input"]


def test_two_processes_give_the_same_score(rendered, tmp_path):
    torch.manual_seed(0)
    head = BEVDet(**FULL)
    head.info = HeadInfo(frame_interval=0.5)
    head.save_pretrained(tmp_path / "head")
    (tmp_path / "run.py").write_text(f"""
import accelerate
from magicbev.workflows.score import score
score({str(rendered)!r}, {str(tmp_path / "two")!r}, [{f"bevdet={tmp_path / 'head'}"!r}])
assert accelerate.PartialState().num_processes == 2
""")
    run_on_two_processes(tmp_path / "run.py")
    one = score(rendered, tmp_path / "one", [f"bevdet={tmp_path / 'head'}"])
    two = json.loads((tmp_path / "two/score.json").read_text())
    assert two["protocol"] == one["protocol"] and two["protocol"]["heads"]["bevdet"]["frames"].startswith("3 samples")
    assert two["images"]["consistency"] == pytest.approx(one["images"]["consistency"])
    for name, row in one["heads"]["bevdet"].items():
        assert two["heads"]["bevdet"][name] == pytest.approx(row, abs=1e-4)


def test_the_example_of_a_users_own_head(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "perception")
    source = open_source("sim:4").thinned(10)
    cones = score(source, tmp_path, ["own_head:ConeFinder"])["breakdowns"]["own_head:ConeFinder"]["class"][
        "traffic_cone"
    ]
    assert cones["value"] > cones["shuffled"] + 0.05


def test_frechet_distances_on_stand_in_weights(rendered, generated, tmp_path, monkeypatch):
    config = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    monkeypatch.setattr(frechet, "DINO", tmp_path / "dino")
    monkeypatch.setattr(feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: {})
    monkeypatch.setattr(feature_extractor_inceptionv3.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    same = score(
        open_source(rendered).limited(1), tmp_path / "same", [Oracle()], reference=rendered, fid=True, dino=True
    )
    other = score(open_source(generated).limited(1), tmp_path / "other", [Oracle()], dino=True)
    assert same["images"]["FID"] == {"value": pytest.approx(0, abs=1e-6), "images": 6}
    assert same["images"]["DINOv2 distance"]["value"] < 1e-6 < other["images"]["DINOv2 distance"]["value"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ASSETS / "scenes/curve.yaml", {}, "only a layout"),
        (None, {"reference": "sim:1"}, "reference lacks sample"),
        (None, {"fid": True}, "Give --reference"),
        (None, {"results": "nowhere.json"}, "not a JSON file"),
    ],
)
def test_a_refusal_leaves_nothing(rendered, tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        score(data or rendered, tmp_path / "out", [Oracle()], **options)
    assert not any(tmp_path.iterdir())
