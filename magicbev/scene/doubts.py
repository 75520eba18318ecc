"""What is odd about a layout: boxes that no camera sees, that overlap, or that do not stand on the ground."""

import numpy as np
import shapely

from magicbev.scene import sensing
from magicbev.scene.scene import Scene

_OVERLAP = 0.1  # of the smaller footprint
_HEIGHT, _SLOPE = 0.3, 0.05  # the ground is z = 0 only under the ego car


def doubts(scene: Scene, among: np.ndarray | None = None) -> list[str]:
    """One sentence for each, about all boxes or those where `among` is true."""
    boxes, found = scene.boxes, []
    chosen = np.ones(len(boxes), bool) if among is None else among
    names = [f"Box {index} ({name})" for index, name in enumerate(boxes.names)]
    in_view, shares = scene.cameras.sees(boxes.corners).any(axis=0), sensing.visible_shares(boxes, scene.cameras)
    found += [f"{names[index]} is seen by no camera." for index in np.flatnonzero(chosen & ~in_view)]
    unseen = chosen & in_view & (shares == 0)
    found += [f"{names[index]} is seen by no camera: it is hidden, or too far." for index in np.flatnonzero(unseen)]

    bottoms, tops = (boxes.centers[:, 2] + sign * boxes.sizes[:, 2] / 2 for sign in (-1, 1))
    allowed = _HEIGHT + _SLOPE * np.linalg.norm(boxes.centers[:, :2], axis=1) * bool(scene.location)
    for index in np.flatnonzero(chosen & (np.abs(bottoms) > allowed)):
        verb = "floats {:.1f} m above" if bottoms[index] > 0 else "is sunk {:.1f} m into"
        found.append(f"{names[index]} {verb.format(abs(bottoms[index]))} the ground. Its center is its middle.")

    outlines = shapely.polygons(boxes.footprints)
    for first, second in shapely.STRtree(outlines).query(outlines, "intersects").T:
        level = min(tops[first], tops[second]) > max(bottoms[first], bottoms[second])
        if first < second and level and (chosen[first] or chosen[second]):
            pair = outlines[[first, second]]
            if shapely.intersection(*pair).area > _OVERLAP * shapely.area(pair).min():
                found.append(f"{names[first]} overlaps {names[second].lower()}.")
    return found
