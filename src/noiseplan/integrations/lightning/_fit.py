"""Hands a plan's batches to a fit, keeps its counts in step with the plan's, and isolates its losses.

`Trainer.fit` ends an epoch after `len(loader)` batches, and must know that length before it starts.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.state import State
from noiseplan.integrations._swapping import swapped
from noiseplan.integrations.lightning._checkpoints import guard_checkpoints
from noiseplan.integrations.lightning._logs import guard_logs, metrics_in
from noiseplan.integrations.lightning._patches import patch
from noiseplan.integrations.lightning._ranks import exchange_check, join_ranks
from noiseplan.training.host import caller_in
from noiseplan.training.loader import PlanLoader
from noiseplan.training.loop import watch
from noiseplan.training.recorder import Recorder

_COUNTERS = "ready", "started", "processed", "completed"


@dataclass(frozen=True)
class Fit:
    trainer: Any
    loader: PlanLoader

    def length(self, steps: range | None) -> int:
        """In physical batches."""
        return len(self._guarded(steps)) * self.loader._parts

    def batches(self, steps: range | None) -> Iterator[Any]:
        steps, recorder = self._guarded(steps), self.loader._recorder
        cursor, plan, parts = self.loader._cursor, self.loader._plan, self.loader._parts
        if cursor.step < steps.stop:
            self._check_settings(len(steps) * parts)
            self._count_from((cursor.step - steps.start) * parts + cursor.part)
        elif cursor.step == plan.steps:
            self.trainer.should_stop = True
        # A training_step seldom expects no rows, and would log a NaN for each spare part.
        with closing(self.loader._draw(steps, keeps_stand_in=True)) as batches:
            for batch in batches:
                if (ticket := recorder.ticket) and ticket.is_last and ticket.step + 1 == plan.steps:
                    self.trainer.should_stop = True
                self._isolate_step(recorder)
                yield batch

    def _guarded(self, steps: range | None) -> range:
        """The loop's steps, once all guards are on. Lightning asks for them before any training hook runs."""
        steps = steps or self._epoch()
        refuse_searches()
        join_ranks(self.trainer, self.loader)
        guard_checkpoints(self.trainer, self.loader._progress)
        guard_logs(self.trainer, self.loader.dataset)
        return steps

    def _epoch(self) -> range:
        """It is longer than an epoch of the plan's if `max_epochs` of those would not reach the end."""
        loader, total, loops = self.loader, self.loader._plan.steps, self.trainer.max_epochs
        least = -(-total // loops) if loops and loops > 0 else 0
        period = loader.loop_steps or max(loader.epoch_steps, least)
        steps = loader._loop(period)
        if loader._cursor.step < total:
            self._reopen_epoch(steps.start // period)
        return steps

    def _check_settings(self, loop_batches: int) -> None:
        trainer, batches = self.trainer, self.loader._plan.steps * self.loader._parts
        if trainer.accumulate_grad_batches != 1:
            raise NoiseplanError(
                "The plan fixes the batch of each step. In place of accumulate_grad_batches, pass "
                "max_physical_batch_size to make_private."
            )
        if trainer.gradient_clip_val:
            warnings.warn(
                "gradient_clip_val is ignored: each record is clipped to the plan's clip. Leave it out.",
                stacklevel=1,
            )
        is_cut_short = 0 <= trainer.max_steps < batches or trainer.num_training_batches < loop_batches
        if is_cut_short and not self.loader._progress.is_open_ended:
            warnings.warn(
                f"Lightning may stop before the end of the plan, which has {batches:,} physical batches. "
                "Leave out max_steps and limit_train_batches, and let any wrapper ask the loader for its "
                "length each time.",
                stacklevel=1,
            )

    def _reopen_epoch(self, epoch: int) -> None:
        """A fit that stopped early has counted its unfinished epoch, and would resume one epoch short."""
        loop = self.trainer.fit_loop
        progress = loop.epoch_progress.current
        if loop._loaded_from_state_dict and (ahead := progress.processed - epoch) > 0:
            for counter in _COUNTERS:
                setattr(progress, counter, max(epoch, getattr(progress, counter) - ahead))

    def _count_from(self, done: int) -> None:
        """After a checkpoint in mid-step, Lightning has counted batches that the loader hands out again."""
        loop = self.trainer.fit_loop
        progress = loop.epoch_loop.batch_progress.current
        if progress.ready != done and (loop.epoch_loop.restarting or not progress.ready):
            progress.ready = progress.started = progress.processed = progress.completed = done
            loop._data_fetcher.fetched = done

    def _isolate_step(self, recorder: Recorder) -> None:
        """Makes the next `training_step` give each record's own loss."""
        strategy, task = self.trainer.strategy, self.trainer.lightning_module
        check = exchange_check(self.trainer)
        if task.automatic_optimization:
            strategy.training_step = partial(_isolated_step, strategy, task, recorder, check)
        elif self.trainer.world_size > 1:  # The step is a hand-written loop.
            patch(strategy, "pre_backward", partial(_before_backward, recorder, check))


def refuse_searches() -> None:
    """A search starts by saving a checkpoint, which it leaves behind if it fails."""
    if caller_in("tuner.lr_finder", "tuner.batch_size_scaling"):
        raise NoiseplanError(
            "lr_find and scale_batch_size take real steps, which spend the budget, and choose by a loss that "
            'has no noise. Use scale_lr="advised" or noiseplan.tune, and max_physical_batch_size.'
        )


def _before_backward(recorder: Recorder, check: Callable[[], None], hook: Any, loss: Any) -> None:
    if recorder.ticket:  # Otherwise the step is over, and the loss is another optimizer's.
        check()
    hook(loss)


def _isolated_step(
    strategy: Any, task: Any, recorder: Recorder, check: Callable[[], None], *args: Any, **kwargs: Any
) -> Any:
    """The step runs on the whole batch, for its logs and metrics. Unless that showed each record's own loss,
    it runs again on each record alone, where it logs nothing and leaves nothing."""
    del strategy.training_step
    # A number that a hook took from the batch would still be there the second time.
    may_repeat, state = not recorder.has_escaped, State(task)
    output = strategy.training_step(*args, **kwargs)
    check()
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if loss is None or not may_repeat or recorder.knows_each_record(loss):
        return output

    def own_loss(*args: Any, **kwargs: Any) -> Any:
        found = strategy.training_step(*args, **kwargs)
        return found["loss"] if isinstance(found, Mapping) else found

    changes = state.restore()
    with watch.lifted():
        totals = [name for name, x in vars(task).items() if _is_a_total(x, recorder)]
    with _silenced(task, totals):
        loss = recorder.afresh(own_loss, args, kwargs, task)
    for change in changes:
        change.redo()
    with watch.lifted():
        if totals and loss.isnan():
            raise NoiseplanError(
                f"The loss is NaN without {' and '.join(totals)}, which the module computed from whole "
                "batches. Clipping cannot bound a loss that uses such a value. If it is only logged, keep "
                "its .item()."
            )
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


def _is_a_total(value: Any, recorder: Recorder) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim and recorder.marks.is_of_a_batch(value)


def _silenced(task: Any, totals: list[str]) -> AbstractContextManager[None]:
    """The module's logs, its torchmetrics and its running totals have seen the batch already."""

    def ignore(*_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(())

    changes: list[Any] = [(vars(task), name, np.float64("nan")) for name in totals]
    changes += [(vars(task), name, ignore) for name in ("log", "log_dict")]
    changes += [(vars(metric), name, ignore) for metric in metrics_in(task) for name in ("forward", "update")]
    return swapped(changes)
