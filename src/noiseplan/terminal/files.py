"""Finds out before a long run, and not after it, that its results cannot be saved."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from noiseplan.errors import NoiseplanError
from noiseplan.study.result import report_suffix


def is_leader() -> bool:
    """Under torchrun, the one process that writes and prints."""
    return os.environ.get("RANK", "0") == "0"


def check_writable(plan: Path | None, reports: Sequence[Path], inputs: Sequence[Path]) -> None:
    for path in reports:
        report_suffix(path)
    if not is_leader():
        return
    taken = {path.resolve() for path in inputs}
    for path in [plan, *reports] if plan else reports:
        flag = "-o" if path is plan else "--report"
        try:
            if path.is_dir() or path.resolve() in taken:
                raise NoiseplanError(
                    f"Cannot write {path}: it is a folder, the recipe itself, or another file of this "
                    f"command. Name a file with {flag}."
                )
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise NoiseplanError(
                f"Cannot write {path}: {error.strerror}. Choose another path with {flag}."
            ) from error
        taken.add(path.resolve())
