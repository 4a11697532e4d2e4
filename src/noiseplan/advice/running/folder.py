"""A folder that keeps whatever has been spent or chosen, so that a second call does neither again."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import statement
from noiseplan.privacy.storage import marks, sealed
from noiseplan.training.batches.signature import Signature

Content = TypeVar("Content", bound=Record)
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


@dataclass(frozen=True)
class Folder:
    """It refuses a lost or damaged file, other arguments and other records. With no path it keeps nothing."""

    path: Path | None
    dataset: Any = field(default=None, repr=False)
    kind = "run"
    remedy = "A new run, in an empty folder, spends the budget again."

    def file(self, name: str) -> Path:
        assert self.path
        return self.path / name

    def first_after(self, name: str) -> str | None:
        """Of the files here that a run writes later than `name`."""
        later = _IN_ORDER[_IN_ORDER.index(name) + 1 :] if self.path else ()
        return next((each for each in later if self.file(each).exists()), None)

    def is_new(self, name: str) -> bool:
        """Whether the file is yet to be made. To make a lost one again would spend the budget twice."""
        if self.file(name).exists():
            return False
        if later := self.first_after(name):
            raise NoiseplanError(
                f"{self.path} holds {later} and no {name}. Restore that file if a {self.kind} began there, "
                "or else choose an empty folder."
            )
        return True

    def read(self, name: str, kind: type[Content]) -> Content:
        with blame(self.file(name)):
            try:
                return sealed.read(kind, self.file(name))
            except NoiseplanError as error:
                raise NoiseplanError(
                    f"{error} Restore it: a new start would spend the budget twice."
                ) from error

    def record(self, name: str, kind: type[Content], make: Callable[[], Content]) -> Content:
        """Nothing of a new record can be used before it is on disk."""
        if self.path is None:
            return make()
        if self.is_new(name) or (name == CHOSEN and not self.first_after(name)):
            sealed.write(self.file(name), make())
        return self.read(name, kind)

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
                f"{self.path} holds a {self.kind} with another {changed[0]}. Resume it as it was started. "
                f"{self.remedy}"
            )

    def keep_signature(self, key: str) -> None:
        """Of the records. `key` tells apart the runs that may come to lie at this path."""
        with suppress(NoiseplanError):
            make_folder((file := self._signature_file(key)).parent)
            sealed.write(file, self._signature, secret=True)

    def check_signature(self, key: str) -> None:
        """It is missing on another machine. It guards the result, and not the privacy."""
        if not os.path.isfile(file := self._signature_file(key)):
            return
        try:
            saved = sealed.read(Signature, file)
        except NoiseplanError as error:
            raise NoiseplanError(
                f"Cannot load {file}: {error} Delete it to resume. It serves only to check that the "
                f"{self.kind} in {self.path} goes on with the same records."
            ) from error
        self.check_same({"dataset": True}, {"dataset": saved.agrees_with(self._signature)})

    def _signature_file(self, key: str) -> Path:
        """The signature is secret and the folder is not, so it is kept with the user's marks."""
        name = hashlib.sha256(os.fsencode(os.path.realpath(self.file(key)))).hexdigest()[:32]
        return marks.home() / "tunings" / f"{name}.json"

    @cached_property
    def _signature(self) -> Signature:
        with warnings.catch_warnings(action="ignore"):  # Its warning is about checkpoints.
            return Signature.of(self.dataset)


@contextmanager
def run_folder(path: str | os.PathLike[str] | None, dataset: Any) -> Iterator[Folder]:
    """For `fit` or `standardise`: locked, and refused if it was spent on other records."""
    if path is None:
        yield Folder(None)
        return
    with locked(Path(path), Folder.kind):
        folder = Folder(Path(path), dataset)
        if folder.first_after(CHOSEN):
            folder.check_signature(COLUMNS)
        else:  # Nothing is spent, so any mistake may still be mended.
            folder.keep_signature(COLUMNS)
        yield folder
