"""What a prompt says of the light and the weather."""

import re

LIGHTS, SKIES = ("day", "dusk", "night"), ("clear", "rain", "fog")
CONDITIONS = (*LIGHTS, *SKIES[1:])
_MENTION = re.compile(r"\b(day|dusk|night|clear|sunny|rain|fog)", re.IGNORECASE)


def conditions(prompt: str) -> list[str]:
    """Those of `CONDITIONS` that it names. One that names no light is by day."""
    words = {word for word in CONDITIONS[1:] if re.search(rf"\b{word}", prompt, re.IGNORECASE)}
    return sorted(words | ({"day"} if not words & {"dusk", "night"} else set()))


def light_and_sky(prompt: str) -> tuple[str, str]:
    """One of `LIGHTS` and one of `SKIES`."""
    words = conditions(prompt)
    return [word for word in LIGHTS if word in words][-1], next((word for word in SKIES if word in words), "clear")


def with_conditions(prompt: str, light: str, sky: str) -> str:
    """The prompt with these in place of each of its clauses that speaks of the light or the weather."""
    rest = [clause for clause in map(str.strip, re.split(r"[,.;]", prompt)) if clause and not _MENTION.search(clause)]
    return ", ".join([light.capitalize(), *([] if sky == "clear" else [sky]), *rest])
