"""What things look like: each is a few boxes, balls and cylinders that fill its bounding box."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from magicbev.scene import CLASSES, frames
from magicbev.scene.raycast import Shape

Span = tuple[float, float]
Colour = tuple[float, float, float]

# Stand-ins for the two colours that each thing brings along.
FIRST, SECOND = (-1.0, 0, 0), (-2.0, 0, 0)
GLASS, TYRE, STEEL, WHITE = (0.13, 0.18, 0.24), (0.07, 0.07, 0.08), (0.33, 0.34, 0.36), (0.95, 0.95, 0.93)
HEADLAMP, TAIL_LAMP, AMBER = (1.0, 0.97, 0.82), (0.95, 0.1, 0.08), (1.0, 0.82, 0.5)
ORANGE, YELLOW, RED = (1.0, 0.42, 0.06), (0.98, 0.74, 0.08), (0.85, 0.14, 0.12)
SKIN, BARK = (0.82, 0.62, 0.48), (0.33, 0.24, 0.17)
_LAMPS = (HEADLAMP, TAIL_LAMP, AMBER)


@dataclass(frozen=True)
class Part:
    """A solid within a bounding box: x (back to front) and y run from -1 to 1, and z from 0 to 1."""

    colour: Colour
    x: Span = (-1, 1)
    y: Span = (-1, 1)
    z: Span = (0, 1)
    shape: Shape = Shape.BOX
    lean: float = 0.0
    """How far forward of its middle the top is."""
    lying: bool = False
    """A cylinder's axis is y, as a wheel's."""


def _pair(colour: Colour, x: Span, y: Span, z: Span, lean: float = 0.0) -> list[Part]:
    return [Part(colour, x, side, z, lean=lean) for side in (y, (-y[1], -y[0]))]


def _axles(places: list[float], radius: float, top: float, width: float = 1.0) -> list[Part]:
    return [Part(TYRE, (x - radius, x + radius), (-width, width), (0, top), Shape.CYLINDER, lying=True) for x in places]


def _lamps(front: Span, back: Span) -> list[Part]:
    return _pair(HEADLAMP, (0.96, 1), (0.48, 0.92), front) + _pair(TAIL_LAMP, (-1, -0.96), (0.48, 0.92), back)


def _round(colour: Colour, radius: float, z: Span) -> Part:
    return Part(colour, (-radius, radius), (-radius, radius), z, Shape.CYLINDER)


def _rider(width: float, head: Colour) -> list[Part]:
    return [
        Part(STEEL, (-0.3, 0.05), (-width, width), (0.22, 0.55), lean=-0.08),
        Part(SECOND, (-0.32, 0.08), (-width, width), (0.55, 0.84), lean=0.1),
        Part(head, (-0.1, 0.22), (-0.42, 0.42), (0.82, 1), Shape.BALL),
    ]


MODELS: dict[str, list[Part]] = {
    "car": [
        Part(FIRST, (-0.99, 0.99), (-0.97, 0.97), (0.16, 0.6)),
        Part(GLASS, (-0.25, 0.38), (-0.84, 0.84), (0.6, 0.95), lean=-0.13),
        Part(GLASS, (-0.76, -0.1), (-0.85, 0.85), (0.6, 0.95), lean=0.09),
        Part(FIRST, (-0.68, 0.26), (-0.87, 0.87), (0.93, 1)),
        Part(FIRST, (-0.22, -0.15), (-0.87, 0.87), (0.6, 0.95)),
        *_axles([-0.6, 0.6], 0.15, 0.41),
        *_lamps((0.4, 0.53), (0.42, 0.55)),
    ],
    "truck": [
        Part(FIRST, (0.46, 0.99), (-0.93, 0.93), (0.13, 0.8)),
        Part(GLASS, (0.62, 1), (-0.95, 0.95), (0.5, 0.73)),
        Part(SECOND, (-0.99, 0.42), z=(0.28, 1)),
        Part(STEEL, (-0.98, 0.5), (-0.85, 0.85), (0.13, 0.28)),
        *_axles([-0.55, 0.7], 0.13, 0.32, 0.98),
        *_lamps((0.2, 0.3), (0.16, 0.26)),
    ],
    "construction_vehicle": [
        Part(TYRE, (-0.95, 0.4), z=(0, 0.24)),
        Part(YELLOW, (-1, 0.35), (-0.92, 0.92), (0.24, 0.56)),
        Part(GLASS, (-0.4, 0.2), (-0.7, 0.7), (0.56, 0.88)),
        Part(YELLOW, (-0.44, 0.24), (-0.75, 0.75), (0.88, 0.94)),
        Part(YELLOW, (0.35, 0.55), (-0.22, 0.22), (0.45, 1), lean=0.17),
        Part(YELLOW, (0.68, 0.82), (-0.2, 0.2), (0.25, 1), lean=-0.1),
        Part(STEEL, (0.68, 1), (-0.85, 0.85), (0, 0.28)),
    ],
    "bus": [
        Part(FIRST, (-0.99, 0.99), (-0.98, 0.98), (0.1, 0.86)),
        Part(WHITE, (-0.99, 0.99), (-0.98, 0.98), (0.86, 1)),
        Part(GLASS, (-0.94, 0.96), z=(0.48, 0.8)),
        Part(GLASS, y=(-0.86, 0.86), z=(0.48, 0.82)),
        *(Part(FIRST, (x - 0.015, x + 0.015), (-1.004, 1.004), (0.47, 0.81)) for x in (-0.55, -0.15, 0.25, 0.65)),
        *_axles([-0.55, 0.62], 0.09, 0.29),
        *_lamps((0.18, 0.27), (0.22, 0.31)),
    ],
    "trailer": [
        Part(FIRST, (-0.99, 0.99), (-0.98, 0.98), (0.3, 1)),
        Part(WHITE, z=(0.56, 0.68)),
        Part(RED, z=(0.26, 0.31)),
        *_pair(STEEL, (0.55, 0.6), (0.55, 0.75), (0, 0.27)),
        *_axles([-0.78, -0.58, -0.38], 0.085, 0.25),
    ],
    "barrier": [
        Part(STEEL, z=(0, 0.2)),
        Part(WHITE, (-0.5, 0.5), (-0.98, 0.98), (0.2, 0.98)),
        *_pair(RED, (-0.56, 0.56), (0.33, 1), (0.2, 1)),
    ],
    "motorcycle": [
        *_axles([-0.68, 0.68], 0.32, 0.42, 0.28),
        Part(FIRST, (-0.85, 0.75), (-0.62, 0.62), (0.24, 0.56)),
        Part(FIRST, (0.4, 0.72), z=(0.5, 0.68), lean=-0.05),
        Part(HEADLAMP, (0.7, 0.8), (-0.35, 0.35), (0.48, 0.6)),
        Part(TAIL_LAMP, (-0.92, -0.84), (-0.35, 0.35), (0.44, 0.54)),
        *_rider(0.7, WHITE),
    ],
    "bicycle": [
        *_axles([-0.6, 0.6], 0.4, 0.46, 0.12),
        *(Part(WHITE, (x - 0.3, x + 0.3), (-0.14, 0.14), (0.06, 0.4), Shape.CYLINDER, lying=True) for x in (-0.6, 0.6)),
        Part(FIRST, (-0.55, 0.5), (-0.18, 0.18), (0.38, 0.47)),
        Part(STEEL, (0.38, 0.48), z=(0.58, 0.63)),
        *_rider(0.62, SKIN),
    ],
    "pedestrian": [
        *_pair(SECOND, (-0.35, 0.35), (0.06, 0.58), (0, 0.48)),
        Part(FIRST, (-0.55, 0.55), (-0.9, 0.9), (0.46, 0.84), Shape.CYLINDER),
        Part(SKIN, (-0.3, 0.45), (-0.38, 0.38), (0.83, 0.98), Shape.BALL),
        Part(BARK, (-0.45, 0.3), (-0.42, 0.42), (0.86, 1), Shape.BALL),
    ],
    "traffic_cone": [
        Part(ORANGE, z=(0, 0.08)),
        _round(ORANGE, 0.8, (0.08, 0.42)),
        _round(WHITE, 0.58, (0.42, 0.66)),
        _round(ORANGE, 0.38, (0.66, 1)),
    ],
    "building": [Part(FIRST, (-0.98, 0.98), (-0.98, 0.98), (0, 0.96)), Part(SECOND, z=(0.96, 1))],
    "tree": [
        _round(BARK, 0.09, (0, 0.5)),
        Part(FIRST, (-1, 0.6), (-0.9, 0.9), (0.36, 0.82), Shape.BALL),
        Part(SECOND, (-0.5, 1), (-0.75, 0.75), (0.48, 1), Shape.BALL),
    ],
    "street_lamp": [_round(STEEL, 0.25, (0, 0.92)), Part(AMBER, z=(0.9, 1), shape=Shape.BALL)],
}
KINDS = (*CLASSES, "building", "tree", "street_lamp")
BUILDING, TREE, STREET_LAMP = range(len(CLASSES), len(KINDS))

THING = np.dtype(
    [("kind", int), ("position", float, 2), ("yaw", float), ("size", float, 3), ("colours", float, (2, 3))]
)
"""Anything that stands on the ground. `kind` indexes `KINDS`, which starts with the ten classes."""


@dataclass(frozen=True)
class Parts:
    """The solids of many things, with their surfaces."""

    centers: np.ndarray
    axes: np.ndarray
    shapes: np.ndarray
    colours: np.ndarray
    glows: np.ndarray
    has_windows: np.ndarray


def assemble(things: np.ndarray) -> Parts:
    """The parts of an array of `THING`."""
    kinds, unit = _catalogue()
    thing, part = np.nonzero(things["kind"][:, None] == kinds)
    angles = np.column_stack([things["yaw"], np.zeros((len(things), 2))])
    half_axes = (frames.rotation_from_angles(angles) * things["size"][:, None] / 2)[thing]
    middles = np.column_stack([things["position"], things["size"][:, 2] / 2])[thing]
    colours = unit.colours[part]
    own = np.flatnonzero(colours[:, 0] < 0)
    colours[own] = things["colours"][thing[own], (-colours[own, 0] - 1).astype(int)]
    centers = middles + (half_axes @ unit.centers[part, :, None])[..., 0]
    axes = half_axes @ unit.axes[part]
    return Parts(centers, axes, unit.shapes[part], colours, unit.glows[part], unit.has_windows[part])


@cache
def _catalogue() -> tuple[np.ndarray, Parts]:
    """Every model's parts within the cube from -1 to 1, and the kind that each belongs to."""
    rows = []
    for kind, name in enumerate(KINDS):
        for part in MODELS[name]:
            spans = np.array([part.x, part.y, np.multiply(part.z, 2) - 1])
            axes = np.diag(np.diff(spans)[:, 0] / 2)
            axes[0, 2] = part.lean
            axes = axes[:, [0, 2, 1]] if part.lying else axes
            windows = kind == BUILDING and part.colour == FIRST
            rows.append((kind, spans.mean(axis=1), axes, part.shape, part.colour, part.colour in _LAMPS, windows))
    kinds, *columns = (np.array(column) for column in zip(*rows, strict=True))
    return kinds, Parts(*columns)
