"""Counts every step that a run releases, across checkpoints, crashes and restarts. All loops share it."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder, read_text
from noiseplan.privacy import checks
from noiseplan.privacy.accounting import bounds
from noiseplan.privacy.attempts import Attempt, repeated_steps, run_of
from noiseplan.privacy.certificate import Certificate, certify_runs, runs_of
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.storage import marks, sealed
from noiseplan.privacy.storage.marks import Mark

TRAVELLING_MARKS = ".noiseplan"
BEFORE_MARKS = "earlier"
"""Names the steps of a checkpoint from a release that kept no marks."""
SIZES_SHOWN = "sizes-shown"
"""Names an attempt of no steps. So checkpoints and marks carry the fact that batch sizes were released."""
ASSUMED = "assumed"
"""Starts the name of steps that may have followed a checkpoint whose mark is missing."""


class Progress:
    """`attempt` is a fresh random name, which all ranks share. A run goes by its first attempt's name."""

    def __init__(self, plan: Plan, attempt: str, *, is_seeded: bool = False) -> None:
        self.plan, self.run, self.attempt, self.is_seeded = plan, attempt, attempt, is_seeded
        self.attempts, self._has_warned = {attempt: Attempt(0, 0)}, False
        self._folders = [marks.folder_of(plan.fingerprint)]
        self._marked: list[Path] | None = None
        """The marks that are kept up to date. A run that was never saved cannot be replayed, and has none."""
        self._is_resumed = False
        self.is_open_ended = False
        """Whether the plan's length is only a limit, which no figure for the user may rest on."""
        self.may_show_sizes = False
        """Whether it looks so far as if such a run releases the sizes of its Poisson batches."""

    @property
    def shows_sizes(self) -> bool:
        return self.may_show_sizes or SIZES_SHOWN in self.attempts

    def note_shown_sizes(self) -> None:
        self.attempts[SIZES_SHOWN] = Attempt(0, 0)
        for path in self._marked or []:
            self._write(path, {})

    @property
    def is_finished(self) -> bool:
        return self.attempts[self.attempt].end == self.plan.steps

    def rename(self, attempt: str) -> None:
        """Makes this attempt, which has released nothing yet, one with another rank's."""
        if attempt != self.attempt:
            self.attempts[attempt] = self.attempts.pop(self.attempt)
            self.run = attempt if self.run == self.attempt else self.run
            self.attempt, self._marked = attempt, None

    def travel_with(self, folder: str | Path) -> None:
        """Keeps a copy of the mark beside the checkpoints, for a resume on another machine."""
        if (own := Path(folder, TRAVELLING_MARKS).absolute()) not in self._folders:
            self._folders.append(own)
            if self._marked is not None:
                self.start_marking()

    def start_marking(self) -> None:
        """Call it before a checkpoint is saved. Where no mark can be made, a resume will assume the worst."""
        marked, failure = [], None
        for path in filter(Path.is_file, self._paths()) if self.is_finished else self._paths():
            try:
                self._write(path, {})
                marked.append(path)
            except NoiseplanError as error:
                if path.is_file():  # Left behind, it would pass for the truth.
                    raise
                failure = error
        if failure and not marked and self._marked is None:
            warnings.warn(
                f"{failure} So this run's progress is not recorded, and a resume will count all its later "
                f"steps as taken. Set {marks.HOME} to a folder that lasts and can be written.",
                stacklevel=3,
            )
        self._marked = marked

    def reach(self, steps: int) -> None:
        """Call it before anything is released of the last of so many steps. If it fails, release nothing."""
        if self._is_resumed and self._marked is None:
            self.start_marking()
        further = {self.attempt: self.attempts[self.attempt]._replace(end=steps)}
        for path in self._marked or []:
            self._write(path, further)
        self.attempts |= further
        if self.is_finished and len(self.attempts) == 1:  # A missing mark means the same as this one.
            for path in set(self._marked or []) & set(self._paths()[1:]):
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()

    def found(
        self, run: str, known: Mapping[str, Attempt], saver: str | None, lag: int = 0
    ) -> dict[str, Attempt]:
        """All the attempts of a run, given those in a checkpoint that was saved at the end of `saver`'s.

        `saver` is None if there is no mark to look for. `lag` is how far the mark may be behind.
        """
        if saver == self.attempt:
            return self.attempts
        marked = self._read(run)
        if saver and (saver not in marked or marked[saver].end < known[saver].end - lag):
            marked |= self.assumed(run, saver, known[saver].end)
        return _merged(known, marked)

    def assumed(self, run: str, saver: str, step: int) -> dict[str, Attempt]:
        """What an attempt that left no mark here may have gone on to."""
        name = f"{ASSUMED}-{run[:8]}-{saver[:8]}-{step}"
        if not (stated := self._stated_end(name)).is_file():
            with suppress(NoiseplanError):
                make_folder(stated.parent)
            missing = f"{self._paths(run)[0]} should record how far this run went after this checkpoint"
            later = f"For later runs, set {marks.HOME} to a lasting folder that all your machines share."
            if self.is_open_ended:
                raise NoiseplanError(
                    f"{missing}, and is missing or out of date. The run has no end to assume. Write the last "
                    f"step that it took ({step} if it stopped here) in {stated}, and load it again. {later}"
                )
            warnings.warn(
                f"{missing}, and is missing or out of date, so the run counts as having gone on to its end. "
                f"If you know the last step that it took, write that number in {stated}, at any time. "
                f"{later}",
                stacklevel=4,
            )
        worst = {name: Attempt(step, self.plan.steps)}
        [settled] = self._settled(worst)  # Refuses a number that cannot be right.
        # Under a name that is not ASSUMED, the number travels with later checkpoints.
        return {f"stated-{name}": settled} if self.is_open_ended else worst

    def resume(self, run: str, found: Mapping[str, Attempt], step: int) -> None:
        """Makes this attempt, which has released nothing yet, go on from `step` of that run."""
        if found is self.attempts:
            return
        self.run, self.attempts = run, {**found, self.attempt: Attempt(step, step)}
        self._marked, self._is_resumed = None, True  # Merely loading a checkpoint writes nothing.
        attempts = self.all_attempts()
        if (reached := max(end for _, end in attempts)) > step and not self._has_warned:
            self._has_warned = True
            price = ""
            if not self.is_open_ended:
                total = self._certificate([*attempts, Attempt(step, self.plan.steps)], None)
                planned = amount(self.plan.certificate)
                price = f": going on to the end spends {amount(total)}, where the plan says {planned}"
            warnings.warn(
                f"This state is of step {step:,}, and its run counts as having reached step {reached:,}. "
                f"Steps that are taken again are charged again{price}. Use a later checkpoint if you can.",
                stacklevel=3,
            )

    def all_attempts(self) -> list[Attempt]:
        """With those that other processes have made since."""
        for path in self._marked or []:
            self._learn_from(path)
        return self._settled(self.attempts)

    def certificate(self, delta: float | None = None) -> Certificate:
        """For the plan's earlier runs, its selection, and every step that was taken."""
        spent = self._certificate(self.all_attempts(), delta)
        return _with_seen_batches(spent) if self.shows_sizes and runs_of(spent) else spent

    def epsilon(self, delta: float | None) -> float:
        if (epsilon := self.certificate(delta).epsilon) is None:
            raise NoiseplanError("This plan's budget is in rho and has no delta. Call epsilon_spent(delta).")
        return epsilon

    def _certificate(self, attempts: list[Attempt], delta: float | None) -> Certificate:
        plan, whole = self.plan, self.plan.certificate
        delta = plan.delta if delta is None else checks.delta(delta)
        reached, is_within = max(end for _, end in attempts), not repeated_steps(attempts)
        if is_within and (reached, delta) == (plan.steps, plan.delta):
            return whole
        if not reached and not plan.earlier:
            rho = plan.budget.selection_rho
            epsilon = delta and (bounds.zcdp_epsilon(rho, delta) if rho else 0.0)
            return Certificate(epsilon, delta, whole.rho and rho, "zcdp", whole.adjacency, whole.assumptions)
        *earlier, planned = runs_of(whole)
        spent = certify_runs([*earlier, run_of(planned, attempts)], delta)
        # Both are upper bounds, and a numerical one for part of the run can be the looser.
        is_looser = is_within and delta == plan.delta and (spent.epsilon or 0) > (whole.epsilon or 0)
        return whole if is_looser else spent

    def _paths(self, run: str | None = None) -> list[Path]:
        return [folder / f"{run or self.run}.json" for folder in self._folders]

    def _learn_from(self, path: Path) -> None:
        with suppress(NoiseplanError):  # This process knows what the file held when it was last intact.
            self.attempts = _merged(self.attempts, sealed.read(Mark, path).attempts)

    def _write(self, path: Path, further: dict[str, Attempt]) -> None:
        self._learn_from(path)
        if not os.path.isdir(path.parent):  # This runs at every step, and make_folder writes a trial file.
            make_folder(path.parent)
        sealed.write(path, Mark(attempts=self.attempts | further))

    def _read(self, run: str) -> dict[str, Attempt]:
        """A damaged mark is refused unless its copy is intact."""
        intact, failure = [], None
        for path in filter(Path.is_file, self._paths(run)):
            try:
                with blame(path):
                    intact.append(sealed.read(Mark, path).attempts)
            except NoiseplanError as error:
                failure = error
        if failure and not intact:
            raise NoiseplanError(
                f"{failure} It records how far this run went. Restore it, or delete it to count all the "
                "steps after this checkpoint as taken once already."
            )
        return _merged(*intact)

    def _stated_end(self, name: str) -> Path:
        return self._folders[0] / f"{name}.txt"

    def _settled(self, attempts: Mapping[str, Attempt]) -> list[Attempt]:
        """What the user states of an attempt takes the place of what was assumed."""
        found = []
        for name, (start, end) in attempts.items():
            if name.startswith(ASSUMED) and (file := self._stated_end(name)).is_file():
                with blame(file):
                    if not (text := read_text(file).strip()).isdecimal() or not start <= int(text) <= end:
                        raise NoiseplanError(f"It must hold one whole number from {start} to {end}.")
                end = int(text)
            found.append(Attempt(start, end))
        return found


def _merged(*lists: Mapping[str, Attempt]) -> dict[str, Attempt]:
    """The widest account of each attempt."""
    found: dict[str, Attempt] = {}
    for name, (start, end) in (item for each in lists for item in each.items()):
        before = found.get(name, Attempt(start, end))
        found[name] = Attempt(min(start, before.start), max(end, before.end))
    return found


def _with_seen_batches(spent: Certificate) -> Certificate:
    """Of an open-ended run, whose noise is uniform. It only states its numbers, so nothing composes it."""
    [run] = runs_of(spent)
    assert spent.delta
    epsilon = bounds.seen_batches_epsilon(run.sigmas.min(), run.rate, len(run.sigmas), spent.delta)
    draw = f"Each record joins each batch independently, with probability {run.rate:.6g}, and not in secret."
    return replace(spent, epsilon=epsilon, bound="gaussian", assumptions=(draw, *spent.assumptions[1:]))


def amount(certificate: Certificate) -> str:
    return (
        f"rho {certificate.rho:.4g}" if certificate.epsilon is None else f"epsilon {certificate.epsilon:.4g}"
    )
