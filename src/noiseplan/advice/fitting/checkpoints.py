"""Saves a run in its folder as often as that is cheap, and goes on from there."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from noiseplan.advice.running.folder import STARTED, STATE, Folder
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.attempts import repeated_steps, run_beyond
from noiseplan.privacy.calibration import own_budget
from noiseplan.privacy.certificate import certify_runs, runs_of
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent.progress import amount
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.state.checkpoint import checksum, save_state

TIME_SAVING = 0.1
"""The part of the run's time that may go to saving. Steps after the last save are charged again."""


@contextmanager
def checkpoints(folder: Folder, recipe: Recipe, optimizer: PlanOptimizer) -> Iterator[Callable[[], None]]:
    """Loads the folder's run, and gives a function to call after each step. It also saves on any way out."""
    if folder.path is None:
        yield lambda: None
        return
    saver = _Saver(folder.path / STATE, recipe, optimizer)
    optimizer.progress.travel_with(folder.path)
    if folder.is_new(STATE):
        saver.save()  # From now on, each step leaves its mark.
        write_text(folder.path / STARTED, "")
    else:
        saver.load()
    try:
        yield saver.save_if_due
    finally:
        if not optimizer._failed_steps:  # If it stopped inside a release, its state is not whole.
            saver.save()
    optimizer.save_statement(folder.path)


class _Saver:
    def __init__(self, file: Path, recipe: Recipe, optimizer: PlanOptimizer) -> None:
        self._file, self._optimizer, self._scheduler, self._due = file, optimizer, recipe.scheduler, 0.0
        self._weights = [each.detach() for each in (*trained_by(recipe.optimizer), *recipe.model.buffers())]

    def load(self) -> None:
        try:
            state = torch.load(self._file, "cpu", weights_only=True)
            if state.pop("checksum") != checksum(state):
                raise ValueError("its checksum does not match")
        except Exception as error:  # Damage can make torch raise nearly anything.
            raise NoiseplanError(
                f"{self._file} is damaged. Restore it: a new start would spend the budget twice."
            ) from error
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        for own, saved in zip(self._weights, state["weights"], strict=True):
            own.copy_(saved)

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        optimizer, scheduler = self._optimizer.state_dict(), self._scheduler and self._scheduler.state_dict()
        state = {"weights": self._weights, "optimizer": optimizer, "scheduler": scheduler}
        start = time.monotonic()
        try:
            save_state(state | {"checksum": checksum(state)}, self._file, secret=True)
        except OSError as error:
            raise NoiseplanError(
                f"Cannot write {self._file}: {error.strerror}. Make room, and resume."
            ) from error
        self._due = start + (time.monotonic() - start) / TIME_SAVING


def with_repeats(plan: Plan, optimizer: PlanOptimizer, name: str) -> Plan:
    """The plan, carrying any steps that a crash made the run take twice. `name` tells this run apart."""
    attempts = optimizer.progress.all_attempts()
    if not repeated_steps(attempts):
        return plan
    beyond = replace(run_beyond(runs_of(plan.certificate)[-1], attempts), label=f"repeated steps {name}")
    total = certify_runs([beyond, *runs_of(plan.certificate)], plan.delta)
    warnings.warn(
        f"{repeated_steps(attempts):,} steps were repeated after a crash. With them, the plan is certified "
        f"at {amount(total)}, and not at {amount(plan.certificate)}.",
        stacklevel=4,
    )
    return replace(plan, earlier=(*plan.earlier, beyond), budget=own_budget(plan.budget, total))
