"""Scenes and their geometry.

Everything is in the ego frame: x forward, y left, z up, in metres, from the ground under the rear axle.
"""

from magicbev.scene.bev_map import MAP_LAYERS, BevMap
from magicbev.scene.boxes import Boxes
from magicbev.scene.classes import CLASSES
from magicbev.scene.perception import Observation, Prediction
from magicbev.scene.rig import Crop, Rig
from magicbev.scene.scene import Clip, Recording, Scene

__all__ = [
    "CLASSES",
    "MAP_LAYERS",
    "BevMap",
    "Boxes",
    "Clip",
    "Crop",
    "Observation",
    "Prediction",
    "Recording",
    "Rig",
    "Scene",
]
