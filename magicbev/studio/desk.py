"""One browser tab's state, and the view from above that it is edited in."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from magicbev.scene.draft import Draft
from magicbev.viz.drawing import draw_layout
from magicbev.viz.overview import marks
from magicbev.workflows.workbench import Drawing

_SIDE, _REACH, _SELECTED = 640, 42.0, (255, 255, 255)


@dataclass(eq=False)
class Desk:
    """The scene that is open, and its last two sets of images."""

    draft: Draft
    drawing: Drawing | None
    before: Drawing | None = None

    def click(self, tool: str, pixel: list[int], label: str) -> None:
        """At this column and row of `layout`."""
        self.draft.click(tool, _REACH * (1 - (2 * np.array(pixel[::-1]) + 1) / _SIDE), label)

    def layout(self, answers: bool) -> Image.Image:
        """With the selection ringed, and the heads' answers for as long as they are of this layout."""
        scene, chosen = self.draft.scene, self.draft.selected
        shown = marks(scene, self.drawing.predictions if self.drawing and answers and self.is_drawn else ())
        if chosen is not None:
            outline, centre = scene.boxes.footprints[chosen], scene.boxes.centers[chosen, :2]
            ring = outline + (outline - centre) / np.linalg.norm(outline - centre, axis=1, keepdims=True)
            shown["paths"].append((np.r_[ring, ring[:1]], _SELECTED))
        return draw_layout(scene, _SIDE, reach=_REACH, **shown)

    @property
    def is_drawn(self) -> bool:
        """Whether the images are of the layout as it now is."""
        own, drawn = self.draft.scene.boxes, self.drawing and self.drawing.scene.boxes
        return drawn is not None and np.array_equal(own.corners, drawn.corners)  # type: ignore[union-attr]

    def status(self) -> str:
        """What is selected, and what is odd about it."""
        scene, chosen = self.draft.scene, self.draft.selected
        lines = [] if self.is_drawn else [f"Generate to see {'these edits' if self.drawing else 'its views'}."]
        if chosen is None:
            return " ".join([f"{len(scene.boxes)} objects, none selected.", *lines])
        (x, y, _), degrees = scene.boxes.centers[chosen], (np.degrees(scene.boxes.yaws[chosen]) + 180) % 360 - 180
        where = f"{abs(x):.1f} m {'ahead' if x >= 0 else 'behind'}, {abs(y):.1f} m {'left' if y >= 0 else 'right'}"
        named = f"Box {chosen} ({scene.boxes.names[chosen]})"
        doubts = [doubt for doubt in scene.doubts() if named.lower() in doubt.lower()]
        return " ".join([f"{named}: {where}, turned {degrees:.0f}°.", *doubts, *lines])
