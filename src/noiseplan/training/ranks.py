"""Shares one run among the processes of a torch.distributed group.

All ranks hold one key. Each takes its share of the same batch and adds the same noise to the same total, so
neither the batches nor the noise depend on the number of ranks, and any rank's checkpoint is complete.
Under `fully_shard`, each does that for its own part of the entries: see `sharding/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling.base import Indices, Sampling
from noiseplan.training import host
from noiseplan.training.batches.signature import Signature
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.sharding.shards import reshard, units_of


@dataclass
class Ranks:
    group: Any = None
    rank: int = 0
    count: int = 1
    is_alone: bool = False
    """Whether the run took itself for the only process. A Lightning fit may yet join it to others."""

    def gather(self, own: object) -> list[Any]:
        found: list[Any] = [None] * self.count
        dist.all_gather_object(found, own, group=self.group)
        return found

    def agree(
        self,
        randomness: Randomness,
        plan: Plan,
        records: int,
        parameters: list[Tensor],
        signature: Callable[[], Signature],
        has_layer_rates: bool,
    ) -> None:
        """Turns `randomness` into the first rank's, once all ranks are seen to start the same run."""
        if self.count == 1:
            return
        run = plan.fingerprint, records, [(p.shape, p.dtype) for p in parameters], randomness.secure
        # Rates by layer are measured on the weights, and each rank may have drawn its own adapters.
        advice = has_layer_rates and (plan.learning_rate, [layer.factor for layer in plan.layer_rates])
        offers = self.gather((run, advice, signature(), randomness))
        runs, advices, signatures, keys = zip(*offers, strict=True)
        if any(other != run for other in runs):
            raise NoiseplanError(
                "The ranks differ in their plan, dataset length, parameters or `secure`. Give every rank the "
                "same plan and the whole dataset."
            )
        if not all(map(signatures[0].agrees_with, signatures)):
            raise NoiseplanError(
                "The ranks hold other records, or the same ones in another order, so a record could be used "
                "more often than the plan certifies. Build the dataset alike on every rank: give "
                "random_split a seeded generator, and sort any list of files."
            )
        if any(other != advice for other in advices):
            raise NoiseplanError(
                "The ranks' plans advise different rates, so their weights would drift apart. Design the "
                "plan once, save it, and load that file on every rank."
            )
        vars(randomness).update(vars(keys[0]))  # In place, for the parts of the run that hold it.

    def share(self, batch: Indices, sampling: Sampling) -> Indices:
        if self.is_alone:  # Lightning and Accelerate may start their processes after make_private.
            _check_alone()
        if sampling.size_is_secret:
            return batch[batch % self.count == self.rank]
        return batch[self.rank :: self.count]

    def add_up(self, clipped_sum: Tensor, state: tuple[int, ...]) -> None:
        """In place, over the ranks, which must all be in the same `state`."""
        if self.count == 1:
            return
        own = torch.tensor(state, device=clipped_sum.device)
        states = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(states, own, group=self.group)
        if (torch.stack(states) != own).any():
            raise NoiseplanError(
                "The ranks are at different steps, or resumed different runs, or only some use a GPU or "
                "missed an update. Load the same checkpoint on every rank, and give each the same kind of "
                "device."
            )
        if len(clipped_sum):
            dist.all_reduce(clipped_sum, group=self.group)


class Rehearsed(nn.Module):
    """Marks a design's trial step on public records, which each process takes by itself."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module


def unwrap(model: nn.Module) -> tuple[nn.Module, Ranks]:
    """Takes off a distributed wrapper: it has synchronised the weights, but would average raw gradients."""
    if isinstance(model, Rehearsed):
        return model.module, Ranks()
    if isinstance(model, OptimizedModule) and not units_of(model):
        inner, ranks = unwrap(model._orig_mod)
        return model if inner is model._orig_mod else OptimizedModule(inner, model.dynamo_ctx), ranks
    if units_of(model):
        reshard(model)
        return model, Ranks(None, dist.get_rank(), dist.get_world_size())
    if isinstance(model, nn.DataParallel):
        raise NoiseplanError("DataParallel hides per-record gradients. Use DistributedDataParallel.")
    if isinstance(model, DistributedDataParallel | DifferentiallyPrivateDistributedDataParallel):
        group = getattr(model, "process_group", None)
        return model.module, Ranks(group, dist.get_rank(group), dist.get_world_size(group))
    if not host.current.joins_ranks():
        _check_alone()
    return model, Ranks(is_alone=True)


def _check_alone() -> None:
    if is_one_of_several():
        raise NoiseplanError(
            "Each process would spend the whole budget on a run of its own. Wrap the model in "
            "DistributedDataParallel before make_private. Under Lightning, train with fit, and call "
            "make_private before the Trainer first runs, or in setup()."
        )


def is_one_of_several() -> bool:
    """Whether this process shares a process group with others."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
