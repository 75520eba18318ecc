"""Running a head over clips, on the right imagery and at the right frame interval."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from magicbev.data.sources import Source
from magicbev.errors import InputError
from magicbev.heads import Head, load_head
from magicbev.heads.registry import BUNDLED
from magicbev.hub import weights_digest
from magicbev.scene import Observation, Prediction, Rig, Scene
from magicbev.scene.perception import STEP, STEP_SLACK
from magicbev.workflows.timeline import HORIZONS, Timeline


@dataclass(frozen=True, eq=False)
class Judge:
    """A head, and what to call it in a report."""

    name: str
    weights: str
    head: Head

    @classmethod
    def of(cls, choice: str | Head, imagery: str | None, device: torch.device) -> "Judge":
        """From `NAME`, `NAME=WEIGHTS` or a head. Weights that the user names are the user's decision."""
        if isinstance(choice, Head):
            return cls(type(choice).__name__, "given", choice.eval().to(device))
        name, _, weights = choice.partition("=")
        if name in BUNDLED and not weights and imagery != "simulator":
            raise InputError(
                "The built-in weights know only the simulator's imagery, and their score of real or photoreal images "
                f"would mean nothing. Pass {BUNDLED[name].published}"
            )
        label = weights or ("builtin" if name in BUNDLED else "none")
        return cls(name, label, load_head(name, weights or None).to(device))

    @property
    def record(self) -> dict[str, Any]:
        """Which head and which weights."""
        names, info = {"name": self.name, "weights": self.weights}, self.head.info
        return names | {
            "sha256": weights_digest(self.head)[:16],
            "imagery": info.imagery,
            "trained_on": info.trained_on,
        }

    def check(self, source: Source) -> None:
        """Refuse data on which a forecasting head's figures would mean nothing."""
        if not self.head.future:
            return
        if not source.is_video:
            raise InputError(f"{self.name} follows objects, and these frames were drawn apart. Generate with --video.")
        least = self.head.history + 1 + HORIZONS[-1] if self.head.needs_beams else 2
        if not any(len(Timeline(clip).steps) >= least for clip in source.clips):
            raise InputError(
                f"{self.name} needs a clip with {least} frames half a second apart, and {source.name} has none."
            )

    def doubts(self, imagery: str | None, rigs: Iterable[Rig]) -> list[str]:
        """Ways in which the data is unlike what the head was trained on."""
        info, doubts = self.head.info, []
        if info.imagery not in (None, imagery):
            doubts.append(f"{self.name} was trained on {info.imagery} imagery, and this is {imagery}.")
        views = np.degrees(np.concatenate([rig.fields_of_view for rig in rigs]))
        if (
            info.fields_of_view
            and not info.fields_of_view[0] - 8 < views.min() <= views.max() < info.fields_of_view[1] + 8
        ):
            low, high = info.fields_of_view
            doubts.append(
                f"{self.name} is off its training rig: it knows fields of view of {low:.0f} to {high:.0f} degrees, "
                f"and these are {views.min():.0f} to {views.max():.0f}."
            )
        return doubts


class Follower:
    """Feeds one clip to a head. A temporal head gets the state of the frame that lies its own interval back.

    With `lidar`, a head that can do without is given the sweeps that there are.
    """

    def __init__(self, head: Head, temporal: bool, lidar: bool = False) -> None:
        self._lidar = lidar and head.takes_lidar
        self.head, self._interval = head, 1e6 * (STEP if head.future else head.info.frame_interval or 0) * temporal
        self._states: deque[tuple[float, Any]] = deque()
        self.had_history = False
        """Whether the latest frame had one."""

    def follow(self, shown: Scene, timeline: Timeline, step: int | None) -> Prediction | None:
        """`predict`, with what the clip tells of this frame. A forecasting head passes over one that is no step."""
        lidar = self.head.needs_lidar or bool(self._lidar and shown.recording and shown.recording.has_lidar)
        if not self.head.future:
            return self.predict(Observation.of(shown, lidar))
        return None if step is None else self.predict(timeline.observation(step, shown, self.head, lidar))

    @torch.no_grad()
    def predict(self, observation: Observation) -> Prediction:
        """The prediction for the clip's next frame."""
        wanted, slack = observation.timestamp - self._interval, self._interval * STEP_SLACK / STEP
        while self._states and self._states[0][0] < wanted - slack:
            self._states.popleft()
        time, state = min(self._states, key=lambda kept: abs(kept[0] - wanted), default=(np.inf, None))
        state = state if abs(time - wanted) <= slack else None
        self.had_history = state is not None
        (prediction,), (state,) = self.head.predict([observation], [state])
        if self._interval:
            self._states.append((observation.timestamp, state))
        return prediction
