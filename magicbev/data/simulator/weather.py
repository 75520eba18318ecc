"""Light and weather, and the words for them."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from magicbev.scene.captions import light_and_sky

# Per time of day: the sky overhead and at the horizon, ambient light, sunlight, the sun's elevation, lamps.
_LIGHT = {
    "day": ((0.25, 0.5, 0.9), (0.76, 0.87, 0.97), (0.66, 0.69, 0.75), (0.48, 0.44, 0.36), 0.9, 0.0),
    "dusk": ((0.24, 0.26, 0.52), (1.0, 0.66, 0.46), (0.5, 0.44, 0.52), (0.62, 0.36, 0.16), 0.3, 0.5),
    "night": ((0.02, 0.03, 0.1), (0.09, 0.12, 0.23), (0.25, 0.28, 0.4), (0.05, 0.06, 0.08), 0.9, 1.0),
}
# Per weather: how overcast it is, the tint of the overcast, and metres at which haze hides two thirds.
_AIR = {
    "clear": (0.0, (1, 1, 1), 420.0),
    "rain": (0.8, (0.62, 0.7, 0.8), 170.0),
    "fog": (0.97, (1.05, 1.07, 1.09), 55.0),
}


@dataclass(frozen=True)
class Weather:
    """One drive's conditions. The sun's bearing and the clouds are in neither the layout nor the caption."""

    time: str
    sky: str
    sun_bearing: float
    cloud_seed: int

    def described(self, prompt: str) -> "Weather":
        """The light and the sky that a prompt names, under the same sun and clouds."""
        time, sky = light_and_sky(prompt)
        return replace(self, time=time, sky=sky)

    @property
    def words(self) -> list[str]:
        """The conditions as a caption names them."""
        return [self.time] if self.sky == "clear" else [self.time, self.sky]

    @property
    def lamps(self) -> float:
        """How much lamps and lit windows count, from 0 to 1."""
        return _LIGHT[self.time][5]

    @property
    def haze_distance(self) -> float:
        """Metres at which haze hides two thirds of a thing."""
        return _AIR[self.sky][2]

    @property
    def horizon(self) -> np.ndarray:
        """The colour of the haze."""
        return self._overcast(_LIGHT[self.time][1])

    @property
    def sunlight(self) -> np.ndarray:
        """The colour of direct light."""
        return np.multiply(_LIGHT[self.time][3], 1 - 0.8 * _AIR[self.sky][0])

    @property
    def ambient(self) -> np.ndarray:
        """The colour of light in the shade, which gains some of the sunlight that clouds scatter."""
        return self._overcast(_LIGHT[self.time][2]) + 0.3 * (_LIGHT[self.time][3] - self.sunlight)

    @property
    def sun(self) -> np.ndarray:
        """The unit vector to the sun, in the world."""
        up = _LIGHT[self.time][4]
        return np.array([np.cos(up) * np.cos(self.sun_bearing), np.cos(up) * np.sin(self.sun_bearing), np.sin(up)])

    @cached_property
    def dome(self) -> np.ndarray:
        """(256, 256, 3) the sky and far hills. A direction d in the world is at (d.x, d.y) / (1 + d.z) of -1..1."""
        rng, overcast = np.random.default_rng(self.cloud_seed), _AIR[self.sky][0]
        x, y = np.meshgrid(*[np.linspace(-1, 1, 256, dtype=np.float32)] * 2)
        scale = 2 / (1 + x * x + y * y)
        up = (scale - 1).clip(min=0)[..., None]
        sky = self.horizon + (self._overcast(_LIGHT[self.time][0]) - self.horizon) * (1 - np.exp(-3.6 * up))
        towards_sun = np.stack([x * scale, y * scale, scale - 1], axis=-1) @ self.sun
        sky += np.exp(5 * (towards_sun[..., None] - 1)) * self.sunlight * 0.5 * (1 - overcast)

        # Clouds lie in a level sheet, and so flatten towards the horizon.
        across, along = (32 + 3.5 * axis * scale / (scale - 0.85).clip(min=0.15) for axis in (x, y))
        noise = cv2.remap(rng.normal(size=(64, 64)), across, along, cv2.INTER_CUBIC)[..., None]
        cover = (noise - rng.uniform(0.2, 1.2)).clip(0, 1) * (up * 6).clip(max=1) * (self.sky != "fog")
        cloud = self.horizon * 0.72 if self.sky == "rain" else self.horizon * 0.7 + self.horizon.max() * 0.32
        sky += (cloud - sky) * cover * 0.8
        bearing = np.arctan2(y, x)[..., None]
        ridge = 0.035 + sum(0.012 * np.sin(waves * bearing + rng.uniform(0, 7)) for waves in (3, 5, 11))
        hills = ((ridge - up) * 150).clip(0, 1) * np.exp(-170 / self.haze_distance)
        return sky + (self.horizon * [0.55, 0.68, 0.72] - sky) * hills * 0.8

    def _overcast(self, colour: tuple[float, float, float]) -> np.ndarray:
        share, tint, _ = _AIR[self.sky]
        share *= 1 if self.time == "day" else 0.55  # dusk and night keep their hue
        return np.multiply(colour, 1 - share) + share * np.mean(colour) * np.array(tint)
