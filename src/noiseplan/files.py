"""Writes a file whole or not at all, and reads one with errors that name the cause."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from noiseplan.errors import NoiseplanError

MAX_BYTES = 2**30
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES}
"""What a file system that never syncs folders answers, or a folder that may be written but not read."""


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
        if os.name == "posix":  # Without this, a power cut can undo the rename.
            _sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    try:
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def write_text(path: str | os.PathLike[str], text: str, *, secret: bool = False) -> None:
    try:
        with replacing(Path(path), secret=secret) as file:
            file.write(text.encode())
    except OSError as error:
        raise NoiseplanError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def make_folder(folder: Path) -> None:
    """Also proves that files can be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise NoiseplanError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise NoiseplanError(
                f"It is past the limit of {MAX_BYTES // 2**20:,} MiB. Check that it is the right file."
            )
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NoiseplanError(f"{error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise NoiseplanError("It is not UTF-8 text. Save it as UTF-8.") from error


@contextmanager
def blame(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file in any error about its content."""
    try:
        yield
    except NoiseplanError as error:
        raise NoiseplanError(f"Cannot load {path}: {error}") from error
