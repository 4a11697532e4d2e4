"""Small JSON files with a checksum, so that damage is found and never read as another number."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from noiseplan.errors import NoiseplanError
from noiseplan.files import read_text, write_text

_Content = TypeVar("_Content", bound=BaseModel)


def write(path: Path, content: BaseModel, *, secret: bool = False) -> None:
    plain = content.model_dump(mode="json")
    write_text(path, json.dumps(plain | {"checksum": checksum(plain)}, indent=2) + "\n", secret=secret)


def read(kind: type[_Content], path: Path) -> _Content:
    """Raises NoiseplanError with a cause that does not name the file."""
    try:
        plain = json.loads(read_text(path))
        if isinstance(plain, dict) and plain.pop("checksum", None) == checksum(plain):
            return kind.model_validate(plain)
    except (ValueError, RecursionError) as error:
        raise NoiseplanError("It is damaged, or from a later release.") from error
    raise NoiseplanError("It was edited or damaged after it was saved: its checksum does not match.")


def checksum(content: dict[str, Any]) -> str:
    """Of the content, not the bytes: layout, key order and 1.0 against 1 make no difference."""
    text = json.dumps(whole_numbers(content), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def whole_numbers(value: Any) -> Any:
    """JSON does not tell 1.0 from 1, and tools that save a file again write either."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    return list(map(whole_numbers, value)) if isinstance(value, list) else value
