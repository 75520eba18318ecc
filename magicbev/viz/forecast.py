"""A forecasting head's answer from above, beside what happened. The car is in the middle and faces up."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from magicbev.scene import Prediction, Scene, map_lines, outcomes
from magicbev.scene.perception import OCCUPANCY_STEPS, PATH_STEPS, STEP
from magicbev.viz.drawing import BACKGROUND, DETECTED, PLANNED, TRUE, Colour, draw_layout

_SIDE, _GAP, _BAR, _REACH, _LEAST_CHANCE = 388, 6, 26, 50.0, 0.15
_TEXT = (226, 228, 234)
_MAP_COLOURS = {
    "drivable": (70, 75, 88),
    "divider": (206, 178, 86),
    "crossing": (84, 176, 255),
    "boundary": (235, 235, 235),
}


@dataclass(frozen=True, eq=False)
class Outlook:
    """A prediction, the scenes after its own, and the true returns of each step whose cloud is to be shown."""

    scene: Scene
    future: Sequence[Scene]
    prediction: Prediction
    returns: dict[int, np.ndarray]

    def picture(self) -> Image.Image:
        """A panel for each kind of answer that the prediction has."""
        prediction, panels = self.prediction, {}
        if prediction.tracks or prediction.plan is not None:
            panels["Tracks and paths in red, plan in blue, truth in green"] = self._paths()
        if prediction.map:
            panels["Map, with the true lines in green"] = self._map(prediction.map)
        if prediction.occupancy is not None:
            panels["Occupancy from now (red) to 2 s, truth in green"] = self._occupancy(prediction.occupancy)
        for step, truth in self.returns.items():
            panels[f"Points at {step * STEP:g} s in red, truth in green"] = _points(
                (prediction.clouds or ())[step], truth
            )
        picture = Image.new("RGB", (len(panels) * (_SIDE + _GAP) + _GAP, _SIDE + _BAR + _GAP), BACKGROUND)
        pen = ImageDraw.Draw(picture)
        for number, (title, panel) in enumerate(panels.items()):
            picture.paste(Image.fromarray(panel), (left := _GAP + number * (_SIDE + _GAP), _BAR))
            pen.text((left, _BAR / 2), title, _TEXT, ImageFont.load_default(13), anchor="lm")
        return picture

    def _paths(self) -> np.ndarray:
        scene, tracks = self.scene, self.prediction.tracks
        canvas = np.array(draw_layout(scene, _SIDE, tracks.boxes if tracks else scene.boxes[:0]))

        def draw(start: np.ndarray, offsets: np.ndarray, colour: Colour, thickness: int = 1) -> None:
            points = start[:2] + np.r_[[[0, 0]], offsets[np.isfinite(offsets[:, 0])]]
            cv2.polylines(
                canvas, [(16 * _pixels(points)).astype(np.int32, order="C")], False, colour, thickness, cv2.LINE_AA, 4
            )

        for centre, path in zip(scene.boxes.centers, outcomes.paths(scene, self.future, PATH_STEPS), strict=True):
            draw(centre, path, TRUE)
        if tracks and tracks.paths is not None:
            shown = np.ones(tracks.paths.shape[:2], bool) if tracks.chances is None else tracks.chances >= _LEAST_CHANCE
            for track, mode in np.argwhere(shown):
                draw(tracks.boxes.centers[track], tracks.paths[track, mode], DETECTED)
        if self.prediction.plan is not None:
            draw(scene.rig.ego_from_bev[:3, 3], outcomes.ego_path(scene, self.future), TRUE, 4)
            draw(scene.rig.ego_from_bev[:3, 3], self.prediction.plan, PLANNED, 2)
        return canvas

    def _map(self, masks: dict[str, np.ndarray]) -> np.ndarray:
        canvas, truths = _blank(), map_lines.true_map(self.scene)
        for name in (name for name in _MAP_COLOURS if name in masks):
            canvas[_upright(masks[name])] = _MAP_COLOURS[name]
        lines = _upright(np.any([mask for name, mask in truths.items() if name != "drivable"], axis=0))
        canvas[lines] = 0.6 * canvas[lines] + 0.4 * np.array(TRUE)
        return canvas

    def _occupancy(self, grids: np.ndarray) -> np.ndarray:
        canvas, truths = _blank(), outcomes.occupancy(self.scene, [self.scene, *self.future][:OCCUPANCY_STEPS])[0]
        for step, grid in reversed(list(enumerate(grids))):
            canvas[_upright(grid > 0)] = (255, 32 + 50 * step, 32)
        outlines = cv2.findContours(
            _upright(truths.any(axis=0)).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        )[0]
        return cv2.drawContours(canvas, outlines, -1, TRUE)


def _points(cloud: np.ndarray, truth: np.ndarray) -> np.ndarray:
    canvas = _blank()
    for points, channel in ((truth, 1), (cloud, 0)):
        pixels = np.floor(_pixels(points)).astype(int)
        columns, rows = pixels[((pixels >= 0) & (pixels < _SIDE)).all(axis=1)].T
        canvas[rows, columns, channel] = 240
    return canvas


def _blank() -> np.ndarray:
    return np.full((_SIDE, _SIDE, 3), (34, 38, 44), np.uint8)


def _pixels(points: np.ndarray) -> np.ndarray:
    return ((_REACH - points[:, 1::-1]) * _SIDE / (2 * _REACH)).clip(-1e5, 1e5)


def _upright(mask: np.ndarray) -> np.ndarray:
    return cv2.resize(mask[::-1].astype(np.uint8), (_SIDE, _SIDE), interpolation=cv2.INTER_NEAREST) > 0
