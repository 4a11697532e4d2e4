"""A folder that keeps whatever has been spent or chosen, so that a second call does neither again."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder
from noiseplan.privacy import sealed
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan

_Content = TypeVar("_Content", bound=Record)
PLAN = "plan.json"


@contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """Two processes at once could each count the other's spending as its own."""
    make_folder(folder)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise NoiseplanError(f"Another {kind} is running in {folder}. Wait for it to end.") from None
    except OSError as error:
        raise NoiseplanError(f"Cannot lock {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Folder:
    """Its records are written first, and its plan last. With no path, it keeps nothing."""

    path: Path | None

    @classmethod
    @contextmanager
    def opened(cls, path: str | os.PathLike[str] | None) -> Iterator["Folder"]:
        if path is None:
            yield cls(None)
            return
        with locked(Path(path), "run"):
            yield cls(Path(path))

    def record(self, name: str, kind: type[_Content], make: Callable[[], _Content]) -> _Content:
        """Nothing of a new record can be used before it is on disk."""
        if self.path is None:
            return make()
        if not (file := self.path / name).exists():
            if (self.path / PLAN).exists():
                raise NoiseplanError(
                    f"{self.path} holds a {PLAN} and no {name}. Restore that file if this run began there, "
                    "or else choose an empty folder."
                )
            sealed.write(file, make())
        with blame(file):
            return sealed.read(kind, file)

    def plan(self, make: Callable[[], Plan]) -> Plan:
        if self.path is None:
            return make()
        if not (file := self.path / PLAN).exists():
            make().save(file)
        return Plan.load(file)

    def check_same(self, saved: dict[str, Any], given: dict[str, Any]) -> None:
        """Both go by the names that an error gives their parts."""
        if changed := [name for name in given if saved.get(name) != given[name]]:
            raise NoiseplanError(
                f"{self.path} holds a run with another {changed[0]}. Resume it as it was started, or choose "
                "an empty folder. A new run spends the budget again."
            )
