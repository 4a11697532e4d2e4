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

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import token_loss
from noiseplan.gradients.validation import trained_by
from noiseplan.models.batch_forms import Split, own_loss, splits
from noiseplan.simulate.batches import UNSTACKABLE, Batch, Collated, collate
from noiseplan.simulate.network.collating import Collating, collated_loss
from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.trials import MODEL_FAILURES, TRIAL_RECORDS, is_close, naming_failures
from noiseplan.simulate.randomness import seeded

if TYPE_CHECKING:
    from noiseplan.models.recipe import Recipe

Loss = Callable[..., Tensor]


class Feed(NamedTuple):
    model: nn.Module
    loss: Loss
    records: Any
    """What `collate` reads."""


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
    count = len(recipe.public_data)
    if all(_has_rows(read(list(range(size))), size) for size in (2, 3)):
        return Feed(recipe.model, loss, Collated(count, read, read.record_bytes))
    held = replace(read, record=cache(read.record))
    numbers = Collated(count, lambda rows: (torch.tensor(rows), ()), read.record_bytes)
    return Feed(Collating(recipe.model, held), collated_loss(loss), numbers)


@torch.no_grad()
def _found_by_trial(recipe: "Recipe", read: Reader) -> tuple[Reader, Loss]:
    """The first split on which the model and the loss run."""
    ways = splits(read([0, 1]), recipe.model, recipe.loss is None)
    if recipe.loss and len(ways) == 1:
        return replace(read, split=ways[0]), recipe.loss
    call = ModelCall(copy_of(recipe.model, recipe.model.parameters()).eval())
    failures = []
    with seeded(read.device, 0), naming_failures():
        for split in ways:
            inputs, targets = split(read([0, 1]))
            try:
                (recipe.loss or own_loss)(call(inputs), targets)
            except (NoiseplanError, *MODEL_FAILURES) as error:
                failures.append(error)
            else:
                read = replace(read, split=split)
                return read, recipe.loss or _record_by_record(call, read)
        raise failures[0]


def _record_by_record(call: ModelCall, read: Reader) -> Loss:
    """The loss that each record has alone. A model's own may divide by its batch's count of tokens."""
    # Each record twice, since a model that squeezes its output fails on a batch of one.
    batches = [read([row, row]) for row in range(TRIAL_RECORDS)]
    runs = [(call(inputs), targets) for inputs, targets in batches]
    own = torch.stack([own_loss(outputs).reshape(()) for outputs, _ in runs]).nan_to_num()
    for loss in (token_loss, partial(token_loss, shift=True)):
        try:
            if is_close(torch.stack([loss(*run) for run in runs]), own):
                return loss
        except (NoiseplanError, *MODEL_FAILURES):  # It is no cross-entropy of these logits.
            break
    return own_loss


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
