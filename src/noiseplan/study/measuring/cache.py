"""Cells, the finished pieces of a study, kept in a folder and shared out among processes."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.privacy import planfile
from noiseplan.privacy.plan import Plan
from noiseplan.simulate.team import Team


@dataclass(frozen=True)
class Cache:
    """A cell's name is a digest of all that determines it. A missing or damaged one is computed again.

    The first process decides what is saved, so the others need not share its disk.
    """

    folder: Path | None
    team: Team

    def prepare(self) -> None:
        def make(_: object) -> list[None]:
            if self.folder:
                try:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    tempfile.TemporaryFile(dir=self.folder).close()
                except OSError as error:
                    raise NoiseplanError(
                        f"Cannot save cells in {self.folder}: {error.strerror}. Choose another folder."
                    ) from error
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
                found[0].save(self.folder / f"{name}.plan.json")
                self._write(name, found[1])
        return found

    def _read_plan(self, name: str) -> tuple[Plan, float] | None:
        if not self.folder or (seconds := self._read(name)) is None:
            return None
        try:
            return Plan.load(self.folder / f"{name}.plan.json"), seconds
        except NoiseplanError:
            return None

    def _read(self, name: str) -> Any:
        if not self.folder:
            return None
        try:
            content = json.loads((self.folder / f"{name}.json").read_bytes())
            return content["value"] if content.pop("checksum") == planfile.checksum(content) else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _write(self, name: str, value: Any) -> Any:
        if self.folder:
            content = {"value": value, "checksum": planfile.checksum({"value": value})}
            write_text(self.folder / f"{name}.json", json.dumps(content))
        return value
