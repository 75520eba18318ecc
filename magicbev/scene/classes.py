"""nuScenes' ten detection classes, in the order of the published weights."""

import re
from numbers import Integral

from magicbev.errors import InputError, unknown

# Per class: a typical (length, width, height), and the nuScenes categories it covers, the usual one first.
_TABLE = {
    "car": ((4.6, 1.9, 1.7), ("vehicle.car",)),
    "truck": ((6.9, 2.5, 2.8), ("vehicle.truck",)),
    "construction_vehicle": ((6.4, 2.8, 3.2), ("vehicle.construction",)),
    "bus": ((11.0, 2.9, 3.5), ("vehicle.bus.rigid", "vehicle.bus.bendy")),
    "trailer": ((12.0, 2.9, 3.9), ("vehicle.trailer",)),
    "barrier": ((0.5, 2.5, 1.0), ("movable_object.barrier",)),
    "motorcycle": ((2.1, 0.8, 1.5), ("vehicle.motorcycle",)),
    "bicycle": ((1.7, 0.6, 1.3), ("vehicle.bicycle",)),
    "pedestrian": (
        (0.7, 0.7, 1.8),
        tuple(f"human.pedestrian.{kind}" for kind in ("adult", "child", "construction_worker", "police_officer")),
    ),
    "traffic_cone": ((0.4, 0.4, 1.0), ("movable_object.trafficcone",)),
}

CLASSES = tuple(_TABLE)
DEFAULT_SIZES = tuple(size for size, _ in _TABLE.values())
CATEGORIES = tuple(categories[0] for _, categories in _TABLE.values())
CLASS_IDS = {name: index for index, label in enumerate(CLASSES) for name in (label, *_TABLE[label][1])}
VEHICLES = sorted({index for name, index in CLASS_IDS.items() if name.startswith("vehicle.")})
IGNORED = -1
"""The label of a dataset's other categories, such as bicycle racks: carried into exports, and never drawn."""


def class_id(label: object) -> int:
    """The index of a class given by index, name (`Traffic cone`) or nuScenes category (`vehicle.car`)."""
    if isinstance(label, Integral) and not isinstance(label, bool):
        if not 0 <= int(label) < len(CLASSES):
            raise InputError(f"Label {label} is out of range. Use 0 to {len(CLASSES) - 1}, or a name such as 'car'.")
        return int(label)
    name = re.sub(r"[\s-]+", "_", str(label).strip().lower())
    if name not in CLASS_IDS:
        raise unknown("label", label, CLASSES)
    return CLASS_IDS[name]
