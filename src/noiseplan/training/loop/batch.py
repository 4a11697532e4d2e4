"""All that is known of one batch, from the moment that the loader hands it out until its step."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.gradients import operations
from noiseplan.gradients.isolation.isolator import Isolator
from noiseplan.gradients.isolation.state import State, kept
from noiseplan.gradients.trees import flattened, tensors_in
from noiseplan.training.loop import padding
from noiseplan.training.loop.marks import Call, Mark, Marks, Mixed, One, Own, Padding, Rows, Terms, Total
from noiseplan.training.loop.numbers import Numbers
from noiseplan.training.loop.splitting import Pieces, Splitter

OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "random"}
"""In place, they read nothing of their first tensor."""
_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
"""They take only a type, a device or a shape from their second tensor."""
SHARDED = (
    "The loss reads a sharded parameter outside the model. Compute that term in the forward of the "
    "parameter's own module, or use the optimizer's weight_decay."
)


class Batch:
    """`marks` and `numbers` are the run's, and outlast it. `differentiate` runs a backward pass."""

    def __init__(
        self,
        isolator: Isolator,
        marks: Marks,
        numbers: Numbers,
        splitter: Splitter,
        differentiate: Callable[[Call], Any],
    ) -> None:
        self.isolator, self.marks, self.numbers, self.splitter = isolator, marks, numbers, splitter
        self.records, self.differentiate = len(splitter.sizes), differentiate
        self.state = State(isolator.model)
        self.is_open = True
        """Until the loop steps, or leaves the loader."""
        self.passes = 0
        self.padded_lengths: dict[int, Padding] = {}
        self.stretched = padding.Stretched()
        self.has_used_padding = False
        self.early_division: tuple[Mixed, bool] | None = None
        """Of rows by what may be the batch's size, and whether they had a gradient."""
        self.problem: Mixed | None = None
        """Of every later backward pass, whatever its loss."""
        self.held: list[Tensor] = []
        """Tensors that only torch refers to, and whose marks must not be forgotten."""
        self.arrays: dict[int, np.ndarray] = {}
        """The batch's NumPy arrays, by their addresses."""

    def mark_fields(self, collated: Any, fields: Iterable[tuple[Any, Mark]]) -> None:
        """`fields` are the parts of `collated`, with the marks that collating found."""
        if self.records == 1:
            leaves = flattened(collated).branches
            fields = [(x, One(0)) for x in leaves if not isinstance(x, int | float | str | None)]
        for value, mark in fields:
            self.marks.set(value, mark)
            if isinstance(value, np.ndarray):
                self.arrays[value.ctypes.data] = value
            if isinstance(value, Tensor):
                paddings = mark.padding if isinstance(mark, Rows) else ()
                self.padded_lengths |= {value.shape[each.axis or 0]: each for each in paddings}
            elif isinstance(mark, Rows | Own):
                self._mark_column(value, mark)

    def _mark_column(self, column: Any, mark: Rows | Own) -> None:
        """Python can read what is no tensor, and nothing shows when it does."""
        self.numbers.size_was_read = self.numbers.holds_text = True
        entries: Iterable[tuple[Any, int | None]] = [(column, None)]
        if isinstance(mark, Rows) and isinstance(column, list | tuple):
            entries = zip(column, mark.owners.tolist(), strict=True)
        for entry, owner in entries:
            for leaf in flattened(entry).branches:
                if isinstance(leaf, Tensor) and owner is not None:
                    self.marks.set(leaf, One(owner))
                elif not isinstance(leaf, str | bytes | None):
                    self.numbers.escape("a field of the batch that is no tensor")

    def take_back(self, refuses: bool) -> None:
        """Removes from the model whatever the loop has set there from the batch."""
        saved = []
        for change in self.state.changes():
            is_replaced = isinstance(change.after, nn.Parameter) and isinstance(change.before, nn.Parameter)
            if is_replaced or self.marks.holds_records(change.after):
                change.undo()
                saved += [change.title] if self.state.is_saved(change) else []
        if refuses and saved:
            raise kept(saved[0])

    def mark_of(self, value: Any) -> Mark | None:
        """A trained parameter counts as marked: whatever uses it must do so for each record."""
        if self.isolator.trains(value) and torch.is_grad_enabled():
            return Total(lambda: self._copies(value), "weights")
        if isinstance(value, Tensor) and torch._C._functorch.is_batchedtensor(value):
            raise NoiseplanError(
                f"A tensor from inside the model's forward is used outside it ({operations.users_line()}), "
                "where its records cannot be told apart. Return it from forward, or set it as an attribute "
                "of a module."
            )
        return self.marks.of(value)

    def completed(self, mark: Mark | None) -> Mark | None:
        """A sum that a Python loop has built is a total, if it has every record's term."""
        if not isinstance(mark, Terms):
            return mark
        if len(mark.by_record) < self.records:
            return Mixed.by("+", "adds up only some of the records")
        terms = [mark.by_record[record] for record in range(self.records)]
        return Total(cache(lambda: torch.stack(terms)), "sum")

    def blank(self, axis: int) -> Rows:
        return Rows(axis, self.splitter.owners, is_blank=True)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        """Finds the operands whose values the operation reads, and their marks."""
        name, is_in_place = operations.named(func)
        if is_in_place and not args:  # as torch.nn.init names its target
            args, kwargs = (next(iter(kwargs.values())),), dict(list(kwargs.items())[1:])
        values = [*args, *kwargs.values()]
        if name in _LIKE:
            values = values[:1]
        elif name.partition("_")[0] == "new" or (name in OVERWRITING and is_in_place):
            values = values[1:]
        operands = operations.operands(values, lambda x: self.marks.of(x) and not list(tensors_in(x[:1])))
        marked = [(x, mark) for x in operands if (mark := self.mark_of(x)) is not None]
        return Call(name, func, args, kwargs, operands, marked, operations.targets(func, args, kwargs))

    def is_padded_length(self, number: Any) -> bool:
        """Or that of all the batch's positions. A causal model's loss has one position fewer."""
        lengths = [n - fewer for n in self.padded_lengths for fewer in (0, 1)]
        sizes = [*lengths, *(n * self.numbers.rows for n in lengths)]
        return bool(sizes) and number != self.numbers.rows and self.numbers.is_size(number, sizes, "length")

    def by_record(self, call: Call, unpadded: bool = False) -> Pieces | None:
        """The result for each record alone, if there is one, and it is one tensor."""
        found = self.outputs_by_record(call, unpadded)
        return found[0] if found and len(found) == 1 else None

    def outputs_by_record(self, call: Call, unpadded: bool = False) -> list[Pieces] | None:
        """Runs the call on each record alone, and writes into nothing. None if it cannot run so."""
        if any(map(operations.is_shard, (*call.args, *call.operands))):
            raise NoiseplanError(SHARDED)
        marked = [pair for pair in call.marked if id(pair[0]) not in self.isolator.positions]
        marked, is_in_place = list({id(x): (x, mark) for x, mark in marked}.values()), bool(call.targets)
        if not all(isinstance(x, Tensor) for x, _ in marked):
            return None

        def alone(*own: Tensor) -> list[Tensor]:
            new = {id(x): mine for (x, _), mine in zip(marked, own, strict=True)}
            args, kwargs = operations.replaced((call.args, call.kwargs), new)
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
            if is_in_place and "out" not in call.kwargs:
                call.func(target := args[0].clone(), *args[1:], **kwargs)
                return [target]
            return operations.tensors(call.func(*args, **kwargs))

        try:
            outcomes = [
                outcome
                for group, _ in self.splitter.groups(marked, unpadded)
                for outcome in self.isolator.operation(alone, group)
            ]
            return list(zip(*([(x.records, y) for y in x.output] for x in outcomes), strict=True))
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None

    def _copies(self, parameter: Tensor) -> Tensor:
        pieces = self.by_record(Call("view", Tensor.view_as, (parameter, parameter), {}))
        assert pieces
        return self.splitter.stacked(pieces)
