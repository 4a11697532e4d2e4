"""A progress bar on stderr, in units of simulated runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


class Meter:
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("preparing", total=None)

    def expect(self, work: Sequence[tuple[float, Callable[[], float]]]) -> None:
        """From each simulation's number of runs, and a function that times one of them."""
        if self._bar.disable:
            return
        runs, seconds = sum(count for count, _ in work), sum(count * timed() for count, timed in work)
        self._bar.update(self._task, total=runs)
        duration = f"{max(1, seconds):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        self._bar.console.print(f"Simulating up to {runs:,.0f} runs on public data, in about {duration}.")

    def say(self, words: str) -> None:
        """A log that is no terminal shows no bar, and gets these."""
        if not self._bar.disable:
            self._bar.console.print(words, markup=False, highlight=False, soft_wrap=True)

    def stage(self, name: str, total: float | None = None) -> None:
        self._bar.update(self._task, description=name, total=total)

    def advance(self, runs: float) -> None:
        if not self._bar.disable:
            self._bar.advance(self._task, runs)


@contextmanager
def meter(shown: bool) -> Iterator[Meter]:
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), disable=not shown, transient=True, redirect_stdout=False
    ) as bar:
        yield Meter(bar)
