"""A tuning's folder, which lets a killed tuning resume without spending twice. See docs/tuning.md."""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from noiseplan.advice.running.folder import Content, Folder
from noiseplan.advice.tuning.plans import Plans
from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, read_text, write_text
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan, plan_at
from noiseplan.privacy.storage import sealed

_SETUP, _PLAN_FILES = "tuning.json", ("trial.json", "score.json", "final.json")
_CLAIM = ".designing"
"""Says that the plans in a folder with no tuning.json are ours to replace."""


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


class Journal(Folder):
    path: Path
    kind = "tuning"
    remedy = "A tuning in a new folder spends again, so give its budget the earlier runs as spent=."

    @property
    def setup(self) -> _Setup:
        return self._read_either(_SETUP, _Setup, _FirstSetup, version=2)

    @property
    def started(self) -> int:
        """Trials run in order, so any trace of one shows that all before it are spent."""
        numbers = (path.stem.removeprefix("trial-") for path in self.path.glob("trial-*.*"))
        return max([self.setup.started, *map(int, filter(str.isdecimal, numbers))])

    def first_after(self, name: str) -> str | None:
        """Any file could be the trace of a tuning, or the user's own."""
        own = _PLAN_FILES if self.file(_CLAIM).exists() else ()
        return min((each.name for each in self.path.glob("[!.]*") if each.name not in own), default=None)

    def plans(self, arguments: dict[str, Any], design: Callable[[], Plans]) -> Plans:
        """The saved plans, if this tuning has begun, since designing again can give others."""
        if self.is_new(_SETUP):
            plans = design()
            write_text(self.file(_CLAIM), "")
            for name, plan in zip(_PLAN_FILES, plans, strict=True):
                plan.save(self.file(name))
            fingerprints = [plan.fingerprint for plan in plans]
            sealed.write(self.file(_SETUP), _Setup(request=arguments, fingerprints=fingerprints))
            self.file(_CLAIM).unlink()
        self.check_same(self.setup.request, arguments)
        return self._saved_plans

    def check_task(self, task: dict[str, str]) -> None:
        """Until a trial has a score, a mistake in the loss or the records may still be mended."""
        if self.results():
            self.check_same(self.setup.task or task, task)
            self.check_signature("".join(self.setup.fingerprints))

    def results(self) -> list[Result]:
        found = []
        for number in range(1, self.started + 1):
            if (path := self.file(f"trial-{number}.json")).exists():
                found.append(self._read_either(path.name, Result, _FirstResult, trial=number))
                if found[-1].trial != number:
                    raise NoiseplanError(f"{path} holds another trial's score. Restore it, or delete it.")
        return found

    def start(self, number: int, task: dict[str, str]) -> None:
        """Marks a trial as spent, before it trains."""
        self.keep_signature("".join(self.setup.fingerprints))
        self._update(started=number, task=task)
        write_text(self.file(f"trial-{number}.started"), "")

    def take_back(self, number: int) -> None:
        """For a trial that was refused before it released anything."""
        self.file(f"trial-{number}.started").unlink()
        self._update(started=number - 1)

    def finish(self, result: Result) -> None:
        sealed.write(self.file(f"trial-{result.trial}.json"), result)

    def keep(self, tuned: Plan) -> None:
        there = plan_at(path := self.file("tuned.json"))
        if not path.exists() or (there and there.earlier and there.fingerprint == tuned.fingerprint):
            tuned.save(path)

    def whole_plan(self, budget: Budget | None = None) -> Plan:
        """The final plan, carrying every trial and score. The noisy scores tell this tuning from others."""
        plans, arguments = self._saved_plans, self.setup.request
        scores = [result.score for result in self.results() if result.score] or secrets.token_hex()
        name = hashlib.sha256(repr(scores).encode()).hexdigest()[:16]
        earlier = tuple(
            replace(runs_of(getattr(plans, kind).certificate)[0], label=f"tuning {name}, {kind} {number}")
            for number in range(1, arguments["number of trials"] + 1)
            for kind in ("trial", "score")
        )
        try:
            return replace(plans.final, earlier=earlier, budget=budget or Budget(**arguments["budget"]))
        except NoiseplanError as error:
            raise NoiseplanError(
                f"The plans in {self.path} spend more than their budget. Restore what tune wrote."
            ) from error

    @cached_property
    def _saved_plans(self) -> Plans:
        """Loading certifies each plan again, so it is done once."""
        plans = Plans(*(Plan.load(self.file(name)) for name in _PLAN_FILES))
        if [plan.fingerprint for plan in plans] != self.setup.fingerprints:
            raise NoiseplanError(f"A plan in {self.path} was replaced. Restore the one that tune wrote.")
        return plans

    def _update(self, **changes: Any) -> None:
        sealed.write(self.file(_SETUP), self.setup.model_copy(update=changes))

    def _read_either(
        self, name: str, kind: type[Content], first_format: type[Record], **added: int
    ) -> Content:
        """Format 1 has no checksum, and lacks what is `added`."""
        with blame(self.file(name)), suppress(ValidationError):
            return kind(**first_format.model_validate_json(read_text(self.file(name))).model_dump() | added)
        return self.read(name, kind)
