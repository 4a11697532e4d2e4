"""Calls the model, or anything that uses it, on each record alone, and returns what a batch would get."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.isolator import Group, Outcome
from noiseplan.gradients.isolation.state import Change
from noiseplan.gradients.isolation.taps import Records
from noiseplan.gradients.trees import flattened, opened, tensors_in
from noiseplan.training.loop import safe, totals
from noiseplan.training.loop.follower import Follower
from noiseplan.training.loop.marks import FOREIGN, Mark, Mixed, One, Own, Rows, Terms, Total, is_public
from noiseplan.training.loop.splitting import Marked

KEPT = Mixed(
    "A tensor from inside the model's forward reaches the gradient from outside it, where its records cannot be "
    "told apart. Return it from forward, or set it as an attribute of a module."
)
COMPARES = Mixed(
    "The loss is zero for each record alone and not for two, so it compares records, as a contrastive loss with "
    "in-batch negatives does. Clipping cannot bound that. Give each record its own negatives."
)
UNEVEN = "The model returns different things for different records, which cannot be joined into a batch."


@dataclass(frozen=True)
class Form:
    """How one of a function's outputs grows with the batch."""

    kind: str
    """"rows", "squeezed", "tiled" or "list" if it does. Otherwise "mean", "sum" or "mixed"."""
    axis: int = 0


@dataclass
class Caller:
    follower: Follower
    forms: dict[Hashable, Any]
    """The run's: for each function and kind of output, a `Form` or nested lists of them."""

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, key: Hashable, seed: int, is_part: bool
    ) -> tuple[Any, list[Change]]:
        """The output, and the attributes that the pass set on the model, with their new values for the batch."""
        follower, marks = self.follower, self.follower.marks
        leaves, rebuilt = flattened((args, kwargs), marks.of)
        found = {id(x): (x, mark) for x in leaves if (mark := self._mark_of(x)) is not None}
        marked = list(found.values())
        call = safe.Call("forward", function, args, kwargs, leaves, marked)
        problem = follower.numbers.suspect(call) or self._problem(marked, is_part)
        if not problem:
            marked += self._level(leaves, found)

        def run(marked: Marked, group: Group, others: list[Any]) -> list[Outcome]:
            def alone(*tensors: Tensor) -> Any:
                waiting = iter(tensors)
                own = {
                    id(x): next(waiting) if y is None else y for (x, _), y in zip(marked, others, strict=True)
                }
                own_args, own_kwargs = rebuilt([own.get(id(leaf), leaf) for leaf in leaves])
                return function(*own_args, **own_kwargs)

            return follower.isolator.run(alone, group, key, seed)

        if problem:
            return self._whole(run, [(x, mark) for x, mark in marked if isinstance(x, Tensor)], problem)
        try:
            return self._apart(run, marked, key)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            certain = [(x, mark) for x, mark in marked if not (isinstance(mark, Rows) and mark.is_blank)]
            if len(certain) in (0, len(marked)) or isinstance(error, torch.OutOfMemoryError):
                raise
            return self._apart(run, certain, key)  # A size was the batch's only by chance.

    def _mark_of(self, value: Any) -> Mark | None:
        mark = None if id(value) in self.follower.isolator.positions else self.follower.mark_of(value)
        return totals.completed(mark, len(self.follower.splitter.sizes)) if isinstance(mark, Terms) else mark

    def _problem(self, marked: Marked, is_part: bool) -> Mixed | None:
        marks = [mark for _, mark in marked if not totals.is_neutral(mark)]
        if mixed := next((mark for mark in marks if isinstance(mark, Mixed)), None):
            return mixed
        ones = [mark for mark in marks if isinstance(mark, One)]
        if any(isinstance(mark, Total) for mark in marks):
            return Mixed.by("forward", "is given a statistic of the whole batch")
        if ones and not all(mark == ones[0] or is_public(mark) for mark in marks):
            return Mixed.by("forward", "is given the pieces of different records")
        # A part may compute something for all records, such as the embeddings of the positions.
        return None if marks or (is_part and torch.is_grad_enabled()) else FOREIGN

    def _level(self, leaves: list[Any], found: dict[int, Any]) -> Marked:
        """The public tensors that were repeated for each row, such as `positions.expand(len(x), -1)`."""
        numbers, level = self.follower.numbers, {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and id(leaf) not in found and leaf.ndim > 1 and numbers.rows > 1:
                axis = numbers.row_axis(leaf.shape[:1], place)
                if axis is not None and safe.is_level(leaf, 0) and not leaf.requires_grad:
                    level[id(leaf)] = leaf, self.follower.blank(0)
        return list(level.values())

    def _whole(self, run: Any, marked: Marked, problem: Mixed) -> tuple[Any, list[Change]]:
        """Inputs that cannot be split pass as if they were one record. No gradient may come of that."""
        group = Group(np.zeros(1, np.int64), [x[None] for x, _ in marked])
        [outcome] = run(marked, group, [None] * len(marked))
        leaves, rebuilt = flattened(outcome.output)
        leaves = [x.squeeze(0) if isinstance(x, Tensor) else x for x in leaves]
        for tensor in tensors_in((leaves, outcome.strays)):
            if marked or tensor.requires_grad or problem is not FOREIGN:
                self.follower.marks.set(tensor, problem)
        return rebuilt(leaves), []

    def _apart(self, run: Any, marked: Marked, key: Hashable) -> tuple[Any, list[Change]]:
        follower = self.follower
        one = next((mark for _, mark in marked if isinstance(mark, One)), None)
        marked = [(x, mark) for x, mark in marked if not (one and isinstance(mark, Rows))]
        groups = list(follower.splitter.groups(marked, unpadded=True))
        outcomes = [outcome for group, others in groups for outcome in run(marked, group, others)]
        for stray in (tensor for outcome in outcomes for tensor in outcome.strays):
            follower.marks.set(stray, follower.marks.of(stray) or KEPT)
        titles = set.intersection(*({change.title for change in x.attributes} for x in outcomes))

        def everything(outcome: Outcome) -> Any:
            return outcome.output, {x.title: x.after for x in outcome.attributes if x.title in titles}

        parts = [(outcome.records, everything(outcome)) for outcome in outcomes]
        rows = sorted((mark for _, mark in marked if isinstance(mark, Rows)), key=lambda mark: mark.is_blank)
        form = None
        if not one:
            kind = key, tuple(x.axis for x in rows), tuple(x.ndim for x in tensors_in(parts[0][1]))
            if kind not in self.forms:
                self.forms[kind] = self._tried(run, marked, *groups[0], everything, outcomes)
            form = self.forms[kind]
        is_left = any(padding.is_left for mark in rows for padding in mark.padding)
        output, values = self._joined(parts, form, one, next(iter(rows), None), is_left)
        return output, [
            x._replace(after=values[x.title]) for x in outcomes[0].attributes if x.title in titles
        ]

    def _tried(
        self,
        run: Any,
        marked: Marked,
        group: Group,
        others: list[Any],
        everything: Any,
        outcomes: list[Outcome],
    ) -> Any:
        """Finds the outputs' forms, from one record alone and twice over. That changes no record's gradient."""
        first, doubled = group.only([0]), None
        pairs = list(zip(marked, others, strict=True))
        axes = [getattr(mark, "axis", None) for (_, mark), other in pairs if other is None]
        twice = [
            x if axis is None else torch.cat([x, x], axis + 1)
            for x, axis in zip(first.tensors, axes, strict=True)
        ]
        columns = [x * 2 if isinstance(x, list | tuple) else x for x in others]
        devices = {x.device for x in first.tensors if x.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(devices):
            if not any(isinstance(mark, Own) for _, mark in marked):
                try:
                    doubled = everything(run(marked, Group(first.records, twice), columns)[0])
                except (RuntimeError, ValueError, IndexError, AssertionError):
                    doubled = None  # as for offsets into flat ids
        outcome = next(x for x in outcomes if x.records[0] == first.records[0])
        is_zero = not any(x.any() for each in outcomes for x in tensors_in(each.output) if x.ndim == 1)
        return _form_of(everything(outcome), doubled, is_zero)

    def _joined(
        self,
        parts: Sequence[tuple[Records, Any]],
        form: Any,
        one: One | None,
        source: Rows | None,
        is_left: bool,
    ) -> Any:
        follower, first = self.follower, parts[0][1]
        if any(type(part) is not type(first) for _, part in parts):
            raise NoiseplanError(UNEVEN)
        if isinstance(first, Tensor):
            value, mark = (first.squeeze(0), one) if one else self._tensor(parts, form, source, is_left)
            follower.marks.set(value, mark)
            return value
        if form == Form("list"):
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
                follower.numbers.escape("the numbers that the model returns")
            return first
        if any(other is None or len(other.branches) != len(node.branches) for other in nodes):
            raise NoiseplanError(UNEVEN)
        forms = (
            form
            if isinstance(form, list) and len(form) == len(node.branches)
            else [None] * len(node.branches)
        )
        branches = [
            self._joined(
                [
                    (records, other.branches[i])
                    for (records, _), other in zip(parts, nodes, strict=True)
                    if other
                ],
                each,
                one,
                source,
                is_left,
            )
            for i, each in enumerate(forms)
        ]
        return node.rebuilt(branches)

    def _tensor(self, pieces: Any, form: Any, source: Rows | None, is_left: bool) -> tuple[Tensor, Mark]:
        splitter, first = self.follower.splitter, pieces[0][1]
        form = form if isinstance(form, Form) else Form("rows" if first.ndim > 1 else "mean")
        if form.kind == "squeezed":  # A unit of several rows keeps the axis that a single row loses.
            rank = min(x.ndim for _, x in pieces)
            pieces = [(records, x.unsqueeze(form.axis + 1) if x.ndim == rank else x) for records, x in pieces]
        if len({x.ndim for _, x in pieces}) > 1:
            raise NoiseplanError(UNEVEN)
        if form.kind in ("rows", "squeezed", "tiled"):
            value, rows = splitter.joined(pieces, form.axis, source, is_left, form.kind == "tiled")
            return value, rows
        if len({x.shape[1:] for _, x in pieces}) > 1:
            return first[0], Mixed.by("forward", "returns a tensor with no row for each record")
        shares = splitter.stacked(pieces)
        if form.kind in ("mixed", "compares"):
            mixed = Mixed.by("forward", "returns a tensor that pairs the records of a batch with each other")
            return shares[0], COMPARES if form.kind == "compares" else mixed
        if form.kind == "shared":
            return shares[0], Total(lambda: shares, "shared")
        is_mean = form.kind == "mean" and shares.is_floating_point()
        return shares.mean(0) if is_mean else shares.sum(0), Total(
            lambda: shares, "mean" if is_mean else "sum"
        )


def _row(tree: Any, row: int) -> Any:
    leaves, rebuilt = flattened(tree)
    return rebuilt([x[row : row + 1] if isinstance(x, Tensor) else x for x in leaves])


def _form_of(group: Any, doubled: Any, is_zero: bool) -> Any:
    """`group` is an output for some records, and `doubled` is that for the first of them twice over."""
    if isinstance(group, Tensor) and isinstance(doubled, Tensor):
        return _tensor_form(group.detach(), doubled[0], is_zero)
    node, other = opened(group), opened(doubled)
    if node is None or other is None:
        return None
    if type(group) in (list, tuple) and len(other.branches) == 2 * len(node.branches) > 0:
        return Form("list")
    return [_form_of(*pair, is_zero) for pair in zip(node.branches, other.branches, strict=False)]


def _tensor_form(group: Tensor, doubled: Tensor, is_zero: bool) -> Form:
    alone = group[0]
    if doubled.ndim == alone.ndim + 1:
        return Form(
            "squeezed",
            next((i for i, n in enumerate(alone.shape) if n != doubled.shape[i]), alone.ndim)
            if doubled.shape[0] != 2
            else 0,
        )
    axes = (
        [axis for axis, size in enumerate(alone.shape) if size != doubled.shape[axis]]
        if doubled.ndim == alone.ndim
        else [0, 0]
    )
    if len(axes) > 1:
        return Form("mixed")
    if axes:
        both = doubled.movedim(axes[0], 0).double()
        is_even = len(both) == 2 * alone.shape[axes[0]] > 2
        is_tiled = is_even and (both[::2] - both[1::2]).norm() < torch.sub(*both.chunk(2)).norm()
        return Form("tiled" if is_tiled else "rows", axes[0])
    if not alone.ndim and is_zero and doubled.is_floating_point() and doubled.abs() > 1e-3:
        return Form("compares")
    if torch.allclose(doubled, alone) and len(group) > 1 and safe.is_level(group, 0):
        return Form("shared")
    return Form("sum" if doubled.double().norm() > 1.5 * alone.double().norm() else "mean")
