"""A recipe's model, loss and public records, in the one form that a simulation takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import StackDataset, default_collate

from noiseplan.descriptions.parts import Parts
from noiseplan.errors import NoiseplanError, explained
from noiseplan.gradients.losses import token_loss
from noiseplan.simulate import batches
from noiseplan.simulate.batch_forms import Split, own_loss
from noiseplan.simulate.batches import Batch, Collated, Read, collate, is_indexable, take
from noiseplan.simulate.network.collating import Collating, collated_loss
from noiseplan.simulate.network.functional import Loss, naming_failures, shared_network
from noiseplan.simulate.network.kernels import full_precision
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.rehearsal import TRIAL_RECORDS, split_that_runs
from noiseplan.training.batches.collation import Collate, Collator

PADDING_TOLERANCE = 1e-5
"""The share by which rounding may change a padded record's loss."""


class Feed(NamedTuple):
    model: nn.Module
    loss: Loss
    records: Any
    """What `collate` reads."""
    equivalents: tuple[Loss, ...] = ()
    """What a model's own loss may amount to. These show their logits, for a temperature and a curvature."""


@dataclass(frozen=True)
class Reader:
    """Makes batches as training does, and parts them into inputs and targets."""

    record: Callable[[int], Any]
    collate_fn: Collate | None
    device: torch.device
    split: Split = lambda batch: batch

    def __call__(self, rows: list[int]) -> Batch:
        # A collator may draw, to mask tokens. The reverse sweep must see what the run saw.
        with seeded(torch.device("cpu"), sum(rows)):
            records = [self.record(row) for row in rows]
            with explained(
                "collate_fn fails on public records: {}" if self.collate_fn else batches.UNSTACKABLE
            ):
                batch = (self.collate_fn or _stacked)(records)
        return self.split(self._placed(batch))

    def record_bytes(self, rows: list[int]) -> int:
        return sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(self(rows))) // len(rows)

    def _placed(self, part: Any) -> Any:
        if isinstance(part, Mapping):  # A tokenizer's batch is no dict.
            return {key: self._placed(value) for key, value in part.items() if value is not None}
        if hasattr(part, "to"):
            return (part.detach() if isinstance(part, Tensor) else part).to(self.device)
        if isinstance(part, tuple | list):
            return tree_map(self._placed, part, is_leaf=lambda inner: inner is not part)
        return part


def is_plain(loss: Loss, records: Any, collate_fn: Collate | None) -> bool:
    """Whether the records are pairs that need only be stacked."""
    if collate_fn or loss is own_loss:
        return False
    first = records[0]
    return not (isinstance(first, Mapping) or (isinstance(first, tuple | list) and len(first) > 2))


def reader_of(parts: Parts, records: Any, collate_fn: Collate | None) -> Read:
    """Gives the batch that the user's own model and loss take."""
    device = parts.trained[0].device
    if is_plain(parts.loss, records, collate_fn):
        return partial(collate, records, device=device)
    read = Reader(records.__getitem__, collate_fn, device)
    with seeded(device, 0), naming_failures(), torch.no_grad():
        return replace(read, split=split_that_runs(parts.model, parts.loss, read([0, 1])))


def feed_of(parts: Parts, records: Any, collate_fn: Collate | None) -> Feed:
    read, loss = reader_of(parts, records, collate_fn), parts.loss
    if not isinstance(read, Reader):
        return Feed(parts.model, loss, records)
    count, alone = len(records), _as_in_training(read, parts.model)
    equivalents: tuple[Loss, ...] = (token_loss, partial(token_loss, shift=True)) if loss is own_loss else ()
    has_rows = all(_has_rows(read(list(range(size))), size) for size in (2, 3))
    if has_rows and (not collate_fn or _rows_are_records(parts, count, read, alone)):
        return Feed(parts.model, loss, Collated(count, read, read.record_bytes), equivalents)
    model = Collating(parts.model, replace(read, record=cache(read.record)), alone)
    numbers = Collated(count, lambda rows: (torch.tensor(rows), ()), read.record_bytes)
    return Feed(model, collated_loss(loss), numbers, tuple(map(collated_loss, equivalents)))


def unlabelled(model: nn.Module, inputs: Any, collate_fn: Collate | None = None) -> Feed:
    """Inputs as records whose targets nothing reads. A `collate_fn` for dicts can pad those too."""
    if not isinstance(inputs[0], Mapping):
        return Feed(model, own_loss, StackDataset(inputs, range(len(inputs))))  # type: ignore[arg-type]
    read = Reader(inputs.__getitem__, collate_fn, torch.device("cpu"), lambda batch: (batch, ()))
    return Feed(model, own_loss, Collated(len(inputs), read, read.record_bytes))


def check_inputs(model: nn.Module, inputs: Any, collate_fn: Collate | None = None) -> None:
    least = batches.MIN_RECORDS
    if not is_indexable(inputs) or isinstance(inputs, dict) or len(inputs) < least:
        raise NoiseplanError(
            f"public_inputs must be a tensor, list or Dataset of at least {least} inputs of the model."
        )
    collate(unlabelled(model, inputs, collate_fn).records, [0])


def _as_in_training(read: Reader, model: nn.Module) -> Reader:
    """For a single record, whose padded length then depends on its own length alone."""
    collator = Collator.of(read.collate_fn or _stacked, model)
    return replace(read, collate_fn=lambda records: collator(records, [records])[0])


@torch.no_grad()
def _rows_are_records(parts: Parts, count: int, read: Reader, alone: Reader) -> bool:
    """Whether the shortest records have the same loss among others as alone. One batch can then hold all."""
    rows = list(range(min(count, batches.SIZED_AT_ONCE)))
    whole, shortest = read(rows), sorted(rows, key=lambda row: read.record_bytes([row]))[:TRIAL_RECORDS]
    # Each record twice, since a model that squeezes its output fails on a batch of one.
    twice = torch.zeros(2, dtype=torch.long, device=read.device)
    pairs = [(take(whole, twice + row), take(alone([row]), twice)) for row in shortest]
    if all(all(map(torch.equal, *map(tree_leaves, pair))) for pair in pairs):
        return True
    opened = shared_network(parts.model, parts.loss, parts.trained)
    with opened as (network, _), network.evaluating(), full_precision(read.device), naming_failures():
        point = network.start()
        point += 0.01 * torch.randn_like(point)  # A head that starts at zero would hide any difference.
        losses = [
            torch.stack([network.batch_loss(network.split(point), each) for each in side])
            for side in zip(*pairs, strict=True)
        ]
    return torch.allclose(losses[0], losses[1], rtol=PADDING_TOLERANCE, equal_nan=True)


def _stacked(records: list[Any]) -> Any:
    """In a dict, a list of numbers is one tensor, as a tokenizer means it."""

    def column(value: Any) -> Any:
        is_numbers = isinstance(value, list) and all(isinstance(leaf, Number) for leaf in tree_leaves(value))
        return torch.tensor(value) if is_numbers else value

    if isinstance(records[0], Mapping):
        records = [{key: column(value) for key, value in record.items()} for record in records]
    return default_collate(records)


def _has_rows(batch: Batch, count: int) -> bool:
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in tree_leaves(batch))
