"""Writes a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from noiseplan.errors import NoiseplanError


@contextmanager
def replacing(path: Path, *, secret: bool = False) -> Iterator[BinaryIO]:
    """A scratch file that takes the place of `path` if the block ends well.

    A secret one is for its owner alone, and has one name, so that a killed process leaves no trail of them.
    """
    scratch = Path(f"{path}.tmp") if secret else path.parent / f".{secrets.token_hex(8)}.tmp"
    scratch.unlink(missing_ok=True)
    mode = 0o600 if secret else 0o666
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    try:
        with replacing(Path(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise NoiseplanError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
