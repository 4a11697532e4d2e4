"""A tuning's folder, which lets a killed tuning resume without spending twice. See docs/tuning.md."""

import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from noiseplan.advice.running.folder import signature_file
from noiseplan.advice.tuning.plans import Plans
from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder, read_text, write_text
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan, plan_at
from noiseplan.privacy.spent import sealed
from noiseplan.training.state.signature import Signature

_Content = TypeVar("_Content", bound=Record)
_CLAIM = ".designing"
"""Says that the plans in a folder with no tuning.json are ours to replace."""
_REMEDY = "A tuning in a new folder spends again, so give its budget the earlier runs as spent=."


class _FirstSetup(Record):
    format: Literal["noiseplan tuning"] = "noiseplan tuning"
    version: Literal[1]
    request: dict[str, Any]
    fingerprints: list[str]


class _Setup(_FirstSetup):
    version: Literal[2] = 2  # type: ignore[assignment]
    started: int = 0
    task: dict[str, str] = {}  # noqa: RUF012


class _FirstResult(Record):
    power: float
    """The trial's rate was the starting rate times `search.STRIDE` to this power."""
    score: float


class Result(_FirstResult):
    trial: int


class Journal:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self._setup_file = Path(folder), Path(folder, "tuning.json")
        self._records_file = signature_file(folder)

    @property
    def setup(self) -> _Setup:
        return _read(_Setup, _FirstSetup, self._setup_file, version=2)

    @property
    def started(self) -> int:
        """Trials run in order, so any trace of one shows that all before it are spent."""
        numbers = (path.stem.removeprefix("trial-") for path in self.folder.glob("trial-*.*"))
        return max([self.setup.started, *map(int, filter(str.isdecimal, numbers))])

    def plans(self, request: dict[str, Any], design: Callable[[], Plans]) -> Plans:
        """The saved plans, if this tuning has begun, since designing again can give others."""
        if self._setup_file.exists():
            self._check_same(self.setup.request, request)
            return self._saved_plans
        self._check_unused()
        plans = design()
        write_text(self.folder / _CLAIM, "")
        for name, plan in vars(plans).items():
            plan.save(self.folder / f"{name}.json")
        sealed.write(self._setup_file, _Setup(request=request, fingerprints=_fingerprints(plans)))
        (self.folder / _CLAIM).unlink()
        return plans

    def check_task(self, task: dict[str, str], signature: Callable[[], Signature]) -> None:
        """Until a trial has a score, a mistake in the loss or the records may still be mended."""
        if not self.results():
            return
        self._check_same(self.setup.task or task, task)
        try:
            saved = sealed.read(_Records, self._records_file)
        except NoiseplanError:  # As on another machine. It guards the rate, and not the privacy.
            return
        if saved.fingerprints == self.setup.fingerprints and not saved.of.agrees_with(signature()):
            raise self._another("dataset")

    def results(self) -> list[Result]:
        found = []
        for number in range(1, self.started + 1):
            if (path := self.folder / f"trial-{number}.json").exists():
                found.append(_read(Result, _FirstResult, path, trial=number))
                if found[-1].trial != number:
                    raise NoiseplanError(f"{path} holds another trial's score. Restore it, or delete it.")
        return found

    def start(self, number: int, task: dict[str, str], signature: Signature) -> None:
        """Marks a trial as spent, before it trains."""
        with suppress(NoiseplanError):
            make_folder(self._records_file.parent)
            records = _Records(fingerprints=self.setup.fingerprints, of=signature)
            sealed.write(self._records_file, records, secret=True)
        self._update(started=number, task=task)
        write_text(self.folder / f"trial-{number}.started", "")

    def take_back(self, number: int) -> None:
        """For a trial that was refused before it released anything."""
        (self.folder / f"trial-{number}.started").unlink()
        self._update(started=number - 1)

    def finish(self, result: Result) -> None:
        sealed.write(self.folder / f"trial-{result.trial}.json", result)

    def keep(self, tuned: Plan) -> None:
        there = plan_at(path := self.folder / "tuned.json")
        if not path.exists() or (there and there.earlier and there.fingerprint == tuned.fingerprint):
            tuned.save(path)

    def whole_plan(self, budget: Budget | None = None) -> Plan:
        """The final plan, carrying every trial and score. The noisy scores tell this tuning from others."""
        plans, request = self._saved_plans, self.setup.request
        scores = [result.score for result in self.results() if result.score] or secrets.token_hex()
        name = hashlib.sha256(repr(scores).encode()).hexdigest()[:16]
        earlier = tuple(
            replace(runs_of(getattr(plans, kind).certificate)[0], label=f"tuning {name}, {kind} {number}")
            for number in range(1, request["number of trials"] + 1)
            for kind in ("trial", "score")
        )
        try:
            return replace(plans.final, earlier=earlier, budget=budget or Budget(**request["budget"]))
        except NoiseplanError as error:
            raise NoiseplanError(
                f"The plans in {self.folder} spend more than their budget. Restore what tune wrote."
            ) from error

    @cached_property
    def _saved_plans(self) -> Plans:
        """Loading certifies each plan again, so it is done once."""
        plans = Plans(*(Plan.load(self.folder / f"{each.name}.json") for each in fields(Plans)))
        if _fingerprints(plans) != self.setup.fingerprints:
            raise NoiseplanError(f"A plan in {self.folder} was replaced. Restore the one that tune wrote.")
        return plans

    def _update(self, **changes: Any) -> None:
        sealed.write(self._setup_file, self.setup.model_copy(update=changes))

    def _check_same(self, saved: dict[str, Any], given: dict[str, Any]) -> None:
        if changed := [name for name in given if saved.get(name) != given[name]]:
            raise self._another(changed[0])

    def _another(self, part: str) -> NoiseplanError:
        return NoiseplanError(
            f"{self.folder} holds a tuning with another {part}. Resume it as it was started. {_REMEDY}"
        )

    def _check_unused(self) -> None:
        own = {f"{each.name}.json" for each in fields(Plans)} if (self.folder / _CLAIM).exists() else set()
        if others := sorted(p.name for p in self.folder.glob("[!.]*") if p.name not in own):
            raise NoiseplanError(
                f"{self.folder} holds {others[0]} and no tuning.json. Restore that file if a tuning began "
                "there, or else choose an empty folder."
            )


class _Records(Record):
    fingerprints: list[str]
    of: Signature


def _fingerprints(plans: Plans) -> list[str]:
    return [plan.fingerprint for plan in vars(plans).values()]


def _read(kind: type[_Content], first_format: type[Record], path: Path, **added: int) -> _Content:
    """Format 1 has no checksum, and lacks what is `added`."""
    with blame(path):
        with suppress(ValidationError):
            return kind(**first_format.model_validate_json(read_text(path)).model_dump() | added)
        try:
            return sealed.read(kind, path)
        except NoiseplanError as error:
            raise NoiseplanError(
                f"{error} Restore it: starting again would spend the budget twice."
            ) from error
