"""Camera images of a town."""

from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from magicbev.data.simulator.ground import SQUEEZE, TEXELS
from magicbev.data.simulator.models import Parts
from magicbev.data.simulator.weather import Weather
from magicbev.scene import frames
from magicbev.scene.raycast import Rays, Solids, cast, local_points, normals

_HEADLIGHT = (0.62, 0.58, 0.46)
_LENS = np.array([0.17, 0.66, 0.17], np.float32)  # a little blur, in place of more rays a pixel


class Renderer:
    """Shades what one set of rays meets, in one weather."""

    def __init__(self, rays: Rays, weather: Weather) -> None:
        self._rays, self._weather = rays, weather
        self._tensor = rays.origins.new_tensor

    def render(self, parts: Parts, ground: np.ndarray, yaw: float) -> np.ndarray:
        """(V, H, W, 3) uint8, from parts in the ego frame, the ground's texture and the ego's heading."""
        rays = self._rays
        ego_from_world = frames.planar_pose(0, 0, -yaw)[:3, :3]
        image = self._backdrop(ground, ego_from_world)
        solids = Solids.of(parts.centers, parts.axes, parts.shapes, rays.origins.device)
        hits = cast(rays, solids)
        pixels = (hits.distance < rays.ground_distance).flatten().nonzero()[:, 0]
        solid, distance = hits.solid.flatten()[pixels], hits.distance.flatten()[pixels]
        points = rays.points(hits.distance).flatten(1).index_select(1, pixels)
        colour = self._shade(parts, solids, solid, points, ego_from_world @ self._weather.sun)
        colour = colour.lerp_(self._tensor(self._weather.horizon)[:, None], self._haze(distance))
        image.view(3, -1).index_copy_(1, pixels, colour)
        views = image.clamp_(0, 1).mul_(255).round_().byte().permute(1, 2, 3, 0).contiguous().cpu().numpy()
        return np.stack([cv2.sepFilter2D(view, -1, _LENS, _LENS) for view in views])

    def _backdrop(self, ground: np.ndarray, ego_from_world: np.ndarray) -> Tensor:
        """(3, V, H, W) the ground and the sky. Both are in one atlas, side by side."""
        lookup, is_sky, gain, veil = self._backdrop_terms
        atlas = torch.from_numpy(np.concatenate([ground, self._sky], axis=1)).to(lookup.device)
        grid = lookup @ self._tensor(ego_from_world[:2, :2] * [0.5, 1])
        grid[..., 0] += is_sky - 0.5
        atlas = atlas.permute(2, 0, 1).float().expand(len(grid), -1, -1, -1)
        sampled = functional.grid_sample(atlas, grid, padding_mode="border", align_corners=True)
        return torch.addcmul(veil, sampled.transpose(0, 1), gain).contiguous()

    @cached_property
    def _sky(self) -> np.ndarray:
        return cv2.resize((self._weather.dome.clip(0, 1) * 255).astype(np.uint8), (TEXELS, TEXELS))

    @cached_property
    def _backdrop_terms(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What does not change from frame to frame: where each ray reads, and a gain and a veil for what it finds."""
        rays, weather = self._rays, self._weather
        is_sky = rays.ground_distance.isinf()
        distance = rays.ground_distance.clamp(max=1e4)
        points = rays.points(distance)
        lookup = points[:2] / (points[0].hypot(points[1]) + SQUEEZE)
        lookup = 0.998 * torch.where(is_sky, rays.directions[:2] / (1 + rays.directions[2]), lookup)
        # A wet road mirrors the sky, the more so at a grazing angle.
        sheen = 0.55 * (1 + rays.directions[2]).clamp(max=1) ** 9 * (weather.sky == "rain")
        veil = (1 - (1 - sheen) * (1 - self._haze(distance))) * ~is_sky
        lit = 1 + self._headlights(points.flatten(1)).view_as(points) / float(weather.ambient.mean()) * ~is_sky
        horizon = self._tensor(weather.horizon).view(3, 1, 1, 1)
        return lookup.permute(1, 2, 3, 0).contiguous(), is_sky.float(), (1 - veil) * lit / 255, veil * horizon

    def _shade(self, parts: Parts, solids: Solids, solid: Tensor, points: Tensor, sun: np.ndarray) -> Tensor:
        """(3, M) colours of surface points."""
        weather = self._weather
        local = local_points(solids, solid, points)
        normal = normals(solids, solid, local)
        light = torch.addr(
            self._tensor(weather.ambient)[:, None] * (0.92 + 0.16 * normal[2]),
            self._tensor(weather.sunlight),
            (self._tensor(sun) @ normal).clamp_(min=0),
        )
        if weather.lamps:
            light += self._headlights(points)
        table = np.column_stack(
            [parts.colours, parts.glows, parts.has_windows, np.linalg.norm(parts.axes, axis=1)[:, :2]]
        )
        surface = self._tensor(table.T.copy()).index_select(1, solid)
        colour, glows, has_windows, half_sizes = surface[:3], surface[3], surface[4], surface[5:]
        colour = colour * light.lerp_(light.new_tensor(1.15), glows * max(weather.lamps, 0.5))

        bay, floor = (local[:2] * half_sizes).sum(dim=0) / 3.6, points[2] / 3.4
        window = has_windows * _bar(bay, 0.27) * _bar(floor, 0.22)
        is_lit = ((bay.floor() * 12.99 + floor.floor() * 78.23 + half_sizes[0]).sin() > 0.35) * weather.lamps
        dark = self._tensor(weather.horizon * 0.3 + weather.ambient * [0.1, 0.14, 0.2])[:, None]
        return colour.lerp_(dark.lerp(self._tensor([[1.0], [0.84], [0.5]]), is_lit * 0.85), window)

    def _headlights(self, points: Tensor) -> Tensor:
        """(3, M) the ego car's own light: a beam ahead, and a little all round."""
        squared = points.square().sum(dim=0)
        beam = (points[0].clamp(min=0).square() / squared) ** 8
        strength = (0.3 + beam) / (1 + squared / 400)
        return self._tensor(_HEADLIGHT)[:, None] * self._weather.lamps**2 * strength

    def _haze(self, distance: Tensor) -> Tensor:
        return 1 - (distance / -self._weather.haze_distance).exp()


def _bar(position: Tensor, half_width: float) -> Tensor:
    """1 around the middle of each unit interval and 0 elsewhere, with a soft edge."""
    return ((half_width - (position - position.floor() - 0.5).abs()) * 30 + 0.5).clamp_(0, 1)
