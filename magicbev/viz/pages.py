"""Reports as self-contained HTML pages. Users' text is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from magicbev.cards import is_lower_better
from magicbev.storage import atomic


def data_url(picture: Image.Image) -> str:
    """The picture, to embed."""
    picture.save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def write(path: Path, template: str, /, **content: Any) -> None:
    """The page that one of the templates makes of `content`."""
    settings: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("magicbev.viz"), autoescape=True, **settings)
    templates.filters |= {"figure": _figure, "arrow": _arrow, "data_url": data_url}
    with atomic(path) as aside:
        aside.write_text(templates.get_template(f"{template}.html").render(content), encoding="utf-8")


def _figure(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def _arrow(name: str) -> str:
    return "" if name.startswith("steps") else "↓" if is_lower_better(name) else "↑"
