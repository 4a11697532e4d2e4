"""Makes one run of those that the processes of a fit each began before Lightning connected them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.lightning.strategies import check_strategy, take_off_ddp
from noiseplan.training.ranks import Ranks
from noiseplan.training.recorder import Recorder
from noiseplan.training.state.saving import RunState


@dataclass(frozen=True)
class Joiner:
    ranks: Ranks
    run: RunState
    recorder: Recorder
    agree: Callable[[Ranks], None]

    def __call__(self, trainer: Any, pace: object) -> bool:
        """Returns whether the ranks changed. Lightning's meet at every batch, so `pace` must be equal."""
        strategy, was_alone = trainer.strategy, self.ranks.is_alone
        check_strategy(strategy)
        is_new_fit = take_off_ddp(strategy)
        if trainer.world_size == 1 or not (was_alone or is_new_fit):
            return False
        world = Ranks(None, dist.get_rank(), dist.get_world_size())
        self._check_in_step(world, pace)
        if was_alone:
            self.agree(world)
            self._follow_first_rank(strategy)
            self.recorder.rank = world.rank
            vars(self.ranks).update(vars(world))  # Last, so that a run that was refused stays refused.
        return was_alone

    def _check_in_step(self, world: Ranks, pace: object) -> None:
        cursor, progress = self.run.cursor, self.run.progress
        start, end = progress.attempts[progress.attempt]
        is_apart = self.ranks.count != world.count and (not self.ranks.is_alone or end > start or cursor.part)
        states = world.gather((is_apart, cursor.step, cursor.part, self.run.resumed_from, pace))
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

    def _follow_first_rank(self, strategy: Any) -> None:
        cursor, progress, randomness = self.run.cursor, self.run.progress, self.run.noise.randomness
        self.recorder.expect(None)  # The script may have looked at a batch.
        progress.rename(randomness.attempt)
        progress.is_seeded |= randomness.is_seeded
        assignment = strategy.broadcast(cursor.sampler.assignment)  # It may be a checkpoint's.
        cursor.restore(Sampler(progress.plan, cursor.sampler.records, randomness, assignment), cursor.step)
        # DDP has missed a model that was built in configure_optimizers, or that is no submodule.
        with torch.no_grad():
            for tensor in chain(self.recorder.model.parameters(), self.recorder.model.buffers()):
                dist.broadcast(first := tensor.detach().to(strategy.root_device).contiguous(), 0)
                tensor.copy_(first)
