"""A recipe's model, loss and public records, in the one form that a simulation takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from noiseplan.descriptions.batch_forms import Split, own_loss, splits
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import token_loss
from noiseplan.gradients.validation import trained_by
from noiseplan.simulate.batches import SIZED_AT_ONCE, UNSTACKABLE, Batch, Collated, collate, take
from noiseplan.simulate.network.collating import Collating, collated_loss
from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.kernels import full_precision
from noiseplan.simulate.network.opening import shared_network
from noiseplan.simulate.network.trials import MODEL_FAILURES, TRIAL_RECORDS, naming_failures
from noiseplan.simulate.randomness import seeded
from noiseplan.training.batches.collation import Collator

if TYPE_CHECKING:
    from noiseplan.descriptions.recipe import Recipe

Loss = Callable[..., Tensor]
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
    collate_fn: Callable[[list[Any]], Any] | None
    device: torch.device
    split: Split = lambda batch: batch

    def __call__(self, rows: list[int]) -> Batch:
        # A collator may draw, to mask tokens. The reverse sweep must see what the run saw.
        with seeded(torch.device("cpu"), sum(rows)):
            records = [self.record(row) for row in rows]
            try:
                batch = (self.collate_fn or _stacked)(records)
            except MODEL_FAILURES as error:
                failure = "collate_fn fails on public records: {}" if self.collate_fn else UNSTACKABLE
                raise NoiseplanError(failure.format(error)) from error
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


def is_plain(recipe: "Recipe") -> bool:
    """Whether the records are pairs that need only be stacked."""
    if recipe.collate_fn or recipe.loss is None:
        return False
    first = recipe.public_data[0]
    return not (isinstance(first, Mapping) or (isinstance(first, tuple | list) and len(first) > 2))


def batches_of(recipe: "Recipe") -> tuple[Callable[[list[int]], Batch], Loss]:
    """The batch that the recipe's own model takes for some rows, and its loss."""
    device = trained_by(recipe.optimizer)[0].device
    if recipe.loss and is_plain(recipe):
        return partial(collate, recipe.public_data, device=device), recipe.loss
    return _found_by_trial(recipe, Reader(recipe.public_data.__getitem__, recipe.collate_fn, device))


def feed_of(recipe: "Recipe") -> Feed:
    read, loss = batches_of(recipe)
    if not isinstance(read, Reader):
        return Feed(recipe.model, loss, recipe.public_data)
    count, alone = len(recipe.public_data), _as_in_training(read, recipe.model)
    equivalents: tuple[Loss, ...] = () if recipe.loss else (token_loss, partial(token_loss, shift=True))
    has_rows = all(_has_rows(read(list(range(size))), size) for size in (2, 3))
    if has_rows and (not recipe.collate_fn or _rows_are_records(recipe, loss, read, alone)):
        return Feed(recipe.model, loss, Collated(count, read, read.record_bytes), equivalents)
    model = Collating(recipe.model, replace(read, record=cache(read.record)), alone)
    numbers = Collated(count, lambda rows: (torch.tensor(rows), ()), read.record_bytes)
    return Feed(model, collated_loss(loss), numbers, tuple(map(collated_loss, equivalents)))


def _as_in_training(read: Reader, model: nn.Module) -> Reader:
    """For a single record, whose padded length then depends on its own length alone."""
    collator = Collator.of(read.collate_fn or _stacked, model)
    return replace(read, collate_fn=lambda records: collator(records, [records])[0])


@torch.no_grad()
def _rows_are_records(recipe: "Recipe", loss: Loss, read: Reader, alone: Reader) -> bool:
    """Whether the shortest records have the same loss among others as alone. One batch can then hold all."""
    rows = list(range(min(len(recipe.public_data), SIZED_AT_ONCE)))
    whole, shortest = read(rows), sorted(rows, key=lambda row: read.record_bytes([row]))[:TRIAL_RECORDS]
    # Each record twice, since a model that squeezes its output fails on a batch of one.
    twice = torch.zeros(2, dtype=torch.long, device=read.device)
    pairs = [(take(whole, twice + row), take(alone([row]), twice)) for row in shortest]
    if all(all(map(torch.equal, *map(tree_leaves, pair))) for pair in pairs):
        return True
    opened = shared_network(recipe.model, loss, trained_by(recipe.optimizer), 0, distributed=False)
    with opened as (network, _), network.evaluating(), full_precision(), naming_failures():
        point = network.start()
        point += 0.01 * torch.randn_like(point)  # A head that starts at zero would hide any difference.
        losses = [
            torch.stack([network.loss_at(point, each) for each in side]) for side in zip(*pairs, strict=True)
        ]
    return torch.allclose(losses[0], losses[1], rtol=PADDING_TOLERANCE, equal_nan=True)


@torch.no_grad()
def _found_by_trial(recipe: "Recipe", read: Reader) -> tuple[Reader, Loss]:
    """The first split on which the model and the loss run."""
    ways, loss = splits(read([0, 1]), recipe.model, recipe.loss is None), recipe.loss or own_loss
    if recipe.loss and len(ways) == 1:
        return replace(read, split=ways[0]), loss
    call = ModelCall(copy_of(recipe.model, recipe.model.parameters()).eval())
    failures = []
    with seeded(read.device, 0), naming_failures():
        for split in ways:
            inputs, targets = split(read([0, 1]))
            try:
                loss(call(inputs), targets)
            except (NoiseplanError, *MODEL_FAILURES) as error:
                failures.append(error)
            else:
                return replace(read, split=split), loss
        raise failures[0]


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
