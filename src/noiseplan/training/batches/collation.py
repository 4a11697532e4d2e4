"""Collates each record alone and joins the results, so that no record's rows depend on its batch.

The collator also runs on the whole batch, but only to show where the rows go and what pads them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.trees import opened
from noiseplan.training.loop.marks import Mark, Own, Padding, Rows

Collate = Callable[[list[Any]], Any]
Layout = Mark | list["Layout"] | None
"""A mark for a field of the batch, a list for what holds several, and None for what the records share."""

SHORTEST_BUCKET = 16
"""Shorter records keep their lengths. Longer ones are padded to 24, 32, 48, 64, 96 and so on."""


class Count(int):
    """A number that the collator computed from the whole batch. Its identity lets it carry a mark."""


class Measure(float):
    """The same, for one that is no integer."""


def marked(batch: Any, layout: Layout) -> Iterator[tuple[Any, Mark]]:
    if isinstance(layout, list):
        node = opened(batch)
        for branch, own in zip(node.branches if node else [], layout, strict=False):
            yield from marked(branch, own)
    elif layout:
        yield batch, layout


def stacked_layout(batch: Any, sizes: Sequence[int]) -> Layout:
    """Of what torch's own collator makes: every field has the rows as its first dimension."""
    is_column = isinstance(batch, list | tuple) and all(isinstance(entry, str | bytes) for entry in batch)
    if not is_column and (node := opened(batch)):
        return [stacked_layout(branch, sizes) for branch in node.branches]
    return Rows(0, np.arange(len(sizes)).repeat(sizes))


@dataclass(frozen=True)
class Collator:
    collate: Collate
    limits: frozenset[int]
    """No record is padded beyond these: the heights of the model's tables, which may be of positions."""

    @classmethod
    def of(cls, collate: Collate, model: nn.Module) -> "Collator":
        heights = {layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)}
        # Some models skip their first two positions.
        return cls(collate, frozenset(height - spare for height in heights for spare in (0, 2)))

    def __call__(self, rows: Any, by_record: Sequence[list[Any]]) -> tuple[Any, Layout]:
        """`by_record` has the same rows, in a list for each record."""
        own = [self._alone(each) for each in by_record]
        if len(own) == 1:
            return own[0], None
        whole = self.collate(_fresh(rows))
        return _assembled(whole, own, _pads_on_left(whole, own))

    def _alone(self, rows: list[Any]) -> Any:
        """Records of one length can pass through the model together, so masked ones go into buckets."""
        try:
            alone = self.collate(_fresh(rows))
        except Exception as error:
            raise NoiseplanError(
                f"collate_fn fails on a single record ({error}). It is run on each record alone, so that no "
                "record's padding or values depend on another's."
            ) from error
        mask = alone.get("attention_mask") if isinstance(alone, Mapping) else None
        if not isinstance(mask, Tensor) or mask.ndim != 2 or not isinstance(rows[0], Mapping):
            return alone
        if self.bucket(mask.shape[1]) == mask.shape[1]:
            return alone
        with suppress(Exception):  # The collator may not pad every field.
            longest = max(rows, key=lambda row: len(row["input_ids"]))
            pair = self.collate([*_fresh(rows), {key: self._stretched(x) for key, x in longest.items()}])
            cut = {key: pair[key][:-1] for key in alone}
            # Padding on the left would move the record's positions.
            if torch.equal(cut["attention_mask"][:, : mask.shape[1]], mask):
                return type(alone)(cut)
        return alone

    def bucket(self, length: int) -> int:
        """The length that a record is padded to. It depends on no other record."""
        if length <= SHORTEST_BUCKET:
            return length
        half = 1 << (length - 1).bit_length() - 2
        return min([-(-length // half) * half, *(limit for limit in self.limits if limit >= length)])

    def _stretched(self, field: Any) -> Any:
        if not (isinstance(field, list) or getattr(field, "ndim", 0) == 1):
            return field
        places = np.minimum(np.arange(self.bucket(len(field))), len(field) - 1).tolist()
        return [field[place] for place in places] if isinstance(field, list) else field[places]


def _fresh(rows: Any) -> Any:
    """Some collators pop from their records."""
    return (
        [copy(row) if isinstance(row, Mapping | list) else row for row in rows]
        if type(rows) is list
        else rows
    )


def _pads_on_left(whole: Any, own: list[Any]) -> bool:
    """One field that shows it decides for all."""
    if isinstance(whole, Tensor) and (axis := _row_axis(whole, own)) is not None:
        is_uneven = len({x.shape[:axis] + x.shape[axis + 1 :] for x in own}) > 1
        return is_uneven and _filling(whole, own, axis)[1]
    return any(_pads_on_left(*pair) for pair in _parallel(whole, own))


def _assembled(whole: Any, own: list[Any], is_left: bool) -> tuple[Any, Layout]:
    records = np.arange(len(own))
    if (
        isinstance(whole, np.ndarray)
        and whole.dtype.kind in "biuf"
        and all(type(x) is np.ndarray for x in own)
    ):
        value, layout = _assembled(torch.tensor(whole), [torch.tensor(x) for x in own], is_left)
        return value.numpy(), layout if not isinstance(layout, Own) else Own(own)
    if isinstance(whole, Tensor) and (axis := _row_axis(whole, own)) is not None:
        shapes = np.array([x.shape for x in own])
        missing = (shapes.max(0) - shapes) * (np.arange(whole.ndim) != axis)
        if missing.any():
            fill, _ = _filling(whole, own, axis)
            sides = np.stack([missing * is_left, missing * (not is_left)], 2)
            own = [
                functional.pad(x, side[::-1].ravel().tolist(), value=fill)
                for x, side in zip(own, sides, strict=True)
            ]
        padding = tuple(Padding(i, short, is_left) for i, short in enumerate(missing.T) if short.any())
        return torch.cat(own, axis), Rows(axis, records.repeat(shapes[:, axis]), padding)
    is_listed = type(whole) in (list, tuple) and all(type(x) is type(whole) for x in own)
    if is_listed and len(whole) == sum(map(len, own)) > 0:
        return type(whole)(x for each in own for x in each), Rows(0, records.repeat(list(map(len, own))))
    if (branches := _parallel(whole, own)) and (node := opened(whole)):
        values, layouts = zip(*(_assembled(*pair, is_left) for pair in branches), strict=True)
        return node.rebuilt(list(values)), list(layouts)
    if all(_is_same(whole, x) for x in own):
        return whole, None
    if type(whole) in (int, float):
        whole = (Count if type(whole) is int else Measure)(whole)
    return whole, Own(own)


def _parallel(whole: Any, own: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Each branch of the whole batch with the records' own, if they all have the same branches."""
    nodes = [opened(x) for x in (whole, *own) if type(x) is type(whole)]
    if len(nodes) <= len(own) or not all(nodes) or len({len(x.branches) for x in nodes if x}) > 1:
        return []
    if isinstance(whole, Mapping) and any(list(x) != list(whole) for x in own):
        return []
    return [(first, rest) for first, *rest in zip(*(x.branches for x in nodes if x), strict=True)]


def _row_axis(whole: Tensor, own: list[Any]) -> int | None:
    if not all(isinstance(x, Tensor) and x.ndim == whole.ndim and x.layout == torch.strided for x in own):
        return None
    shapes = np.array([x.shape for x in own]).reshape(len(own), whole.ndim)
    for axis in np.flatnonzero(shapes.sum(0) == whole.shape):
        if (np.delete(whole.shape, axis) <= np.delete(shapes.max(0), axis)).all():
            return int(axis)
    return None


def _filling(whole: Tensor, own: list[Tensor], axis: int) -> tuple[Any, bool]:
    """The value that the collator pads with, and whether it pads on the left. The model sees neither."""
    rows = whole.movedim(axis, 0).flatten(1)
    entries = torch.cat([x.flatten() for x in own])
    for is_left in (False, True) if rows.numel() else ():
        values, counts = rows[:, 0 if is_left else -1].unique(return_counts=True)
        for value in values[counts.argsort(descending=True)][:3]:
            if 2 * ((rows == value).sum() - (entries == value).sum()) > abs(rows.numel() - len(entries)):
                return value.item(), is_left
    # Records that were padded to their buckets end in it themselves.
    return min(own, key=Tensor.numel).flatten()[-1:].sum().item(), False


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return isinstance(other, Tensor) and one.shape == other.shape and torch.equal(one, other)
    return one is other or (isinstance(one, str | bytes | int | float) and one == other)
