"""Gets the user's code through an empty batch, which Poisson sampling can draw.

Nothing can be collated from no records, and many models fail on no rows. So a record stands in, and whatever
is computed from it is dropped: the step's clipped sum is zero.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from noiseplan.integrations.opacus._calls import has_rows
from noiseplan.integrations.opacus._origins import branches_of, tensors_in


class StandIn:
    """Takes the record out of the loop's batch, and gives the model a row that it accepts."""

    def __init__(self) -> None:
        self._taken: list[tuple[Any, Any]] = []
        """Each emptied field of the latest empty batch, and what it held."""
        self._accepted: list[Tensor] = []
        """A row of the model's inputs in an earlier pass, after whatever the loop does to a batch."""
        self._is_in_model = False

    def emptied(self, batch: Any) -> Any:
        """A batch of one record, without it. Unless each field is plainly that record's, the record stays."""
        self._taken = []
        with suppress(Exception):  # A container may refuse to be rebuilt, or to be empty.
            if any(map(_is_array, _leaves(batch))):
                return mapped(self._take, batch)
        return batch

    def note(self, inputs: list[Tensor]) -> None:
        if not self._accepted:
            self._accepted = [x[:1].detach().clone() for x in inputs if x.layout == torch.strided]

    def enter(self, inputs: Any, run: Callable[..., Any]) -> Any:
        """The model's `(args, kwargs)` to use, found by trying each choice with `run`."""
        self._is_in_model = False
        if not any(has_rows(leaf, 0) or self._held(leaf) for leaf in _leaves(inputs)):
            return inputs
        choices, working = list(self._choices(inputs)), []
        for args, kwargs in choices:
            with suppress(Exception), torch.no_grad():  # A model may check anything, and raise anything.
                outputs = list(tensors_in(run(*args, **kwargs)))
                working.append((args, kwargs))
                if all(x.shape[:1] in ((), (1,)) for x in outputs):
                    break
        else:  # The row could not be taken out of the outputs again, so no rows are better.
            with suppress(Exception), torch.no_grad():
                run(*inputs[0], **inputs[1])
                return inputs
        self._is_in_model = True
        return working[-1] if working else choices[0]

    def leave(self, output: Any) -> Any:
        """The model's output, without the row that `enter` gave it."""
        was_in_model, self._is_in_model = self._is_in_model, False
        with suppress(TypeError):  # A mapping may refuse to be rebuilt.
            if was_in_model:
                return mapped(lambda x: x[:0] if has_rows(x, 1) else x, output)
        return output

    def _take(self, field: Any) -> Any:
        if field is None:
            return None
        if not (_is_array(field) or _is_column(field)) or len(field) != 1:
            raise ValueError("not one record's")
        self._taken.append((field[:0] if _is_array(field) else [], field))
        return self._taken[-1][0]

    def _held(self, field: Any) -> list[Any]:
        return [held for empty, held in self._taken if empty is field]

    def _choices(self, inputs: Any) -> Iterator[Any]:
        """Zeros, which no table lacks a row for, and then the record.

        A tensor that the loop computed or moved is no longer known as the record's, so its row is a guess.
        """
        yield mapped(lambda x: _blank(x, 0) if has_rows(x, 0) else self._filled([], 0, x), inputs)
        record = [held for _, held in self._taken if isinstance(held, Tensor)]
        for rows, blank in (([], 0), (record, 1), (list(self._accepted), 1), ([], 1)):
            yield mapped(partial(self._filled, rows, blank), inputs)

    def _filled(self, rows: list[Tensor], blank: int, field: Any) -> Any:
        if held := self._held(field):
            return held[0]
        if blank and type(field) is list and not field:  # such as lengths.tolist()
            return [blank]
        if not has_rows(field, 0):
            return field
        for place, row in enumerate(rows):
            if (row.shape[1:], row.dtype) == (field.shape[1:], field.dtype):
                return rows.pop(place).to(field.device)
        return _blank(field, blank)


def _blank(empty: Tensor, value: int) -> Tensor:
    return empty.new_full((1, *empty.shape[1:]), value)


def _is_array(field: Any) -> bool:
    return isinstance(field, Tensor | np.ndarray) and field.ndim > 0


def _is_column(field: Any) -> bool:
    """A list with an entry for each record, such as a name, that is not a batch's list of fields."""
    entries = field if type(field) in (list, tuple) else [None]
    if type(field) is list:
        entries = [item for entry in field for item in (entry if type(entry) is list else [entry])]
    return all(isinstance(entry, str | bytes | int | float) for entry in entries)


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """tree_map, through any dataclass and mapping too."""

    def visit(node: Any) -> Any:
        if isinstance(node, Mapping):
            return type(node)({key: mapped(change, value) for key, value in node.items()})  # type: ignore[call-arg]
        if is_dataclass(node) and not isinstance(node, type):
            node = copy(node)
            for field in fields(node):
                object.__setattr__(node, field.name, mapped(change, getattr(node, field.name, None)))
            return node
        return change(node)

    return tree_map(visit, tree, is_leaf=_is_column)


def _leaves(tree: Any) -> Iterator[Any]:
    for leaf in tree_leaves(tree, is_leaf=_is_column):
        if (branches := branches_of(leaf)) is None or _is_column(leaf):
            yield leaf
        else:
            for branch in branches:
                yield from _leaves(branch)
