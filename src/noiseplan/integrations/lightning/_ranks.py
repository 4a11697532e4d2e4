"""Knows which of Lightning's strategies can run a plan, and makes one run of their processes."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.loader import PlanLoader
from noiseplan.training.ranks import Ranks

_DDP_OPTIONS = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "init_sync",
    "static_graph",
}
"""These leave nothing in the model once the wrapper is off."""
COPIED = (
    "A spawn, fork or notebook strategy trains copies of the run, and this process would never learn what "
    'they spent. Run a script with strategy="ddp", or use one device and no strategy.'
)


def check_strategy(strategy: Any) -> None:
    kind = type(strategy)
    if any(base.__name__ == "SingleDeviceStrategy" for base in kind.__mro__):
        return
    if kind.__name__ != "DDPStrategy":  # DeepSpeed's and XLA's are subclasses.
        raise NoiseplanError(
            f"{kind.__name__} may shard the weights, or handle gradients before they are clipped. Use "
            'strategy="ddp", or one device and no strategy.'
        )
    if strategy._start_method != "popen":
        raise NoiseplanError(COPIED)
    others = sorted(strategy._ddp_kwargs.keys() - _DDP_OPTIONS)
    if others := others + ["model_averaging_period"] * bool(strategy._model_averaging_period):
        raise NoiseplanError(
            f"The run sums its own clipped gradients, and cannot follow DDPStrategy's {others[0]}. "
            "Leave it out."
        )


def join_ranks(trainer: Any, loader: PlanLoader) -> None:
    """Makes one run of those that the processes each began before Lightning connected them."""
    strategy, ranks = trainer.strategy, loader._ranks
    check_strategy(strategy)
    if is_new_fit := isinstance(strategy.model, DistributedDataParallel):
        # It would wait for gradients that never come, and for passes that only some ranks repeat.
        strategy.model._remove_autograd_hooks()
        strategy.model = strategy.model.module
    if trainer.world_size == 1 or not (ranks.is_alone or is_new_fit):
        return
    world = Ranks(None, dist.get_rank(), dist.get_world_size())
    _check_in_step(loader, world)
    if ranks.is_alone:
        loader._agree(world)
        _follow_first_rank(loader, strategy)
        loader._recorder.rank = world.rank
        vars(ranks).update(vars(world))  # Last, so that a run that was refused stays refused.
        loader._recut()


def _check_in_step(loader: PlanLoader, world: Ranks) -> None:
    run, ranks = loader._run, loader._ranks
    start, end = run.progress.attempts[run.progress.attempt]
    is_apart = ranks.count != world.count and (not ranks.is_alone or end > start or run.cursor.part)
    pace = loader._max_rows, loader.loop_steps  # Lightning's ranks meet at every batch.
    states = world.gather((is_apart, run.cursor.step, run.cursor.part, run.resumed_from, pace))
    if any(is_apart for is_apart, *_ in states):
        raise NoiseplanError(
            "This run began without some of the fit's processes, which have runs of their own. To change "
            "the number of devices, save a checkpoint, and resume from it in a new script."
        )
    if any(state != states[0] for state in states):
        raise NoiseplanError(
            "The ranks resumed different runs, or cut their batches differently. Give every rank the "
            "same checkpoint and max_physical_batch_size."
        )


def _follow_first_rank(loader: PlanLoader, strategy: Any) -> None:
    run, recorder = loader._run, loader._recorder
    cursor, progress, randomness = run.cursor, run.progress, run.noise.randomness
    recorder.expect(None)  # The script may have looked at a batch.
    progress.rename(randomness.attempt)
    progress.is_seeded |= randomness.is_seeded
    assignment = strategy.broadcast(cursor.sampler.assignment)  # It may be a checkpoint's.
    cursor.restore(Sampler(progress.plan, cursor.sampler.records, randomness, assignment), cursor.step)
    # DDP has missed a model that was built in configure_optimizers, or that is no submodule.
    with torch.no_grad():
        for tensor in chain(recorder.model.parameters(), recorder.model.buffers()):
            dist.broadcast(first := tensor.detach().to(strategy.root_device).contiguous(), 0)
            tensor.copy_(first)


def exchange_check(trainer: Any) -> Callable[[], None]:
    """Refuses if the ranks have communicated since this call. What arrives would pass for a record's own."""
    count = dist.group.WORLD._get_sequence_number_for_group if trainer.world_size > 1 else int  # type: ignore[union-attr]
    before = count()

    def check() -> None:
        if count() != before:
            raise NoiseplanError(
                "The ranks communicated between taking a batch and its loss, as all_gather or a "
                "torchmetric's compute() does. Clipping cannot bound a loss that may use another rank's "
                "records. Move that to on_train_batch_end."
            )

    return check
