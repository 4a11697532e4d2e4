"""Calls the model, or anything that uses it, on each record alone, and returns what a batch would get."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import repeat
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.isolator import Outcome
from noiseplan.gradients.isolation.passes import Group, Unannounced
from noiseplan.gradients.isolation.state import Change
from noiseplan.gradients.isolation.taps import Records
from noiseplan.gradients.losses import widened
from noiseplan.gradients.trees import flattened, opened, tensors_in, with_tensors
from noiseplan.training.loop import padding, safe
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import (
    FOREIGN,
    Call,
    Fitted,
    Mark,
    Mixed,
    One,
    Own,
    Rows,
    Total,
    is_blank,
    is_neutral,
    is_public,
)
from noiseplan.training.loop.splitting import Marked

KEPT = Mixed(
    "A tensor from inside the model's forward reaches the gradient from outside it, where its records "
    "cannot be told apart. Return it from forward, or set it as an attribute of a module."
)
COMPARES = Mixed(
    "The loss is zero for each record alone and not for two, so it compares records, as a contrastive "
    "loss with in-batch negatives does. Clipping cannot bound that. Give each record its own negatives."
)
ALONE = "noiseplan gives the model each record alone, as a batch of one without the others' padding."
MOST_REACHED = 256
"""Of the batch's tensors that a function takes from elsewhere than its arguments."""
_FAILURES = (RuntimeError, ValueError, IndexError, AssertionError)
UNEVEN = "The model returns different things for different records, which cannot be joined into a batch."


@dataclass
class Growth:
    """How one of a function's outputs grows with the batch."""

    kind: Literal["rows", "squeezed", "tiled", "list", "mean", "sum", "mixed", "compares"]
    """It grows if it is one of the first four."""
    axis: int = 0
    is_padded: bool = False
    """Whether its rows are positions, those that pad a record too."""
    has_varied: bool = False
    """Whether a mean was seen to differ between records. To look again would make the host wait."""


Run = Callable[[Marked, Group, list[Any]], list[Outcome]]
"""Runs the function on a group. The list has each marked value that is no tensor, and None for the others."""


@dataclass
class Caller:
    """Stands in for `function`. `key` is the same whenever that is, and `is_part` if it is a submodule."""

    batch: Batch
    growths: dict[Hashable, Any]
    """The run's: for each function and kind of output, a `Growth` or nested lists of them."""
    function: Callable[..., Any]
    key: Hashable
    seed: int
    is_part: bool

    def __call__(self, args: Any, kwargs: Any) -> tuple[Any, list[Change]]:
        """The output, and the attributes that the pass set on the model, as the batch would set them."""
        reached: dict[int, Tensor] = {}
        while True:
            try:
                return self._given(list(reached.values()), (args, kwargs))
            except Unannounced as found:
                if id(found.tensor) in reached or len(reached) == MOST_REACHED:  # It might never end.
                    raise NoiseplanError(KEPT.problem) from None
                reached[id(found.tensor)] = found.tensor

    def _given(self, reached: list[Tensor], inputs: Any) -> tuple[Any, list[Change]]:
        """`reached` are the batch's tensors that the function takes from elsewhere, such as an attribute."""
        batch, marks = self.batch, self.batch.marks
        leaves, rebuilt = flattened(inputs, marks.of)
        found = {id(x): (x, mark) for x in (*reached, *leaves) if (mark := self._mark_of(x)) is not None}
        marked = list(found.values())
        changes = batch.state.changes() if batch.numbers.is_wary else []
        settings = [change.after for change in changes if isinstance(change.after, Number | np.ndarray)]
        call = Call("forward", self.function, inputs[0], inputs[1], [*leaves, *settings], marked)
        problem = batch.numbers.suspect(call) or self._problem(marked)
        if not problem:
            marked += self._level(leaves, found)
        given = {*found, *map(id, tensors_in(inputs))}

        def is_of_the_batch(tensor: Tensor) -> bool:
            return marks.is_of_a_batch(tensor) and id(tensor) not in given

        def run(marked: Marked, group: Group, others: list[Any]) -> list[Outcome]:
            pairs = [(x, other) for (x, _), other in zip(marked, others, strict=True)]

            def alone(*tensors: Tensor) -> Any:
                waiting = iter(tensors)
                own = {id(x): next(waiting) if other is None else other for x, other in pairs}
                own_args, own_kwargs = rebuilt([own.get(id(leaf), leaf) for leaf in leaves])
                return self.function(*own_args, **own_kwargs)

            wholes = [x for x, other in pairs if other is None]
            group = replace(group, replaced=wholes, is_of_the_batch=is_of_the_batch)
            return batch.isolator.run(alone, group, self.key, self.seed)

        if problem:
            return self._whole(run, [(x, mark) for x, mark in marked if isinstance(x, Tensor)], problem)
        failure: Exception | None = None
        for reading in self._readings(marked, leaves):
            try:
                return self._apart(run, reading)
            except _FAILURES as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = failure or error
        assert failure
        failure.add_note(ALONE)
        raise failure

    def _readings(self, marked: Marked, leaves: list[Any]) -> Iterator[Marked]:
        """A public input may be as long as the batch or its padding by chance. The likeliest is first."""
        pairs = [(x, mark) for x, mark in marked if isinstance(x, Tensor) and isinstance(mark, Rows)]
        padded = [
            (x.shape[each.axis], each) for x, mark in pairs for each in mark.padding if each.axis is not None
        ]
        known, tried = {id(x): mark for x, mark in marked}, []
        leaves = [x for x in leaves if id(x) in known or x in self.batch.stretched]
        for by_length in (dict(padded[::-1]), dict(padded), {}):
            fitted = {
                id(x): (x, own) for x in leaves if (own := padding.fitted(x, known.get(id(x)), by_length))
            }
            reading = list(({id(x): (x, mark) for x, mark in marked} | fitted).values())
            certain = [(x, mark) for x, mark in reading if not is_blank(mark)]
            for choice in (reading, certain or reading):
                if (kind := (len(choice), fitted and by_length)) not in tried:
                    tried.append(kind)
                    yield choice

    def _mark_of(self, value: Any) -> Mark | None:
        is_parameter = id(value) in self.batch.isolator.positions
        return None if is_parameter else self.batch.completed(self.batch.mark_of(value))

    def _problem(self, marked: Marked) -> Mixed | None:
        """Why the inputs cannot be split by record, if they cannot."""
        marks = [mark for _, mark in marked if not is_neutral(mark)]
        if mixed := next((mark for mark in marks if isinstance(mark, Mixed)), None):
            return mixed
        ones = [mark for mark in marks if isinstance(mark, One)]
        if any(isinstance(mark, Total) for mark in marks):
            return Mixed.by("forward", "is given a statistic of the whole batch")
        if ones and not all(mark == ones[0] or is_public(mark) for mark in marks):
            return Mixed.by("forward", "is given the pieces of different records")
        # A part may compute something for all records, such as the embeddings of the positions.
        needs_no_batch = self.is_part or self.batch.records == 1
        return None if marks or (needs_no_batch and torch.is_grad_enabled()) else FOREIGN

    def _level(self, leaves: list[Any], found: dict[int, Any]) -> Marked:
        """The public tensors that were repeated for each row, such as `positions.expand(len(x), -1)`."""
        numbers, level = self.batch.numbers, {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and id(leaf) not in found and leaf.ndim > 1 and numbers.rows > 1:
                axis = numbers.row_axis(leaf.shape[:1], place)
                if axis is not None and safe.is_level(leaf, 0) and not leaf.requires_grad:
                    level[id(leaf)] = leaf, self.batch.blank(0)
        return list(level.values())

    def _whole(self, run: Run, marked: Marked, problem: Mixed) -> tuple[Any, list[Change]]:
        """Inputs that cannot be split pass as if they were one record. No gradient may come of that."""
        group = Group(np.zeros(1, np.int64), [x[None] for x, _ in marked])
        [outcome] = run(marked, group, [None] * len(marked))
        leaves, rebuilt = flattened(outcome.output)
        leaves = [x.squeeze(0) if isinstance(x, Tensor) else x for x in leaves]
        for tensor in tensors_in((leaves, outcome.strays)):
            if marked or tensor.requires_grad or problem is not FOREIGN:
                self.batch.marks.set(tensor, problem)
        return rebuilt(leaves), []

    def _apart(self, run: Run, marked: Marked) -> tuple[Any, list[Change]]:
        batch, key = self.batch, self.key
        only = One(0) if batch.records == 1 else None
        one = next((mark for _, mark in marked if isinstance(mark, One)), only)
        marked = [(x, mark) for x, mark in marked if not (one and isinstance(mark, Rows))]
        groups = list(batch.splitter.groups(marked, unpadded=True))
        rows = sorted((mark for _, mark in marked if isinstance(mark, Rows)), key=lambda mark: mark.is_blank)
        # The shortest record shows best what padding does.
        sample = min(groups, key=lambda pair: sum(x[0].numel() for x in pair[0].tensors))
        trials = cache(partial(self._trials, run, marked, *sample))
        if not one and key not in self.growths:
            trials()  # first, so that the user's hooks see the real pass last
            self.growths[key] = None
        outcomes = [outcome for group, others in groups for outcome in run(marked, group, others)]
        self._mark_strays(outcomes)
        titles = set.intersection(*({change.title for change in x.attributes} for x in outcomes))
        parts = [(outcome.records, _results(outcome, titles)) for outcome in outcomes]
        paddings = [each for mark in rows for each in mark.padding]
        ranks = tuple(x.ndim for x in tensors_in(parts[0][1]))
        kind = key, bool(paddings), tuple(x.axis for x in rows), ranks
        if not one and kind not in self.growths:
            alone = next(part for records, part in parts if records[0] == sample[0].records[0])
            self.growths[kind] = _growth_of(alone, *(x and _results(x, titles) for x in trials()))
        is_left = any(each.is_left for each in paddings)
        output, values = self._joined(parts, self.growths.get(kind), one, next(iter(rows), None), is_left)
        common = (change for change in outcomes[0].attributes if change.title in titles)
        return output, [change._replace(after=values[change.title]) for change in common]

    def _mark_strays(self, outcomes: list[Outcome]) -> None:
        for stray in (tensor for outcome in outcomes for tensor in outcome.strays):
            self.batch.marks.set(stray, self.batch.marks.of(stray) or KEPT)

    def _trials(self, run: Run, marked: Marked, group: Group, others: list[Any]) -> list[Outcome | None]:
        """Runs one record twice over, and with its batch's padding, only to show how the outputs grow."""
        if any(isinstance(mark, Own) for _, mark in marked):
            return [None, None]
        first, pairs = group.only([0]), list(zip(marked, others, strict=True))
        axes = [getattr(mark, "axis", None) for (_, mark), other in pairs if other is None]
        twice = [
            x if i is None else torch.cat([x, x], i + 1) for x, i in zip(first.tensors, axes, strict=True)
        ]
        columns = [
            np.concatenate([x, x], getattr(mark, "axis", 0)) if isinstance(x, np.ndarray) else x and x * 2
            for (_, mark), x in pairs
        ]
        trials, found = [(replace(first, tensors=twice), columns)], list[Outcome | None]([None, None])
        if any(getattr(mark, "padding", ()) for _, mark in marked):
            whole = [(x, Fitted(()) if isinstance(mark, Fitted) else mark) for x, mark in marked]
            groups = self.batch.splitter.groups(whole)
            trials += [
                (x.only(x.records == first.records), y) for x, y in groups if first.records[0] in x.records
            ]
        with torch.no_grad(), torch.random.fork_rng({x.device for x in first.tensors if x.is_cuda}):
            for place, trial in enumerate(trials):
                with suppress(*_FAILURES):  # as for offsets into flat ids
                    found[place] = run(marked, *trial)[0]
        self._mark_strays([outcome for outcome in found if outcome])
        return found

    def _joined(
        self,
        parts: Sequence[tuple[Records, Any]],
        growth: Any,
        one: One | None,
        source: Rows | None,
        is_left: bool,
    ) -> Any:
        """The groups' outputs as one output for the batch, with its tensors marked."""
        batch, first = self.batch, parts[0][1]
        if any(type(part) is not type(first) for _, part in parts):
            raise NoiseplanError(UNEVEN)
        if isinstance(first, Tensor):
            value, mark = (first.squeeze(0), one) if one else self._tensor(parts, growth, source, is_left)
            batch.marks.set(value, mark)
            return value
        if growth == Growth("list"):
            own = {
                record: self._joined([(records, _row(part, row))], None, One(record), None, False)
                for records, part in parts
                for row, record in enumerate(records.tolist())
            }
            order = dict.fromkeys(source.owners.tolist()) if source else sorted(own)
            return type(first)(entry for record in order for entry in own[record])
        nodes = [opened(part) for _, part in parts]
        if (node := nodes[0]) is None:
            if any(part is not first and not np.array_equal(part, first) for _, part in parts):
                batch.numbers.escape("the numbers that the model returns")
            return first
        if any(other is None or len(other.branches) != len(node.branches) for other in nodes):
            raise NoiseplanError(UNEVEN)
        if not (isinstance(growth, list) and len(growth) == len(node.branches)):
            growth = [None] * len(node.branches)
        opened_parts = [(records, x.branches) for (records, _), x in zip(parts, nodes, strict=True) if x]
        branches = [
            self._joined([(records, own[place]) for records, own in opened_parts], each, one, source, is_left)
            for place, each in enumerate(growth)
        ]
        return node.rebuilt(branches)

    def _tensor(self, pieces: Any, growth: Any, source: Rows | None, is_left: bool) -> tuple[Tensor, Mark]:
        splitter, first = self.batch.splitter, pieces[0][1]
        growth = growth if isinstance(growth, Growth) else Growth("rows" if first.ndim > 1 else "mean")
        if growth.kind == "squeezed":  # A unit of several rows keeps the axis that a single row loses.
            rank = min(x.ndim for _, x in pieces)
            pieces = [
                (records, x.unsqueeze(growth.axis + 1) if x.ndim == rank else x) for records, x in pieces
            ]
        if len({x.ndim for _, x in pieces}) > 1:
            raise NoiseplanError(UNEVEN)
        if growth.is_padded:
            return splitter.joined_positions(pieces, growth.axis, source, is_left, growth.kind == "tiled")
        if growth.kind in ("rows", "squeezed", "tiled"):
            return splitter.joined(pieces, growth.axis, source, is_left, growth.kind == "tiled")
        if len({x.shape[1:] for _, x in pieces}) > 1:
            return first[0], Mixed.by("forward", "returns a tensor with no row for each record")
        shares = splitter.stacked(pieces)
        if growth.kind in ("mixed", "compares"):
            mixed = Mixed.by("forward", "returns a tensor that pairs the records of a batch with each other")
            return shares[0], COMPARES if growth.kind == "compares" else mixed
        if growth.kind == "mean" and not growth.has_varied and safe.is_level(shares, 0):
            return shares[0], Total(lambda: shares, "shared")
        growth.has_varied = True
        if growth.kind == "mean" and shares.is_floating_point():
            return shares.mean(0), Total(lambda: shares, "mean")
        return shares.sum(0), Total(lambda: shares, "sum")


def _results(outcome: Outcome, titles: set[str]) -> Any:
    return outcome.output, {x.title: x.after for x in outcome.attributes if x.title in titles}


def _row(tree: Any, row: int) -> Any:
    return with_tensors(lambda x: x[row : row + 1], tree)


def _growth_of(group: Any, doubled: Any, padded: Any) -> Any:
    """`group` is an output for some records. The others are for the first of them, twice over and padded."""
    if isinstance(group, Tensor) and isinstance(doubled, Tensor):
        growth = _tensor_growth(group.detach(), doubled[0])
        has_grown = isinstance(padded, Tensor) and growth.kind in ("rows", "tiled")
        return replace(
            growth, is_padded=has_grown and padded.shape[growth.axis + 1] > group.shape[growth.axis + 1]
        )
    node, twice, longer = opened(group), opened(doubled), opened(padded)
    if node is None or twice is None:
        return None
    if type(group) in (list, tuple) and len(twice.branches) == 2 * len(node.branches) > 0:
        return Growth("list")
    thirds = longer.branches if longer else repeat(None)
    return [_growth_of(*each) for each in zip(node.branches, twice.branches, thirds, strict=False)]


def _tensor_growth(group: Tensor, doubled: Tensor) -> Growth:
    alone = group[0]
    for axis in range(doubled.ndim):
        if doubled.shape == (*alone.shape[:axis], 2, *alone.shape[axis:]):
            return Growth("squeezed", axis)
    axes = [
        axis for axis, pair in enumerate(zip(alone.shape, doubled.shape, strict=False)) if len(set(pair)) > 1
    ]
    if len(axes) > 1 or alone.ndim != doubled.ndim:
        return Growth("mixed")
    if axes:
        both = widened(doubled.movedim(axes[0], 0))
        is_even = len(both) == 2 * alone.shape[axes[0]] > 2
        is_tiled = is_even and (both[::2] - both[1::2]).norm() < torch.sub(*both.chunk(2)).norm()
        return Growth("tiled" if is_tiled else "rows", axes[0])
    if not alone.ndim and doubled.is_floating_point() and not group.any() and doubled.abs() > 1e-3:
        return Growth("compares")
    return Growth("sum" if widened(doubled).norm() > 1.5 * widened(alone).norm() else "mean")
