"""What a checkpoint records about itself, beside its weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from magicbev.cards import Trained
from magicbev.generator.keyframes import keyframe_table
from magicbev.storage import Spec

FORMAT_VERSION = 1
_DEFAULT_LOCATION = "boston-seaport"


class VideoInfo(Spec):
    """How a clip is drawn: in windows, each of which starts with the last frames of the one before."""

    window: Annotated[int, Field(ge=2, le=256)] = 7
    overlap: PositiveInt = 1
    keyframes: str | list[list[int]] = "first_and_previous"
    frame_rate: PositiveFloat | None = None
    """Frames a second, for weights that know only one rate."""

    @model_validator(mode="after")
    def _advances(self) -> Self:
        if self.overlap >= self.window:
            raise ValueError(f"overlap must be less than the window of {self.window} frames")
        keyframe_table(self.keyframes, self.window, self.window)
        return self


class ModelInfo(Trained):
    """The `info` entry of `model_index.json`."""

    format_version: int = FORMAT_VERSION
    imagery: Literal["simulator", "real"] = "real"
    """The kind of images that it was trained on, and so draws."""
    rigs: Literal["nuscenes", "any"] = "nuscenes"
    """`nuscenes` draws that rig's views whatever rig it is given."""
    trained_split: str | None = None
    """The official split of nuScenes that published weights were trained on."""
    image_size: tuple[PositiveInt, PositiveInt] = (224, 400)
    keep_width: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a camera's width that its images cover."""
    prompt_template: str = "{description}"
    shared_noise: bool = False
    """Whether all views of a scene start from the same noise."""
    num_inference_steps: PositiveInt = 20
    guidance_scale: NonNegativeFloat = 2.0
    given_timestep: NonNegativeInt | None = None
    """For weights trained with a timestep for each view: the one at which given views and frames are held."""
    video: VideoInfo | None = None
    """Of weights that were trained on clips."""

    def steps(self, fast: bool) -> int:
        """The default number of denoising steps."""
        return (self.num_inference_steps + 1) // 2 if fast else self.num_inference_steps

    def final_prompt(self, prompt: str, location: str = "") -> str:
        """The prompt in the template that the weights were trained on, unless it already is."""
        opening = self.prompt_template.partition("{")[0]
        if opening and prompt.startswith(opening):
            return prompt
        return self.prompt_template.replace("{location}", location or _DEFAULT_LOCATION).replace(
            "{description}", prompt
        )

    def model_card(self) -> str:
        """A README for the hub."""
        height, width = self.image_size
        rigs = "any rig" if self.rigs == "any" else "nuScenes' six cameras"
        summary = (
            f"A magicbev generator. It draws {self.imagery} {'video' if self.video else 'images'} at {height}x{width} "
            f"for {rigs}, from a prompt, a BEV map and 3D boxes. "
            f"Load it with `magicbev.MagicBEV{'Video' * bool(self.video)}Pipeline.from_pretrained`."
        )
        return self.card(summary, "diffusers")
