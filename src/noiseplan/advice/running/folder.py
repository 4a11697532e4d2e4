"""A folder that keeps whatever has been spent or chosen, so that a second call does neither again."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import marks, sealed, statement
from noiseplan.training.state.signature import Signature

_Content = TypeVar("_Content", bound=Record)
CHOSEN, COLUMNS, TUNING, DESIGN = "fit.json", "columns.json", ".tuning", "design.json"
STATE, STARTED, PLAN = "state.pt", ".started", "plan.json"
_IN_ORDER = CHOSEN, COLUMNS, TUNING, DESIGN, STATE, STARTED, statement.NAME, PLAN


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


def signature_file(folder: str | os.PathLike[str]) -> Path:
    """The records' signature is secret and the folder is not, so it is kept with the user's marks."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return marks.home() / "tunings" / f"{name}.json"


def signature_of(dataset: Any) -> Signature:
    with warnings.catch_warnings(action="ignore"):  # Its warning is about checkpoints.
        return Signature.of(dataset)


@dataclass(frozen=True)
class Folder:
    """With no path, it keeps nothing."""

    path: Path | None

    @classmethod
    @contextmanager
    def opened(cls, path: str | os.PathLike[str] | None, dataset: Any) -> Iterator["Folder"]:
        if path is None:
            yield cls(None)
            return
        with locked(Path(path), "run"):
            folder, file = cls(Path(path)), signature_file(Path(path, COLUMNS))
            if not folder.first_after(CHOSEN):  # Nothing is spent, so any mistake may still be mended.
                with suppress(NoiseplanError):
                    make_folder(file.parent)
                    sealed.write(file, signature_of(dataset), secret=True)
            elif file.exists():  # It is missing on another machine. It guards the result, not the privacy.
                with blame(file):
                    is_same = sealed.read(Signature, file).agrees_with(signature_of(dataset))
                folder.check_same({"dataset": True}, {"dataset": is_same})
            yield folder

    def first_after(self, name: str) -> str | None:
        """Of the files here that a run writes later than `name`."""
        later = _IN_ORDER[_IN_ORDER.index(name) + 1 :] if self.path else ()
        return next((each for each in later if Path(self.path or "", each).exists()), None)

    def is_new(self, name: str) -> bool:
        """Whether the file is yet to be made. To make a lost one again would spend the budget twice."""
        if self.path and (self.path / name).exists():
            return False
        if later := self.first_after(name):
            raise NoiseplanError(
                f"{self.path} holds {later} and no {name}. Restore that if this run began there, or else "
                "choose an empty folder."
            )
        return True

    def record(self, name: str, kind: type[_Content], make: Callable[[], _Content]) -> _Content:
        """Nothing of a new record can be used before it is on disk."""
        if self.path is None:
            return make()
        if self.is_new(name) or (name == CHOSEN and not self.first_after(name)):
            sealed.write(self.path / name, make())
        with blame(self.path / name):
            return sealed.read(kind, self.path / name)

    def plan(self, make: Callable[[], Plan]) -> Plan:
        if self.path is None:
            return make()
        if self.is_new(DESIGN):
            make().save(self.path / DESIGN)
            shutil.rmtree(self.path / TUNING, ignore_errors=True)  # Its plans tell only a part of the total.
        return Plan.load(self.path / DESIGN)

    def check_same(self, saved: dict[str, Any], given: dict[str, Any]) -> None:
        """Both go by the names that an error gives their parts."""
        if changed := [name for name in given if saved.get(name) != given[name]]:
            raise NoiseplanError(
                f"{self.path} holds a run with another {changed[0]}. Resume it as it was started, or choose "
                "an empty folder. A new run spends the budget again."
            )
