"""Finds out before a long run, and not after it, that its results cannot be saved."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from os.path import realpath  # Path.resolve raises RuntimeError on a loop of links.
from pathlib import Path

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan, plan_at, save_beside
from noiseplan.privacy.storage import marks
from noiseplan.study.result import report_suffix


def is_leader() -> bool:
    """Under torchrun, the one process that writes and prints."""
    return os.environ.get("RANK", "0") == "0"


def fixed(path: Path) -> Path:
    """The user's script may change the working folder."""
    return Path(os.path.expanduser(path)).absolute()


def check_writable(
    plan: Path | None, reports: Sequence[Path], inputs: Sequence[Path], folder: Path | None = None
) -> None:
    """`folder` is one that the command will make, with its parents."""
    for path in reports:
        report_suffix(path)
    if not is_leader():
        return
    taken = {realpath(path) for path in inputs}
    for path in [plan, *reports] if plan else reports:
        flag = "-o" if path is plan else "--report"
        try:
            with suppress(FileNotFoundError):
                path.stat()  # raises on a loop of links, which exists() hides
            if (path.exists() and not path.is_file()) or realpath(path) in taken:
                raise NoiseplanError(
                    f"Cannot write {path}: it is a folder, a device, the recipe itself, or another file of "
                    f"this command. Name a file with {flag}."
                )
            if folder and realpath(path) in map(realpath, [folder, *folder.parents]):
                raise NoiseplanError(
                    f"Cannot write {path}: --folder would make it a folder. Change {flag} or --folder."
                )
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise NoiseplanError(
                f"Cannot write {path}: {error.strerror}. Choose another path with {flag}."
            ) from error
        taken.add(realpath(path))
    if plan and plan.exists() and plan.stat().st_size and not plan_at(plan):
        raise NoiseplanError(
            f"{plan} is not a plan, and would be lost. Move it, or name another file with -o."
        )


def save_plan(plan: Plan, path: Path) -> None:
    """Keeps any other plan that it replaces, which checkpoints on another machine may need."""
    if (other := plan_at(path)) and other.fingerprint != plan.fingerprint:
        if marks.has_unfinished_run(other.fingerprint, other.steps):
            raise NoiseplanError(
                f"{path} holds another plan, without which an unfinished run cannot resume. It stays, and "
                f"the new plan is saved as {save_beside(plan, path)}. Rename that if the run is abandoned."
            )
        print(f"The earlier plan is kept as {save_beside(other, path)}.", file=sys.stderr)
    plan.save(path)
