"""Cells, the finished pieces of a study, kept in a folder and shared out among processes."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from noiseplan.errors import NoiseplanError
from noiseplan.files import make_folder
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.storage import sealed
from noiseplan.simulate.team import Team


class _Cell(BaseModel, ser_json_inf_nan="constants"):  # A run can diverge.
    name: str
    value: Any


@dataclass(frozen=True)
class Cache:
    """A cell's name is a digest of all that determines it, and its checksum covers the name too.

    One that is missing, damaged, edited or under another's name is computed again.
    The first process decides what is saved, so the others need not share its disk.
    """

    folder: Path | None
    team: Team

    def prepare(self) -> None:
        def make(_: object) -> list[None]:
            if self.folder:
                make_folder(self.folder)
            return []

        self.team.share(range(self.team.size), make)

    def together(self, name: str, compute: Callable[[], Any]) -> Any:
        """A cell that every process works on."""
        value = self.team.broadcast(self._read(name))
        if value is None:
            value = self.team.broadcast(compute())
            if self.team.rank == 0:
                self._write(name, value)
        return value

    def shared(self, names: Sequence[str], compute: Callable[[int], Any]) -> list[Any]:
        """Cells that one process each works on."""
        values = self.team.broadcast([self._read(name) for name in names])
        missing = [index for index, value in enumerate(values) if value is None]
        computed = self.team.share(missing, lambda mine: [self._write(names[i], compute(i)) for i in mine])
        for index, value in zip(missing, computed, strict=True):
            values[index] = value
            if self.team.rank == 0 and self._read(names[index]) is None:
                self._write(names[index], value)
        return values

    def plan(self, name: str, design: Callable[[], Plan]) -> tuple[Plan, float]:
        """A plan, and the seconds that it took. A saved one is certified again as it loads."""
        found = self.team.broadcast(self._read_plan(name))
        if found is None:
            start = time.perf_counter()
            found = self.team.broadcast((design(), time.perf_counter() - start))
            if self.folder and self.team.rank == 0:
                found[0].save(path := _vacated(self.folder / f"{name}.plan.json"))
                self._write(name, {"seconds": found[1], "file": _file_digest(path)})
        return found

    def _read_plan(self, name: str) -> tuple[Plan, float] | None:
        if self.folder and (cell := self._read(name)):
            path = self.folder / f"{name}.plan.json"
            with suppress(OSError, NoiseplanError):
                if _file_digest(path) == cell["file"]:
                    return Plan.load(path), cell["seconds"]
        return None

    def _read(self, name: str) -> Any:
        if self.folder:
            with suppress(NoiseplanError):
                cell = sealed.read(_Cell, self.folder / f"{name}.json")
                return cell.value if cell.name == name else None
        return None

    def _write(self, name: str, value: Any) -> Any:
        if self.folder:
            path = self.folder / f"{name}.json"
            sealed.write(_vacated(path) if self._read(name) is None else path, _Cell(name=name, value=value))
        return value


def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _vacated(path: Path) -> Path:
    """What is there could not be verified, so it may be the user's own, and is kept under another name."""
    try:
        with suppress(FileNotFoundError):
            path.rename(f"{path}.{secrets.token_hex(4)}.unverified")
    except OSError as error:
        raise NoiseplanError(f"Cannot move {path} aside: {error.strerror}. Choose another folder.") from error
    return path
