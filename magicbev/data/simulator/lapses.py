"""A driver's lapses. A planner that has seen only perfect driving does not know the way back to it."""

import numpy as np

_COUNT, _LEAST_GAP, _MEAN_GAP = 40, 2.5, 2.5
_RETURN = 3.5  # metres, over which a stray fades


class Lapses:
    """Now and then, for half a second or a second, the driver holds a random steer, a random pedal, or both."""

    def __init__(self, rng: np.random.Generator) -> None:
        # They keep to the half seconds, so that as few steps as possible are spoilt.
        self._starts = np.round(2 * (np.cumsum(_LEAST_GAP + rng.exponential(_MEAN_GAP, _COUNT)) - 6)) / 2
        self._stops = self._starts + rng.choice([0.5, 1.0], _COUNT, p=[0.6, 0.4])
        self._curvatures = rng.normal(0, 0.045, _COUNT) * (rng.random(_COUNT) < 0.75)
        self._pedals = rng.choice([-8, -5, np.nan, 1.5, 3.5], _COUNT)

    def within(self, start: float, stop: float) -> bool:
        """Whether any lapse falls between these times."""
        return bool(((self._starts < stop) & (self._stops > start)).any())

    def speed(self, time: float, seconds: float, speed: float, safe: float, sober: float) -> float:
        """The speed after so many seconds, which without a lapse is `sober`. Hard braking can always mend it."""
        pedal = self._held(self._pedals, time)
        return sober if np.isnan(pedal) else float(np.clip(speed + pedal * seconds, 0, max(1.45 * safe, sober)))

    def strayed(self, time: float, metres: float, stray: np.ndarray) -> np.ndarray:
        """The metres to the left of the route, and the radians from its heading, after so many more metres."""
        (aside, askew), lapse = stray, self._held(self._curvatures, time)
        for step in [metres / 8] * 8:
            is_lapse = not np.isnan(lapse) and abs(aside + 3 * askew) < 1.3
            askew += step * (lapse if is_lapse else np.clip(-(aside / _RETURN + 2 * askew) / _RETURN, -0.06, 0.06))
            aside += step * askew
        return np.array([aside, askew])

    def _held(self, values: np.ndarray, time: float) -> float:
        return next(iter(values[(self._starts <= time) & (time < self._stops)]), np.nan)
