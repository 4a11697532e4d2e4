"""A tuning's folder, which lets a killed tuning resume without spending twice. See docs/tuning.md."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.privacy import planfile
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan
from noiseplan.tuning.plans import Plans

_Content = TypeVar("_Content", bound=Record)


class _Setup(Record):
    format: Literal["noiseplan tuning"] = "noiseplan tuning"
    version: Literal[1] = 1
    request: dict[str, Any]
    fingerprints: list[str]


class Result(Record):
    power: float
    """The trial's rate was the starting rate times `search.STRIDE` to this power."""
    score: float


class Journal:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two tunings at once could each count the other's trials at its own price."""
        lock = FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise NoiseplanError(f"Another tuning is running in {self.folder}. Wait for it to end.") from None
        except OSError as error:
            raise self._unwritable(error) from error
        try:
            yield
        finally:
            lock.release()

    def plans(self, request: dict[str, Any], design: Callable[[], Plans]) -> Plans:
        """The saved plans, if this tuning has begun, since designing again can give others."""
        setup, paths = (
            self.folder / "tuning.json",
            [self.folder / f"{each.name}.json" for each in fields(Plans)],
        )
        if not setup.exists():
            self._check_unused()
            plans = design()
            for plan, path in zip(vars(plans).values(), paths, strict=True):
                plan.save(path)
            write_text(
                setup, _Setup(request=request, fingerprints=_fingerprints(plans)).model_dump_json(indent=2)
            )
            return plans
        saved = _read(_Setup, setup)
        if changed := [name for name in request if saved.request.get(name) != request[name]]:
            raise NoiseplanError(
                f"{self.folder} holds a tuning with another {changed[0]}. Resume it as it was started. "
                "A tuning in a new folder spends again, so give its budget the earlier runs as spent=."
            )
        plans = Plans(*map(Plan.load, paths))
        if _fingerprints(plans) != saved.fingerprints:
            raise NoiseplanError(f"A plan in {self.folder} was replaced. Restore the one that tune wrote.")
        return plans

    def result(self, number: int) -> Result | None:
        path = self.folder / f"trial-{number}.json"
        return _read(Result, path) if path.exists() else None

    def is_started(self, number: int) -> bool:
        return any(self.folder.glob(f"trial-{number}.*"))

    def start(self, number: int) -> None:
        """Marks a trial as spent, before it trains."""
        write_text(self.folder / f"trial-{number}.started", "")

    def finish(self, number: int, result: Result) -> None:
        write_text(self.folder / f"trial-{number}.json", result.model_dump_json())

    def _check_unused(self) -> None:
        own = {f"{each.name}.json" for each in fields(Plans)}
        if others := sorted(p.name for p in self.folder.glob("[!.]*") if p.name not in own):
            raise NoiseplanError(
                f"{self.folder} holds {others[0]} and no tuning.json. Restore that file if a tuning began "
                "there, or else choose an empty folder."
            )

    def _unwritable(self, error: OSError) -> NoiseplanError:
        return NoiseplanError(f"Cannot write in {self.folder}: {error.strerror}. Choose another folder.")


def _fingerprints(plans: Plans) -> list[str]:
    return [plan.fingerprint for plan in vars(plans).values()]


def _read(kind: type[_Content], path: Path) -> _Content:
    with planfile.blame(path):
        try:
            return kind.model_validate_json(planfile.read_text(path))
        except ValidationError as error:
            raise NoiseplanError(
                f"It is damaged, or from a later release ({error.errors()[0]['msg']}). Restore it: starting "
                "again would spend the budget twice."
            ) from error
