"""Lets only safe keys reach Lightning's loggers, progress bar, callbacks and schedulers in a private fit."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from noiseplan.errors import NoiseplanError

_PUBLIC = re.compile(r"epoch|step|epsilon|hp_metric|learning_rate|lr|lr-.+")
"""The last is LearningRateMonitor's."""
_EVALUATED = re.compile(r"(val|valid|validation|eval|test)([_/. -].*)?", re.IGNORECASE)


def guard_logs(trainer: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    if "log" in vars(loop._results):
        return
    guard = _Guard(trainer)
    for results in (loop._results, loop.val_loop._results):
        results.log = partial(guard.log, results.log)
    for logger in trainer.loggers:  # A module or a callback may write to these directly.
        own = getattr(logger.log_metrics, "args", [logger.log_metrics])[0]
        logger.log_metrics = partial(guard.write, own)


@dataclass
class _Guard:
    trainer: Any
    evaluated: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)

    def log(self, keep: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any) -> None:
        """What a module keeps from `training_step` can be logged from any hook, so the name counts too."""
        is_measured = hook == "validation_step" and "train" not in name.lower()
        is_named = hook != "training_step" and "train_batch" not in hook and _EVALUATED.fullmatch(name)
        if is_measured or is_named or _PUBLIC.fullmatch(name):
            self.evaluated.update(_spellings(name))
            keep(hook, name, *args, **kwargs)
        else:
            self._drop(name)

    def write(self, write: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.trainer.state.fn == "fit":
            for name in (unsafe := [name for name in metrics if not self._is_safe(name)]):
                self._drop(name)
            metrics = {name: value for name, value in metrics.items() if name not in unsafe}
        if metrics:
            write(metrics, step)

    def _is_safe(self, name: str) -> bool:
        is_named = not self.trainer.training and _EVALUATED.fullmatch(name)
        return bool(
            is_named or _PUBLIC.fullmatch(name) or name.split("/dataloader_idx_")[0] in self.evaluated
        )

    def _drop(self, name: str) -> None:
        if name in self.dropped:
            return
        remedy = "Log on public records in validation_step, or from a later hook under a name like val_loss."
        readers = [*self.trainer.callbacks, *self.trainer.lr_scheduler_configs]
        is_monitored = {getattr(reader, "monitor", None) for reader in readers} & _spellings(name)
        if is_monitored and name not in self.evaluated:
            raise NoiseplanError(
                f"A callback or a scheduler monitors {name!r}, which may come from private records and has "
                f"no noise. {remedy}"
            )
        self.dropped.add(name)
        warnings.warn(
            f"{name!r} is not logged: it may come from private records, and has no noise. {remedy}",
            stacklevel=1,
        )


def _spellings(name: str) -> set[str]:
    return {name, f"{name}_step", f"{name}_epoch"}
