"""Model cards, written from what weights record of their training."""

import re
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import ModelCardData
from pydantic import Field

from magicbev.errors import InputError
from magicbev.hub import read_json
from magicbev.storage import Spec

HEADLINES = ("mAP", "NDS", "road IoU", "vehicle IoU", "AMOTA", "drivable IoU", "minADE", "L2 (UniAD)", "Chamfer at 1 s")


def is_lower_better(figure: str) -> bool:
    """Whether a figure of that name is an error."""
    return bool(re.match(r"(official )?mA.E|min|miss|identity|L1|L2|collision|Chamfer|AbsRel|off_road", figure))


class Provenance(Spec):
    """How weights came to be."""

    recipe: dict[str, Any] = Field(default_factory=dict)
    step: int = 0
    base: str | None = None
    """The weights that training started from."""
    data_licence: str = "not recorded"
    base_licence: str = "not recorded"
    figures: dict[str, float | None] = Field(default_factory=dict)


class Trained(Spec):
    """What every checkpoint records of its training."""

    trained_on: str = ""
    scenes: list[str] = Field(default_factory=list)
    """The `Clip.origin` of each dataset clip that it was trained on."""
    provenance: Provenance | None = None

    def scored(self, score: str | Path | None) -> Self:
        """With the headline figures of a folder that `score` wrote, or of its `score.json`."""
        if score is None:
            return self
        result = read_json(Path(score) / "score.json" if Path(score).is_dir() else Path(score))
        if "protocol" not in result:
            raise InputError(f"{score} was not written by magicbev score.")
        where, known = (
            "{samples} samples of {imagery} imagery".format(**result["protocol"]),
            self.provenance or Provenance(),
        )
        figures = {
            f"{name} by {Path(head).name}, on {where}": own[name]["value"]
            for head, own in result["heads"].items()
            for name in HEADLINES
            if name in own
        }
        return self.model_copy(update={"provenance": known.model_copy(update={"figures": known.figures | figures})})

    def card(self, summary: str, library: str | None = None) -> str:
        """A README for the hub."""
        header = ModelCardData(library_name=library, tags=["magicbev", "autonomous-driving"]).to_yaml()
        parts = [f"---\n{header}\n---", summary, f"Trained on: {self.trained_on or 'not recorded'}."]
        if (known := self.provenance) is not None:
            base = f" It started from `{known.base}`, whose licence is: {known.base_licence}." if known.base else ""
            rows = [f"| {name} | {value:.4g} |" for name, value in known.figures.items() if value is not None]
            parts += ["## Licences", f"The data's licence: {known.data_licence}.{base}"]
            parts += ["## Figures", "\n".join(["| Figure | Value |", "|---|---|", *rows])]
            if known.recipe:
                recipe = yaml.safe_dump(known.recipe, default_flow_style=None, sort_keys=False, width=120)
                parts += ["## Recipe", f"After {known.step} steps of:", f"```yaml\n{recipe}```"]
        return "\n\n".join(parts) + "\n"
