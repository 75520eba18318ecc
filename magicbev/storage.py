"""Files: reading what people type, and writing so that nothing is ever left half done."""

import hashlib
import json
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from magicbev.errors import InputError, unknown

ASSETS = Path(__file__).parent / "assets"
MAX_TYPED_BYTES, MAX_NESTING = 4 * 2**20, 32

T = TypeVar("T")


class Spec(BaseModel):
    """Typed input. A misspelt key is an error, and a key left empty takes its default."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value.keys() - cls.model_fields.keys():
            raise unknown("key", key, cls.model_fields)
        return {key: item for key, item in value.items() if item is not None}


def validate(kind: type[T], value: Any, source: object) -> T:
    """`value` as a `kind`, or an error that names `source`, the first wrong field and the cause."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        if isinstance(first["input"], str | int | float) and first["type"] != "value_error":
            cause += f", got {first['input']!r:.60}"
        raise InputError(": ".join(filter(None, [str(source), field.lstrip("."), cause])) + ".") from None


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Settings with some changed. A section keeps the keys that its changes do not name."""
    sections = (key for key, own in changes.items() if isinstance(own, dict) and isinstance(base.get(key), dict))
    return base | changes | {key: overlaid(base[key], changes[key]) for key in sections}


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated.")
    return dict(pairs)


class _Loader(yaml.CSafeLoader):
    """Without YAML's traps: keeping only the last of a repeated key, and reading 045 as octal or text as a date."""

    def __init__(self, data: bytes) -> None:
        depth = 0
        for event in yaml.parse(data, yaml.CSafeLoader):  # which, unlike loading, does not recurse
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise RecursionError
        super().__init__(data)

    def construct_document(self, node: yaml.Node) -> Any:
        if _size(node, {}) > MAX_TYPED_BYTES:
            raise ValueError("with its aliases written out, it would be past the limit on a file's size")
        return super().construct_document(node)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if node.value.lstrip("+-").isdigit() else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unrepeated([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    """How many values it stands for."""
    if isinstance(node, yaml.CollectionNode) and id(node) not in known:
        children = (pair[1] for pair in node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known.get(id(node), 1)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_typed(path: Path) -> Any:
    """The content of a YAML or JSON file."""
    if path.is_file() and path.stat().st_size > MAX_TYPED_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TYPED_BYTES // 2**20} MiB.")
    try:
        data = path.read_bytes()
        is_json = path.suffix.lower() == ".json"
        return json.loads(data, object_pairs_hook=_unrepeated) if is_json else yaml.load(data, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid UTF-8 YAML or JSON: {_cause(error, data)}") from None


def _cause(error: Exception, data: bytes) -> str:
    """With the lines up to the fault, in which a tab or a no-break space shows."""
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return " ".join(str(error).split())
    lines = data.decode(errors="replace").splitlines()[max(mark.line - 1, 0) : mark.line + 1]
    return f"{error.problem}, at line {mark.line + 1}, column {mark.column + 1}, of {[line[:80] for line in lines]}."


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A path beside `path` to write a file or folder to. It takes `path`'s name only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield aside
        aside.replace(path)
    finally:
        if aside.is_dir():
            shutil.rmtree(aside)
        aside.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Remove what `atomic` was writing in `folder` when its process was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 8}-*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Write `value` whole, or not at all."""
    with atomic(path) as aside:
        aside.write_text(json.dumps(value, indent=indent))


def require_empty(folder: Path) -> None:
    """Refuse to write where something already is."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. Choose another --out, or remove it first.")


def require_apart(out: Path, data: str | Path) -> None:
    """Refuse to write into the data that is being read."""
    if Path(data).is_dir() and out.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{out} is within {data}, which is to stay as it is. Choose another --out.")


def file_name(number: int, name: str) -> str:
    """For the numbered output of something that a user named."""
    return f"{number:04}-" + re.sub(r"[^\w-]+", "-", name)[:60]


def check_seed(seed: int) -> None:
    """Refuse one that torch or NumPy would."""
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed must be from 0 to 2**63 - 1, got {seed}.")


def digest(*parts: object) -> str:
    """32 hex digits that stand for `parts`, the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def derived_seed(*parts: object) -> int:
    """A seed that follows from `parts` alone."""
    return int(digest(*parts)[:12], 16)


def cache_folder() -> Path:
    """Where rebuildable files go: `magicbev` in the user's cache folder."""
    return platformdirs.user_cache_path("magicbev")
