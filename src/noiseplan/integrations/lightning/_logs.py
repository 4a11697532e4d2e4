"""Lets only safe keys reach Lightning's loggers, progress bar, callbacks and schedulers in a private fit."""

import re
import warnings
import weakref
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.lightning._patches import patch, patcher_of
from noiseplan.training.batches.overlap import Overlap

_PUBLIC = re.compile(r"epoch|step|epsilon|hp_metric|learning_rate|lr|lr-.+")
"""The last is LearningRateMonitor's."""
_EVALUATED = re.compile(r"(.*[\W_])?(val|valid|validation|eval|test)([\W_].*)?", re.IGNORECASE)
_TRAINED = re.compile(r"(^|[\W_])train", re.IGNORECASE)
_REMEDY = "Log on public records in validation_step, or from a later hook under a name like val_loss."


def guard_logs(trainer: Any, dataset: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    guard = patcher_of(loop._results.log)
    if guard is None or guard.dataset is not dataset:
        guard = _Guard(trainer, dataset)
        for results in (loop._results, loop.val_loop._results):
            patch(results, "log", guard.log)
        for logger in trainer.loggers:  # A module or a callback may write to these directly.
            patch(logger, "log_metrics", guard.write)
        for evaluation in (loop.val_loop, trainer.validate_loop, trainer.test_loop):
            patch(evaluation, "run", partial(guard.evaluate, evaluation))
    guard.validates_on_private_records()


class _Guard:
    def __init__(self, trainer: Any, dataset: Any) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)  # A logger outlives its trainer.
        self.dataset, self._overlap = dataset, Overlap(dataset)
        self._kept: dict[bool, set[str]] = {True: set(), False: set()}
        """By whether they were logged while training."""
        self._dropped: set[str] = set()
        self._checked: tuple[Any, bool] = None, False
        """The latest loaders of an evaluation, and whether they hold the private records."""
        self._untouched = {id(x): _stamp(x) for x in metrics_in(trainer.lightning_module)}
        """Each torchmetric as it was when no private record was in it."""

    def validates_on_private_records(self) -> bool:
        """Lightning may set up its validation only when that is first due."""
        is_private = self._is_private(self._trainer().fit_loop.epoch_loop.val_loop)
        if is_private and any(not _PUBLIC.fullmatch(name) for name in self._monitored()):
            raise NoiseplanError(
                "The validation records are the private ones, and a callback or a scheduler would choose by "
                "a metric with no noise. Validate on public records."
            )
        return is_private

    def evaluate(self, loop: Any, run: Callable[[], Any]) -> Any:
        """A torchmetric that training has touched would count private records, so it starts afresh."""
        metrics = metrics_in(self._trainer().lightning_module)
        used = [x for x in metrics if x.update_count and self._untouched.get(id(x)) != _stamp(x)]
        states = [({name: copy(part) for name, part in x.metric_state.items()}, x.update_count) for x in used]
        for metric in used:
            metric.reset()
        try:
            result = run()
            self._is_private(loop)  # For the warning, in a later `validate` or `test`.
            return result
        finally:
            self._untouched = {id(x): _stamp(x) for x in metrics}
            for metric, (state, count) in zip(used, states, strict=True):
                if not metric.update_count:
                    vars(metric).update(state, _update_count=count, _computed=None)

    def _is_private(self, loop: Any) -> bool:
        if (loaders := loop._combined_loader) is not None and loaders is not self._checked[0]:
            found = [self._overlap.warn_of(getattr(each, "dataset", None)) for each in loaders.flattened]
            self._checked = loaders, any(found)
        return loaders is not None and self._checked[1]

    def log(self, keep: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any) -> None:
        if _PUBLIC.fullmatch(name) or self._is_of_validation(hook, name):
            self._kept[self._trainer().training].update(_spellings(name))
            if self._trainer().training and _PUBLIC.fullmatch(name):
                kwargs["sync_dist_fn"] = None  # All ranks have the same, and may not communicate in a step.
            keep(hook, name, *args, **kwargs)
        elif _spellings(name) & self._monitored() and name not in self._kept[False]:
            raise NoiseplanError(
                f"A callback or a scheduler monitors {name!r}, which may come from private records and has "
                f"no noise. {_REMEDY}"
            )
        else:
            self._drop(name)

    def write(self, write: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        trainer = self._trainer()
        if trainer and trainer.state.fn == "fit" and trainer.state.status == "running":
            is_safe = partial(self._may_write, trainer.training)
            for name in (name for name in metrics if not is_safe(name)):
                self._drop(name)
            metrics = {name: value for name, value in metrics.items() if is_safe(name)}
            # How often a training hook writes could follow the batch, so a bare position is no entry.
            if not metrics.keys() - {"epoch", "step"}:
                return
        write(metrics, step)

    def _is_of_validation(self, hook: str, name: str) -> bool:
        """What a module keeps from `training_step` can be logged from any hook, so the name counts too."""
        if _TRAINED.search(name) or self.validates_on_private_records():
            return False
        if hook == "validation_step" or ("validation" in hook and _spellings(name) & self._monitored()):
            return True
        return ("validation" in hook or hook == "on_train_epoch_end") and bool(_EVALUATED.fullmatch(name))

    def _may_write(self, is_training: bool, name: str) -> bool:
        is_kept = name.split("/dataloader_idx_")[0] in self._kept[is_training]
        is_named = not is_training and self._is_of_validation("on_validation_end", name)
        rates = [config.name for config in self._trainer().lr_scheduler_configs if config.name]
        is_a_rate = any(re.fullmatch(rf"{re.escape(rate)}([/-].+)?", name) for rate in rates)
        return is_kept or is_named or is_a_rate or bool(_PUBLIC.fullmatch(name))

    def _monitored(self) -> set[str]:
        readers = [*self._trainer().callbacks, *self._trainer().lr_scheduler_configs]
        return {name for reader in readers if isinstance(name := getattr(reader, "monitor", None), str)}

    def _drop(self, name: str) -> None:
        if name not in self._dropped:
            self._dropped.add(name)
            words = f"{name!r} is not logged: it may come from private records, and has no noise. {_REMEDY}"
            warnings.warn(words, stacklevel=1)


def metrics_in(task: Any) -> list[Any]:
    """The module's torchmetrics, found without importing that package."""
    return [x for x in task.modules() if "torchmetrics.metric" in (c.__module__ for c in type(x).__mro__)]


def _spellings(name: str) -> set[str]:
    return {name, f"{name}_step", f"{name}_epoch"}


def _stamp(metric: Any) -> tuple[int, ...]:
    """An update changes the count, and a reset changes the tensors."""
    return metric.update_count, *map(id, metric.metric_state.values())
