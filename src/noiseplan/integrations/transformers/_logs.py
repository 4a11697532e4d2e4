"""Lets only safe keys reach a Trainer's history and callbacks, whatever a subclass adds on the way."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_PUBLIC = {"step", "epoch", "learning_rate", "epsilon"}
_SPEEDS = ("runtime", "samples_per_second", "steps_per_second")
_TRAINERS_OWN = (
    "loss",
    "grad_norm",
    "total_flos",
    "train_loss",
    "train_mem_",
    *(f"train_{x}" for x in _SPEEDS),
)


class SafeLogs:
    """Takes the place of the callback handler's `on_log`, which is the last stop of every entry."""

    def __init__(self, on_log: Callable[..., Any]) -> None:
        self._on_log, self._warned = on_log, set[str]()
        self.evaluated: set[str] = set()
        self._is_silenced, self._screened = False, 0
        """How many entries of the history have passed."""

    def __call__(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **options: Any) -> Any:
        if self._is_silenced:
            self._warn_of(set(logs) - _PUBLIC)
            return control
        self.screen(state)
        return self._on_log(args, state, control, self.safe_part(logs), **options)

    @contextmanager
    def silenced(self, state: Any) -> Iterator[None]:
        """While records are being read, even the number of entries would tell how many there are."""
        entries, self._is_silenced, self.evaluated = len(state.log_history), True, set()
        try:
            yield
        finally:
            del state.log_history[entries:]
            self._is_silenced = False

    def take_over(self, state: Any) -> None:
        """A resumed history may be from a release that let a subclass's keys through."""
        state.log_history[:] = [
            {key: x for key, x in entry.items() if key in _PUBLIC or _is_an_evaluations(key)}
            for entry in state.log_history
        ]
        self._screened = len(state.log_history)

    def allow(self, metrics: Iterable[str] | None, prefix: str) -> None:
        """What the latest pass over evaluation records measured, or None if they were private."""
        self.evaluated = set() if metrics is None else {*metrics, *(f"{prefix}_{x}" for x in _SPEEDS)}

    def screen(self, state: Any) -> None:
        history = state.log_history
        history[self._screened :] = map(self.safe_part, history[self._screened :])
        self._screened = len(history)

    def safe_part(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        safe = {key: value for key, value in logs.items() if key in _PUBLIC or key in self.evaluated}
        self._warn_of({key for key in logs.keys() - safe.keys() if not key.startswith(_TRAINERS_OWN)})
        return safe

    def _warn_of(self, left_out: set[str]) -> None:
        if new := sorted(left_out - self._warned):
            self._warned.update(new)
            warnings.warn(
                f"The logs leave out {', '.join(new)}, which may come from private records with no noise. To "
                "log a metric, return it from compute_metrics on public records.",
                stacklevel=2,
            )


def _is_an_evaluations(key: str) -> bool:
    return key.startswith("eval_") and not key.endswith("num_tokens")
