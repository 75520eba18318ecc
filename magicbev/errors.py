"""The one error that users are meant to read, and helpers that word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """Something the user gave or lacks. The message says what to do; the command line prints it without a traceback."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """An error for a name that is not among `choices`, with the nearest one suggested."""
    known = list(choices)
    close = get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


def has_extra(extra: str) -> bool:
    """Whether the package that an extra installs is there."""
    return find_spec({"fid": "torch_fidelity", "lora": "peft", "studio": "gradio"}.get(extra, extra)) is not None


def require_extra(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra."""
    if not has_extra(extra):
        raise InputError(f"{purpose} needs the {extra} extra. In magicbev's folder, run: pip install '.[{extra}]'")
