"""Gets the user's code through an empty batch, which Poisson sampling can draw.

Nothing can be collated from no records, and many models fail on no rows. So a record stands in, and whatever
is computed from it is dropped: the step's clipped sum is zero.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.trees import flattened, tensors_in
from noiseplan.training.loop.marks import Marks, One


class StandIn:
    """Takes the record out of the loop's batch, and gives the model a row that it accepts."""

    def __init__(self) -> None:
        self._taken: list[tuple[Any, Any]] = []
        """Each emptied field of the latest empty batch, and what it held."""
        self._accepted: list[Tensor] = []
        """A row of the model's inputs in an earlier pass, after whatever the loop does to a batch."""

    def emptied(self, batch: Any) -> Any:
        """A batch of one record, without it. Unless each field is plainly that record's, the record stays."""
        self._taken = []
        with suppress(Exception):  # A container may refuse to be rebuilt, or to be empty.
            if any(map(_is_array, flattened(batch, _is_column).branches)):
                return _mapped(self._take, batch)
        return batch

    def note(self, inputs: Any, rows: int) -> None:
        if not self._accepted:
            tensors = (x for x in tensors_in(inputs) if _has_rows(x, rows) and x.layout == torch.strided)
            self._accepted = [x[:1].detach().clone() for x in tensors]

    def through(self, model: Callable[..., Any], inputs: Any, marks: Marks) -> Any:
        """`model(*inputs)`, with the first row that it accepts, and without that row in its output."""
        fields = flattened(inputs, _is_column).branches
        is_emptied = any(_has_rows(field, 0) or self._held(field) for field in fields)
        for choice in self._choices(inputs) if is_emptied else ():
            for tensor in tensors_in(choice):
                if not any(tensor is field for field in fields):
                    marks.set(tensor, One(0))
            try:
                output = model(*choice)
            except NoiseplanError:
                raise
            except Exception:  # A model may check anything, and raise anything.
                continue
            if any(x.shape[:1] not in ((), (1,)) for x in tensors_in(output)):
                with suppress(Exception):  # The row cannot be taken out again, so no rows are better.
                    return model(*inputs)
            return _mapped(lambda x: x[:0] if _has_rows(x, 1) else x, output)
        return model(*inputs)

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
        yield _mapped(lambda x: _blank(x, 0) if _has_rows(x, 0) else self._filled([], 0, x), inputs)
        record = [held for _, held in self._taken if isinstance(held, Tensor)]
        for rows, blank in (([], 0), (record, 1), (list(self._accepted), 1), ([], 1)):
            yield _mapped(partial(self._filled, rows, blank), inputs)

    def _filled(self, rows: list[Tensor], blank: int, field: Any) -> Any:
        if held := self._held(field):
            return held[0]
        if blank and type(field) is list and not field:  # such as lengths.tolist()
            return [blank]
        if not _has_rows(field, 0):
            return field
        for place, row in enumerate(rows):
            if (row.shape[1:], row.dtype) == (field.shape[1:], field.dtype):
                return rows.pop(place).to(field.device)
        return _blank(field, blank)


def _has_rows(field: Any, rows: int) -> bool:
    return isinstance(field, Tensor) and field.shape[:1] == (rows,)


def _blank(empty: Tensor, value: int) -> Tensor:
    row = empty.new_full((1, *empty.shape[1:]), value)
    return row + empty.sum() if empty.requires_grad else row  # The loop may ask for the inputs' gradient.


def _is_array(field: Any) -> bool:
    return isinstance(field, Tensor | np.ndarray) and field.ndim > 0


def _is_column(field: Any) -> bool:
    """A list with an entry for each record, such as a name, that is not a batch's list of fields."""
    entries = field if type(field) in (list, tuple) else [None]
    if type(field) is list:
        entries = [item for entry in field for item in (entry if type(entry) is list else [entry])]
    return all(isinstance(entry, str | bytes | int | float) for entry in entries)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    fields, rebuilt = flattened(tree, _is_column)
    return rebuilt([change(field) for field in fields])
