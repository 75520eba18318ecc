"""MagicDrive's demo samples: dictionaries of one moment's boxes, map, cameras and images, each in a `.pth` file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from magicbev import hub
from magicbev.errors import InputError
from magicbev.scene import MAP_LAYERS, BevMap, Boxes, Crop, Recording, Rig, Scene, frames

_KEYS = ("gt_bboxes_3d", "gt_labels_3d", "gt_masks_bev", "camera_intrinsics", "lidar2camera")
_SIZE = (900, 1600)


@dataclass(frozen=True, eq=False)
class _Crops(Recording):
    """Pixels (V, 3, h, w) from -1 to 1, put back where they were in the cameras' whole images."""

    pixels: np.ndarray
    crop_from_image: np.ndarray

    def images(self) -> list[Image.Image]:
        views = ((self.pixels + 1) * 127.5).round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
        return [
            Image.fromarray(view).transform(_SIZE[::-1], Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
            for view, matrix in zip(views, self.crop_from_image.reshape(-1, 6).tolist(), strict=True)
        ]

    def lidar(self) -> None:
        return None


def read_sample(path: Path) -> Scene:
    """The scene, with its images if the file has them."""
    sample = hub.read_pickle(path)
    if missing := [key for key in _KEYS if not isinstance(sample, dict) or key not in sample]:
        raise InputError(f"{path} is not one of MagicDrive's demo samples: it has no {', '.join(missing)}.")
    try:
        return _scene(sample, path.stem)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _scene(sample: dict[str, Any], name: str) -> Scene:
    (rig, exposures), metas = _cameras(sample), sample.get("metas") or {}
    rows, labels, raster = (np.asarray(frames.to_numpy(sample[key])) for key in _KEYS[:3])
    if len(rows) != len(labels):
        raise InputError(f"gt_bboxes_3d has {len(rows)} rows, and gt_labels_3d has {len(labels)}.")
    known = labels >= 0
    return Scene(
        str(metas.get("description", "")),
        BevMap.from_magicdrive(raster[: len(MAP_LAYERS)], rig),
        Boxes.from_array(rows[known], labels[known], convention="magicdrive", ego_from_lidar=rig.ego_from_lidar),
        rig,
        world_from_exposures=exposures,
        token=str(metas.get("token", name)),
        location=str(metas.get("location", "")),
        recording=None if sample.get("img") is None else _crops(sample),
    )


def _cameras(sample: dict[str, Any]) -> tuple[Rig, np.ndarray | None]:
    """A sample has no ego frame, so that is found from nuScenes' mounts, unless its cameras have been moved."""
    usual = Rig.nuscenes()
    intrinsics, camera_from_lidar = (frames.checked(sample[key], key, (len(usual), 4, 4)) for key in _KEYS[3:])
    guesses = usual.ego_from_camera @ frames.checked_poses(camera_from_lidar, "lidar2camera", (len(usual),))
    turns, place = Rotation.from_matrix(guesses[:, :3, :3]), usual.ego_from_lidar[:3, 3]
    spread = np.degrees((turns * turns.mean().inv()).magnitude().max())
    # The car drives on for up to a metre while its cameras fire.
    is_usual = spread < 4 and (np.abs(guesses[:, :3, 3] - place) < [1, 0.25, 0.25]).all()
    mount = frames.pose(place, turns.mean().as_matrix()) if is_usual else usual.ego_from_lidar
    fired = mount @ np.linalg.inv(camera_from_lidar)
    rig = Rig(usual.names, intrinsics[:, :3, :3], usual.ego_from_camera if is_usual else fired, _SIZE, mount)
    return rig, fired @ np.linalg.inv(usual.ego_from_camera) if is_usual else None


def _crops(sample: dict[str, Any]) -> _Crops:
    views = len(Rig.nuscenes())
    pixels = frames.checked(sample["img"], "img", (views, 3, -1, -1), np.float32)
    if "img_aug_matrix" not in sample:
        return _Crops(pixels, np.tile(Crop(_SIZE, (pixels.shape[2], pixels.shape[3])).matrix[:2], (views, 1, 1)))
    return _Crops(pixels, frames.checked(sample["img_aug_matrix"], "img_aug_matrix", (views, 4, 4))[:, :2, [0, 1, 3]])
