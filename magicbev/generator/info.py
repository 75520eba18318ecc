"""What a checkpoint records about itself, beside its weights."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from magicbev.storage import Spec

FORMAT_VERSION = 1
_DEFAULT_LOCATION = "boston-seaport"


class ModelInfo(Spec):
    """The `info` entry of `model_index.json`."""

    format_version: int = FORMAT_VERSION
    imagery: Literal["simulator", "real"] = "real"
    """The kind of images that it was trained on, and so draws."""
    rigs: Literal["nuscenes", "any"] = "nuscenes"
    """`nuscenes` draws that rig's views whatever rig it is given."""
    trained_on: str = ""
    image_size: tuple[PositiveInt, PositiveInt] = (224, 400)
    keep_width: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a camera's width that its images cover."""
    prompt_template: str = "{description}"
    shared_noise: bool = False
    """Whether all views of a scene start from the same noise."""
    num_inference_steps: PositiveInt = 20
    guidance_scale: NonNegativeFloat = 2.0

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
        return (
            "---\nlibrary_name: diffusers\ntags: [magicbev, autonomous-driving]\n---\n\n"
            f"A magicbev generator. It draws {self.imagery} imagery at {height}x{width} for {rigs}, from a prompt, "
            f"a BEV map and 3D boxes.\n\nTrained on: {self.trained_on or 'not recorded'}.\n\n"
            "Load it with `magicbev.MagicBEVPipeline.from_pretrained`.\n"
        )
