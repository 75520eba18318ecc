import json

import jsonschema
import numpy as np
import pytest

from magicbev import InputError, Scene
from magicbev.scene.schema import SceneSpec
from magicbev.storage import ASSETS, read_typed
from tests.conftest import ROOT

CLEAN = "prompt: Rain\nboxes:\n  - {label: traffic_cone, center: [10, -2]}\n"


def read(folder, content, name="scene.yaml"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Scene.from_file(folder / name)


@pytest.mark.parametrize("path", [*ASSETS.glob("scenes/*"), *ROOT.glob("pipelines/*.yaml")], ids=lambda path: path.name)
def test_every_box_of_an_example_is_in_view_and_on_the_map(path):
    scene = Scene.from_file(path)
    i, j = ((scene.boxes.centers[:, :2] + 80) * 2).round().astype(int).T
    assert scene.rig.sees(scene.boxes.corners).any(axis=0).all()
    assert scene.bev_map.rasterize(80)[:, i, j].any(axis=0).all()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("traffic_cone", "Traffic Cone"),
        CLEAN.replace("traffic_cone", "movable_object.trafficcone"),
        CLEAN.replace("[10, -2]", "[1e1, '-2']"),
        CLEAN.replace("}", ", size: , yaw: }") + "map:\nrig: nuscenes\nversion: 1\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_scene(tmp_path, content):
    scene = read(tmp_path, content)
    assert scene.prompt == "Rain" and scene.boxes.names == ["traffic_cone"]
    assert scene.boxes.centers.tolist() == [[10, -2, 0.5]]


def test_json_with_a_rig_and_shapes(tmp_path):
    content = {
        "map": {"shapes": {"drivable_area": [[[0, -5], [20, -5], [20, 5], [0, 5]]]}},
        "rig": [{"name": "roof", "position": [0, 0, 2], "yaw_deg": 0, "fov_deg": 90, "width": 640, "height": 480}],
    }
    scene = read(tmp_path, json.dumps(content, indent="\t"), "scene.json")
    assert scene.rig.intrinsics[0, 0, 0] == pytest.approx(320)
    assert scene.bev_map.rasterize().sum() == 41 * 21


def test_a_raster_is_found_beside_its_scene_file(tmp_path):
    np.save(tmp_path / "map.npy", np.ones((8, 200, 200), bool))
    assert read(tmp_path, "map: {raster: map.npy}").bev_map.rasterize(reach=20).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("boxes", "boxs"), "Unknown key 'boxs'. Did you mean 'boxes'"),
        (CLEAN.replace("traffic_cone", "tram"), r"boxes\[0\].label: Unknown label 'tram'"),
        (CLEAN.replace("10", ".nan"), r"boxes\[0\].center\[0\].*finite"),
        (CLEAN + "boxes: []", "'boxes' is repeated"),
        (CLEAN + "version: 2", "version"),
        (CLEAN + "map: {raster: none.npy}", "must name a .npy file"),
        (CLEAN + "map: motorway", "Unknown road template"),
        ("boxes: [", "not valid"),
        ("prompt:\xa0rain\nmap: curve", r"line 2.*prompt:\\xa0rain"),
        ("- 1", "not a scene file"),
        ("", "not a scene file"),
        ("prompt: !!python/object/apply:os.getcwd []", "not valid"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"scene\.yaml.*{message}"):
        read(tmp_path, content)


def test_the_published_schema_is_current_and_takes_what_we_take():
    schema = json.loads((ASSETS / "scene.schema.json").read_text())
    assert schema == SceneSpec.model_json_schema()
    for path in [*ASSETS.glob("scenes/*"), *ROOT.glob("pipelines/*.yaml")]:
        jsonschema.validate(read_typed(path), schema)
    for wrong in ({"boxs": []}, {"boxes": [{"label": "car"}]}, {"map": "motorway"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_a_date_stays_text(tmp_path):
    assert read(tmp_path, "prompt: 2024-05-01").prompt == "2024-05-01"


def test_yaml_does_not_turn_a_leading_zero_into_octal(tmp_path):
    assert read(tmp_path, CLEAN.replace("[10, -2]", "[010, 0], yaw_deg: 045")).boxes.centers[0, 0] == 10


def test_aliases_count_towards_the_limit_on_size(tmp_path):
    (path := tmp_path / "scene.yaml").write_text("boxes: [&car {label: car, center: [9, 0]}, *car]")
    assert len(Scene.from_file(path).boxes) == 2
    lines = [f"{'x' * (n + 1)}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    path.write_text("\n".join(["boxes: &a0 []", *lines]))
    with pytest.raises(InputError, match="aliases"):
        Scene.from_file(path)
