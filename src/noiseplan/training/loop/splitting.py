"""Cuts marked tensors into each record's own, and joins the records' results into a batch again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.gradients.isolation.passes import Group
from noiseplan.gradients.isolation.taps import Records
from noiseplan.training.loop.marks import Fitted, Mark, Mixed, One, Own, Owners, Padding, Rows, Total

Marked = Sequence[tuple[Any, Mark]]
Pieces = Sequence[tuple[Records, Tensor]]
"""One result, for each group of records. A tensor has the group's records as its first dimension."""


@dataclass(frozen=True)
class Splitter:
    sizes: Owners
    """How many rows the loader gave each record. Under `Units` a record is a unit, and may have several."""

    @property
    def owners(self) -> Owners:
        """Of the loader's rows."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def counts(self, rows: Rows) -> Owners:
        return np.bincount(rows.owners, minlength=len(self.sizes))

    def is_regular(self, rows: Rows) -> bool:
        """Whether each of the loader's rows has as many slices, as it does until a mask picks some."""
        return bool(len(rows.owners)) and np.array_equal(
            self.counts(rows) * self.sizes.sum(), self.sizes * len(rows.owners)
        )

    def groups(self, marked: Marked, unpadded: bool = False) -> Iterator[tuple[Group, list[Any]]]:
        """The records' own tensors in groups of one shape, each with its values that are no tensors."""
        marked = [_without_merged_padding(*pair) for pair in marked] if unpadded else marked
        ones = [mark.record for _, mark in marked if isinstance(mark, One)]
        rows = [mark for _, mark in marked if isinstance(mark, Rows)]
        counts = [self.counts(mark) for mark in rows]
        records = np.array(ones[:1]) if ones else np.flatnonzero(sum(counts) if rows else self.sizes)
        traits = counts + [padding.missing for mark in rows for padding in mark.padding if unpadded]
        if any(isinstance(mark, Own) or not isinstance(value, Tensor) for value, mark in marked):
            traits = [np.arange(len(self.sizes))]
        table = np.array(traits or [0 * self.sizes])[:, records]
        labels = (
            np.unique(table, axis=1, return_inverse=True)[1].ravel()
            if np.ptp(table, 1).any()
            else 0 * records
        )
        for label in range(labels.max() + 1):
            group = records[labels == label]
            own = [self._own(value, mark, group, unpadded) for value, mark in marked]
            tensors = [x for x in own if isinstance(x, Tensor)]
            yield (
                Group(group, tensors, len(tensors) < len(own)),
                [None if isinstance(x, Tensor) else x for x in own],
            )

    def _own(self, value: Any, mark: Mark, records: Records, unpadded: bool) -> Any:
        if isinstance(mark, Fitted):
            value = cropped(value, mark.padding, records[0])
            return value.expand(len(records), *value.shape)
        if isinstance(mark, Total | Mixed):
            if (shares := mark.shares and mark.shares()) is None:
                raise ValueError("It is not known for each record.")
            return shares if len(records) == len(shares) else shares[_index(records, shares)]
        if isinstance(mark, Own):
            value = mark.values[records[0]]
            if isinstance(value, Tensor):
                return value[None]
        if not isinstance(mark, Rows):
            return value[None] if isinstance(value, Tensor) else value
        counts = self.counts(mark)
        places = mark.order[
            ((counts.cumsum() - counts)[records, None] + np.arange(counts[records[0]])).ravel()
        ]
        if not isinstance(value, Tensor):
            is_array = isinstance(value, np.ndarray)
            return value.take(places, mark.axis) if is_array else type(value)(value[i] for i in places)
        if not np.array_equal(places, np.arange(len(mark.owners))):
            value = value.index_select(mark.axis, _index(places, value))
        value = cropped(value, mark.padding if unpadded else (), records[0])
        value = value.unflatten(mark.axis, (len(records), len(places) // len(records))).movedim(mark.axis, 0)
        return value.contiguous() if unpadded and (mark.axis or mark.padding) else value

    def stacked(self, pieces: Pieces) -> Tensor:
        """With a row for each record. One that has no piece gets zeros."""
        records, values = np.concatenate([group for group, _ in pieces]), _joined([x for _, x in pieces], 0)
        if np.array_equal(records, np.arange(len(self.sizes))):
            return values
        return values.new_zeros(len(self.sizes), *values.shape[1:]).index_put(
            (_index(records, values),), values
        )

    def joined(
        self, pieces: Pieces, axis: int, source: Rows | None, is_left: bool = False, is_tiled: bool = False
    ) -> tuple[Tensor, Rows]:
        """Along `axis`, in the order of `source`. A record that is shorter along another gets zeros.

        With `is_tiled`, the first slices of all records come first, then the second ones, and so on.
        """
        longest = np.max([x.shape[1:] for _, x in pieces], 0)
        missing = np.zeros((len(self.sizes), len(longest)), np.int64)
        parts = []
        for records, values in pieces:
            missing[records] = (longest - values.shape[1:]) * (np.arange(len(longest)) != axis)
            if (short := missing[records[0]]).any():
                sides = [(n, 0) if is_left else (0, n) for n in short[::-1].tolist()]
                values = functional.pad(values, [n for side in sides for n in side])
            parts.append(values.movedim(0, axis).flatten(axis, axis + 1))
        padding = tuple(Padding(i, short, is_left) for i, short in enumerate(missing.T) if short.any())
        owners = np.concatenate([records.repeat(x.shape[axis + 1]) for records, x in pieces])
        wanted = self._arranged(Rows(axis, owners), source, is_tiled)
        whole = _joined(parts, axis)
        if not np.array_equal(owners, wanted):
            places = np.empty_like(owners)
            places[wanted.argsort(kind="stable")] = owners.argsort(kind="stable")
            whole = whole.index_select(axis, _index(places, whole))
        return whole, Rows(axis, wanted, padding)

    def joined_positions(
        self, pieces: Pieces, axis: int, source: Rows | None, is_left: bool, is_tiled: bool
    ) -> tuple[Tensor, Rows]:
        """For rows that are positions: those of one row after another's or, with `is_tiled`, side by side."""
        order = -1 if is_tiled else 1
        apart = [(own, x.unflatten(axis + 1, (int(self.sizes[own[0]]), -1)[::order])) for own, x in pieces]
        whole, rows = self.joined(apart, axis + is_tiled, source, is_left)
        length, padding = whole.shape[axis + 1 - is_tiled], next(iter(rows.padding), None)
        owners = np.broadcast_to(rows.owners[:, None], (len(rows.owners), length))
        flat = Rows(axis, owners.ravel("F" if is_tiled else "C"))
        if padding:
            is_real = padding.real_places(rows.owners, length).ravel("F" if is_tiled else "C")
            flat = replace(flat, padding=(replace(padding, axis=None, length=length, is_real=is_real),))
        return whole.flatten(axis, axis + 1), flat

    def _arranged(self, found: Rows, source: Rows | None, is_tiled: bool) -> Owners:
        order = self.owners if source is None else source.owners
        times = len(found.owners) // max(1, len(order))
        if np.array_equal(counts := self.counts(found), times * self.counts(Rows(0, order))):
            return np.tile(order, times) if is_tiled else order.repeat(times)
        records = np.array(list(dict.fromkeys([*order.tolist(), *found.owners.tolist()])))
        return records.repeat(counts[records])


def _without_merged_padding(value: Any, mark: Mark) -> tuple[Any, Mark]:
    for padding in mark.padding if isinstance(mark, Rows) else ():
        if padding.axis is None and isinstance(mark, Rows):
            if padding.is_real is None:
                raise ValueError(
                    "A padded axis has been merged with another. Do that inside the model's forward."
                )
            places = np.flatnonzero(padding.is_real)
            return value.index_select(mark.axis, _index(places, value)), replace(
                mark, owners=mark.owners[places]
            )
    return value, mark


def cropped(value: Tensor, paddings: tuple[Padding, ...], record: int) -> Tensor:
    for padding in paddings:
        if padding.axis is not None:
            length = value.shape[padding.axis]
            missing = min(int(padding.missing[record]), length)
            value = value.narrow(padding.axis, missing * padding.is_left, length - missing)
    return value


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0].view_as(parts[0]) if len(parts) == 1 else torch.cat(parts, axis)


def _index(places: Owners, like: Tensor) -> Tensor:
    return torch.from_numpy(places).to(like.device)
