"""Which pixels an edit of a scene touches."""

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from magicbev.errors import InputError
from magicbev.scene import Boxes, Crop, Rig, Scene
from magicbev.scene.raycast import Rays, Solids, cast

_FEATHER = 2.0  # pixels of the model's images, within the region's edge


def changed_boxes(scene: Scene, edited: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes of each scene the other lacks."""
    first, second = (np.column_stack([s.boxes.corners.reshape(-1, 24), s.boxes.labels]) for s in (scene, edited))
    same = (np.abs(first[:, None] - second) < 1e-3).all(axis=-1)
    return ~same.any(axis=1), ~same.any(axis=0)


def touched_cells(scene: Scene, edited: Scene, cameras: Rig, size: tuple[int, int], margin: float) -> Tensor:
    """(V, h, w) the latent cells to draw again.

    They show a changed box, where it was or where it is, or the ground within `margin` metres of it, on which its
    shadow falls. What an unchanged box hides is left alone. A change of anything but boxes touches every cell.
    """
    own, theirs = scene.cameras, edited.cameras
    if own.names != theirs.names or own.image_sizes.tolist() != theirs.image_sizes.tolist():
        raise InputError("The edit changes the cameras, so there are no images to keep. Call pipe(scene=edited).")
    same_view = np.allclose(scene.world_from_ego @ own.ego_from_camera, edited.world_from_ego @ theirs.ego_from_camera)
    same_world = scene.prompt == edited.prompt and np.array_equal(scene.bev_map.rasterize(), edited.bev_map.rasterize())
    if not (same_view and same_world and np.allclose(own.intrinsics, theirs.intrinsics)):
        return torch.ones(len(cameras), *size, dtype=torch.bool)

    gone, new = changed_boxes(scene, edited)
    changed, kept = scene.boxes[gone & ~scene.boxes.hidden] + edited.boxes[new], edited.boxes[~new]
    aprons = Boxes(
        changed.centers - changed.sizes * [0, 0, 0.5],
        changed.sizes * [1, 1, 0] + np.minimum(changed.sizes[:, 2:], 1) * [2 * margin, 2 * margin, 0] + [0, 0, 0.1],
        changed.yaws,
        changed.labels,
    )
    detail = 4
    rays = Rays.from_rig(cameras, (detail * size[0], detail * size[1]))
    # A box does not fill its cuboid, so only its core is sure to hide what is behind it.
    cores = Boxes(kept.centers, kept.sizes * 0.6, kept.yaws, kept.labels)[~kept.hidden]
    touched = cast(rays, Solids.cuboids(changed + aprons)).distance < cast(rays, Solids.cuboids(cores)).distance
    return functional.max_pool2d(touched.float(), 2 * detail, detail, detail // 2) > 0


def pasted(image: Image.Image, drawn: Image.Image, cells: Tensor, crop: Crop) -> Image.Image:
    """A camera's image with `drawn`, the model's crop of it, in these cells (h, w). No other pixel changes."""
    region = cv2.resize(cells.byte().numpy(), crop.size[::-1], interpolation=cv2.INTER_NEAREST)
    inside = cv2.distanceTransform(region, cv2.DIST_C, 3).clip(max=_FEATHER) / _FEATHER
    left, top, right, bottom = crop.valid_region
    mask = Image.new("L", image.size)
    mask.paste(Image.fromarray((255 * inside).astype(np.uint8)).resize((right - left, bottom - top), 0), (left, top))
    return Image.composite(crop.undo(drawn), image.convert("RGB"), mask)
