"""Runs the loop's operations on one batch, and works out whose each result is.

An operation keeps the records apart if `safe.py` lists it. Any other is run on each record alone, and that
result is used if it is what the whole batch gives. Whatever is left is `Mixed`.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients import operations
from noiseplan.gradients.isolation.isolator import Isolator
from noiseplan.gradients.isolation.state import State, kept
from noiseplan.gradients.losses import own_mean, widened
from noiseplan.gradients.trees import tensors_in
from noiseplan.training.loop import padding, safe, totals
from noiseplan.training.loop.marks import Mark, Marks, Mixed, One, Own, Padding, Rows, Terms, Total, is_public
from noiseplan.training.loop.numbers import CONSTRUCTORS, STAY_IN_TORCH, Numbers, exit_at
from noiseplan.training.loop.safe import Call
from noiseplan.training.loop.splitting import Pieces, Splitter

_SIZES = {"shape", "size", "len", "numel", "nelement", "stride", "nbytes"}
_FACTS = _SIZES | {"dim", "ndim", "ndimension", "element_size", "itemsize", "get_device", "_version", "hash"}
_FACTS |= {"storage_offset", "output_nr", "dense_dim", "sparse_dim", "dlpack_device"}
_LEAVING = operations.LEAVING | {"repr", "format"}
_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
"""They take only a type, a device or a shape from their second tensor."""
_OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "random"}
_ALIASING = {"grad", "grad_fn", "_base", "retain_grad", "record_stream", "share_memory"}
BRANCH = "Choose for each record with torch.where, or branch after backward()."
CROSSED = "Give outputs and targets one shape, as with squeeze(1), and compare each record only with itself."
SHARDED = (
    "The loss reads a sharded parameter outside the model. Compute that term in the forward of the "
    "parameter's own module, or use the optimizer's weight_decay."
)


class Follower:
    def __init__(self, isolator: Isolator, marks: Marks, numbers: Numbers, splitter: Splitter) -> None:
        self.isolator, self.marks, self.numbers, self.splitter = isolator, marks, numbers, splitter
        self.state = State(isolator.model)
        self.padded_lengths: dict[int, Padding] = {}
        self.stretched = padding.Stretched()
        self.early_division: tuple[Mixed, bool] | None = None
        """Of rows by what may be the batch's size, and whether they had a gradient."""
        self.problem: Mixed | None = None
        """Of every later backward pass, whatever its loss."""
        self.has_used_padding = False
        self.held: list[Tensor] = []
        """Tensors that only torch refers to, and whose marks must not be forgotten."""
        self.arrays: dict[int, np.ndarray] = {}
        """The batch's NumPy arrays, by their addresses."""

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

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        name = operations.named(func)[0]
        if not args and operations.named(func)[1]:  # as torch.nn.init names its target
            args, kwargs = (next(iter(kwargs.values())),), dict(list(kwargs.items())[1:])
        values = [*args, *kwargs.values()]
        if name in _LIKE:
            values = values[:1]
        elif name.partition("_")[0] == "new" or (name in _OVERWRITING and operations.named(func)[1]):
            values = values[1:]
        operands = operations.operands(values, lambda x: self.marks.of(x) and not list(tensors_in(x[:1])))
        marked = [(x, mark) for x in operands if (mark := self.mark_of(x)) is not None]
        return Call(name, func, args, kwargs, operands, marked)

    def run(self, call: Call) -> Any:
        if (
            call.name in _FACTS
            or call.name in _ALIASING
            or (call.name.startswith("is_") and call.name not in _LEAVING)
        ):
            if call.name in _SIZES and call.marked:
                self._size_read(call)
            return call()
        if call.name == "register_hook" and not all(is_public(mark) for _, mark in call.marked):
            return call.func(call.args[0], partial(self._look, call.argument(1, "hook"), Mixed.by(call.name)))
        if len(self.splitter.sizes) == 1 and call.name not in _LEAVING | {"detach", "data"}:
            call = self._with_own_shares(call)
        targets = call.targets
        is_stretched = self.stretched.makes(call, self.numbers.is_length)
        suspicion = self.numbers.suspect(call) or self._sized(call) or self.stretched.problem(call)
        suspicion = suspicion or padding.reshapes_in_place(call)
        if targets and (suspicion or not all(is_public(mark) for _, mark in call.marked)):
            for target in targets:
                if held := self.state.tensors.get(operations.memory_of(target)):
                    raise kept(held[0])
        before = [self.marks.of(target) for target in targets]
        if suspicion:
            result, mark = call(), suspicion
        else:
            result, mark = (self._unpadded if padding.may_read_padding(call) else self._marked)(call)
        if not targets and padding.paddings(call):
            result = padding.own_pieces(call, result, mark)
        outputs = targets or [x for x in operations.operands([result]) if isinstance(x, Tensor)]
        if is_stretched:
            self.stretched.update(outputs)
        if not outputs and not all(is_public(mark) for _, mark in call.marked):
            self._left_torch(call, result)
        for output, own in zip(
            outputs, mark if isinstance(mark, list) else [mark] * len(outputs), strict=False
        ):
            own = suspicion or self._settled(call, output, own)
            if isinstance(own, Mixed) and not targets and output.numel() == 1 and not suspicion:
                own = replace(own, shares=self._answers(call))
            if targets:
                self._written(call, output, before[0], own)
            elif not any(output is x for x in call.operands):  # A cast may return its operand.
                self.marks.set(output, own)
        return result

    def unseen(self, call: Call, result: Any) -> None:
        """For a kernel that has run without passing `run`."""
        if operations.is_an_exchange(call.func):
            return self._received(call, result)
        mark: Mark | None = self.numbers.suspect(call)
        if call.name == "lift_fresh" and (array := self.arrays.get(result.data_ptr())) is not None:
            mark = self.marks.of(array) if array.shape == result.shape else mark
        elif call.name in ("detach", "alias") and call.marked:  # as in Variable(x) or nn.Parameter(x)
            mark = self.marks.of(call.args[0])
        elif not all(is_public(mark) for _, mark in call.marked):
            mark = Mixed.by(call.name, "runs where it cannot be followed, as in TorchScript")
            if isinstance(result, int | float):
                self.numbers.escape(exit_at(call.name), result)
        for target in call.targets if isinstance(mark, Mixed) else ():
            self.marks.spoil(target, mark)  # type: ignore[arg-type]
        for output in operations.operands([result]) if mark else ():
            if isinstance(output, Tensor):
                self.marks.set(output, mark)

    def _received(self, call: Call, result: Any) -> None:
        """An exchange writes into its first argument. That may be the loss itself, summed for a log."""
        mixed = Mixed.by(call.name, "takes values from another process", "Exchange them after step().")
        self.numbers.escape(exit_at(call.name))
        for tensor in operations.operands([call.args[0], result]):
            if isinstance(tensor, Tensor):
                if held := self.state.tensors.get(operations.memory_of(tensor)):
                    raise NoiseplanError(
                        f"An exchange between processes writes into {held[0]} while a batch is out, and what "
                        "arrives could come from another's records. Exchange it after step()."
                    )
                self.marks.spoil(tensor, mixed, spares_totals=True)

    def before_exchange(self, args: Any) -> None:
        """In a batch of one record, a number that is sent becomes a total, whose share is a copy of it."""
        sent = {operations.memory_of(x) for x in operations.operands(args) if isinstance(x, Tensor)}
        for number in self.marks.single_numbers() if len(self.splitter.sizes) == 1 else ():
            if operations.memory_of(number) in sent:
                self.marks.set(number, Total(partial(Tensor.unsqueeze, number.clone(), 0), "mean"))

    def _with_own_shares(self, call: Call) -> Call:
        """In a batch of one record, a loss gets that record's share in place of what an exchange summed."""
        sent = {id(x): m for x, m in call.marked if isinstance(m, Total) and not totals.is_neutral(m)}
        if not (sent and any(x.requires_grad for x in tensors_in(call.operands))):
            return call
        if any(id(x) in sent for x in call.targets):
            return call
        shares = {key: total.shares()[0] for key, total in sent.items()}
        for share in shares.values():
            self.marks.set(share, One(0))
        return self.call(call.func, *operations.replaced((call.args, call.kwargs), shares))

    def is_padded_length(self, number: Any) -> bool:
        """Or that of all the batch's positions. A causal model's loss has one position fewer."""
        lengths = [n - fewer for n in self.padded_lengths for fewer in (0, 1)]
        sizes = [*lengths, *(n * self.numbers.rows for n in lengths)]
        return bool(sizes) and number != self.numbers.rows and self.numbers.is_size(number, sizes, "length")

    def by_record(self, call: Call, unpadded: bool = False) -> Pieces | None:
        """The result for each record alone, if there is one, and it is one tensor."""
        found = self._outputs_by_record(call, unpadded)
        return found[0] if found and len(found) == 1 else None

    def _outputs_by_record(self, call: Call, unpadded: bool = False) -> list[Pieces] | None:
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
            return [x for x in operations.operands([call.func(*args, **kwargs)]) if isinstance(x, Tensor)]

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

    def _answers(self, call: Call) -> Callable[[], Tensor | None] | None:
        """What each record alone would get, in case Python branches on the result."""
        if not all(
            isinstance(mark, Rows | Total) or getattr(mark, "shares", None) for _, mark in call.marked
        ):
            return None

        def answers() -> Tensor | None:
            with torch.no_grad():
                pieces = self.by_record(call)
            return (
                self.splitter.stacked(pieces)
                if pieces and all(x[0].numel() == 1 for _, x in pieces)
                else None
            )

        return answers

    def _look(self, hook: Callable[[Tensor], Any], mixed: Mixed, gradient: Tensor) -> None:
        """A hook may log a batch's gradient. What it made of it could mix the records."""
        self.marks.set(seen := gradient.clone(), mixed)
        if hook(seen) is not None:
            raise NoiseplanError(mixed.problem)

    def _copies(self, parameter: Tensor) -> Tensor:
        pieces = self.by_record(Call("view", Tensor.view_as, (parameter, parameter), {}, [], []))
        assert pieces
        return self.splitter.stacked(pieces)

    def _marked(self, call: Call) -> tuple[Any, Any]:
        """The result, and its mark or one for each of its tensors."""
        if not call.marked or call.name in _LEAVING:
            return self._public(call)
        if reordered := self._reordered(call):
            return call(), reordered
        if call.name not in ("add", "radd") or not all(isinstance(m, One | Terms) for _, m in call.marked):
            count = len(self.splitter.sizes)
            call.marked = [
                (x, totals.completed(m, count) if isinstance(m, Terms) else m) for x, m in call.marked
            ]
        marks = [mark for _, mark in call.marked]
        if mixed := next((mark for mark in marks if isinstance(mark, Mixed)), None):
            return call(), mixed
        if any(isinstance(mark, Own) for mark in marks):
            return call(), Mixed.by(call.name, "takes a field that collate_fn computed from the whole batch")
        if not all(isinstance(mark, Total) for mark in marks) or all(map(totals.is_neutral, marks)):
            self._note_division(call)
        if all(isinstance(mark, Total) for mark in marks):
            return totals.of_totals(self, call)
        if any(isinstance(mark, One | Terms) for mark in marks):
            return self._of_single_records(call)
        if not all(isinstance(mark, Rows) or totals.is_neutral(mark) for mark in marks):
            return call(), Mixed.by(call.name, "combines the records with a statistic of their whole batch")
        if found := totals.reduced(self, call):
            return found
        if all(isinstance(mark, Rows) for mark in marks) and (rule := safe.rule_for(call)):
            result = call()
            shown = next(iter(call.targets), result)
            shown = shown[0] if isinstance(shown, tuple) and safe.is_pointwise(call.name) else shown
            if not isinstance(shown, Tensor | tuple | list):
                return result, None
            if mark := rule(call, shown, self.splitter):
                return result, mark
        return self._unlisted(call)

    def _public(self, call: Call) -> tuple[Any, Mark | None]:
        result = call()
        if call.name in safe.BLANK and isinstance(result, Tensor) and self.numbers.rows > 1:
            axis = self.numbers.row_axis(result.shape)
            tensors = [x for x in call.operands if isinstance(x, Tensor)]
            if axis is not None and all(x.shape == result.shape and safe.is_level(x, axis) for x in tensors):
                self._note_division(call)
                return result, self.blank(axis)
        return result, None

    def blank(self, axis: int) -> Rows:
        sizes = self.splitter.sizes
        return Rows(axis, np.arange(len(sizes)).repeat(sizes), is_blank=True)

    def _of_single_records(self, call: Call) -> tuple[Any, Any]:
        others = [mark for _, mark in call.marked if not is_public(mark) and not totals.is_neutral(mark)]
        if not all(isinstance(mark, One) and mark == others[0] for mark in others):
            return totals.of_several(self, call)
        if len(self.splitter.sizes) > 1 and not all(self._is_whole(x, call, others[0]) for x in call.targets):
            return call(), Mixed.by(call.name, "writes one record into a tensor that is not its own")
        call.marked = [(x, mark) for x, mark in call.marked if not isinstance(mark, Rows)]
        if all(isinstance(mark, One) for _, mark in call.marked):
            own = own_mean(call.func, call.args, call.kwargs)
            return call() if own is None else own, others[0]
        if not (found := self._outputs_by_record(call)):
            return call(), Mixed.by(call.name)
        return self._delivered(call, call(), [pieces[0][1][0] for pieces in found]), others[0]

    def _is_whole(self, target: Tensor, call: Call, one: Mark) -> bool:
        """Whether all of the target becomes that record's, as a running total does."""
        mark = self.marks.of(target)
        return mark == one or (mark is None and target._base is None and safe.is_pointwise(call.name))

    def _unlisted(self, call: Call) -> tuple[Any, Any]:
        is_in_place = bool(call.targets)
        local = _with_local_rows(call)
        found = self._outputs_by_record(local)
        if not found and any(map(_is_blank, call.marked)) and not all(map(_is_blank, call.marked)):
            # Its size may be the batch's only by chance.
            found = self._outputs_by_record(
                replace(local, marked=[x for x in local.marked if not _is_blank(x)])
            )
        before = _random_state(call)
        with torch.no_grad():
            args = (
                (call.args[0].clone(), *call.args[1:])
                if is_in_place and "out" not in call.kwargs
                else call.args
            )
            result = call.func(*args, **call.kwargs) if found else None
        wholes = [args[0]] if is_in_place and "out" not in call.kwargs else operations.operands([result])
        wholes = [x for x in wholes if isinstance(x, Tensor)]
        if not found or len(found) != len(wholes):
            return call(), Mixed.by(call.name)
        has_drawn = operations.draws(call.name) or not torch.equal(before, _random_state(call))
        source = min((pair for pair in call.marked if isinstance(pair[1], Rows)), key=_is_blank)[1]
        joined = [
            self._like(whole, pieces, source, has_drawn) for whole, pieces in zip(wholes, found, strict=True)
        ]
        if not all(joined):
            return call(), Mixed.by(call.name)
        values, marks = zip(*joined, strict=True)
        return self._delivered(call, result, list(values)), list(marks)

    def _unpadded(self, call: Call) -> tuple[Any, Any]:
        """`_marked`, for a call that may read the padding. It runs again on each record without any."""
        local, targets = _with_local_rows(call), call.targets
        found = self._outputs_by_record(local, unpadded=True) if targets else None
        source, (_, _, first) = call.marked[0][1], padding.paddings(call)[0]
        result, marks = self._marked(call)
        if not isinstance(marks, Rows | list):
            return result, marks
        wholes = targets or [x for x in operations.operands([result]) if isinstance(x, Tensor)]
        marks = marks if isinstance(marks, list) else [marks] * len(wholes)
        if first.is_real is not None and all(
            np.array_equal(getattr(m, "owners", ()), source.owners) for m in marks
        ):
            return result, marks  # Positions are rows here, and each was computed by itself.
        found, values = (found if targets else self._outputs_by_record(local, unpadded=True)) or [], []
        for place, (whole, pieces, mark) in enumerate(zip(wholes, found, marks, strict=False)):
            if not isinstance(mark, Rows) or any(x.ndim != whole.ndim + 1 for _, x in pieces):
                break
            value, own = self.splitter.joined(pieces, mark.axis, mark, first.is_left)
            if value.shape != whole.shape:
                break
            for each in own.padding if targets else ():  # Logs may look for what the padding was set to.
                value = value.where(padding.real_entries(whole, own, each), whole.detach())
            values.append(value)
            marks[place] = replace(mark, padding=own.padding)
        if len(values) < len(wholes):
            return result, Mixed.by(call.name, padding.FAULT, padding.REMEDY)
        return self._delivered(call, result, values), marks

    def _like(
        self, whole: Tensor, pieces: Pieces, source: Rows, has_drawn: bool
    ) -> tuple[Tensor, Mark] | None:
        """The records' own results as one tensor, if that is the whole batch's result."""
        shapes = np.array([x.shape[1:] for _, x in pieces if x.ndim == whole.ndim + 1]).reshape(
            -1, whole.ndim or 1
        )
        if any(x.ndim != whole.ndim + 1 for _, x in pieces):
            return None
        axes: Any = np.flatnonzero((shapes != whole.shape).any(0)) if whole.ndim else []
        if len(axes) == 1 or (not len(axes) and len(source.owners) == len(pieces) == 1 and whole.ndim):
            for is_tiled in (False, True):
                value, rows = self.splitter.joined(
                    pieces, int(next(iter(axes), 0)), source, is_tiled=is_tiled
                )
                if value.shape == whole.shape and (has_drawn or _is_close(value, whole)):
                    return value, rows
        elif not len(axes) and not has_drawn:
            shares = self.splitter.stacked(pieces)
            if shares.is_floating_point() and _is_close(total := shares.sum(0), whole):
                return total, Total(lambda: shares, "sum")
        return None

    def _delivered(self, call: Call, result: Any, values: list[Tensor]) -> Any:
        """`result` with `values` as its tensors."""
        if targets := call.targets:
            for target, value in zip(targets, values, strict=False):
                target.copy_(value)
            return None if call.name == "setitem" else targets[0]
        if isinstance(result, Tensor):
            return values[0]
        waiting = iter(values)
        entries = [next(waiting) if isinstance(x, Tensor) else x for x in result]
        return getattr(type(result), "_make", type(result))(entries)

    def _reordered(self, call: Call) -> Mark | None:
        """For `x[order]`, with an order that was computed from the batch."""
        if call.name != "getitem" or not isinstance(rows := call.mark_of(call.args[0]), Rows) or rows.axis:
            return None
        if rows.is_blank or not safe.is_permutation(call.args[1], rows, self.splitter):
            return None
        return Rows(0, rows.owners[call.args[1].cpu().numpy()])

    def _sized(self, call: Call) -> Mixed | None:
        """The batch's size may scale a sum or the rows, which is dealt with elsewhere, and nothing else."""
        if not safe.is_pointwise(call.name) or (call.name in safe.SCALING and call.marked):
            return None
        kind = "multiple" if call.name in CONSTRUCTORS else "rows"
        if len(self.splitter.sizes) > 1 and any(
            self.numbers.is_size(x, [self.numbers.rows], kind) for x in call.operands
        ):
            return Mixed.by(call.name, "computes with what may be the batch's size")
        return None

    def _note_division(self, call: Call) -> None:
        if call.name not in safe.SCALING | {"full", "new_full"} or len(self.splitter.sizes) == 1:
            return
        for number in call.operands:
            is_scale = call.name in safe.SCALING or isinstance(number, float)
            if is_scale and self.numbers.is_size(number, [self.numbers.rows]) and not self.early_division:
                mixed = Mixed.by(call.name, "scales the records by what may be the batch's size")
                self.early_division = mixed, any(getattr(x, "requires_grad", False) for x, _ in call.marked)

    def _settled(self, call: Call, output: Tensor, mark: Mark | None) -> Mark | None:
        """Adds what follows from all the operands: the padding, the reason for a refusal, and being blank."""
        if call.marked and all(map(_is_blank, call.marked)):
            return replace(mark, is_blank=True) if isinstance(mark, Rows) else None
        self.has_used_padding |= call.name not in ("to", "detach") and any(
            getattr(m, "padding", ()) for _, m in call.marked
        )
        if isinstance(mark, Rows) and call.marked:
            numbers = (
                [x for x in call.operands if isinstance(x, int | float)] if call.name in safe.DIVIDING else []
            )
            if any(map(self.is_padded_length, numbers)):
                return Mixed.by(call.name, padding.FAULT, padding.REMEDY)
            if not self.padded_lengths:
                return mark
            return padding.followed(
                call, output, mark, self.padded_lengths if self.stretched.read_by(call) else {}
            )
        if mark is safe.CROSSES:
            return Mixed.by(call.name, "pairs every record with every other", CROSSED)
        return Mixed.by(call.name) if mark is safe.MIXES else mark

    def _written(self, call: Call, target: Tensor, before: Mark | None, after: Mark | None) -> None:
        """A write that changes whose a tensor is also changes its views, which are not followed."""
        is_same = before is after or (isinstance(before, One) and before == after)
        if isinstance(before, Rows) and isinstance(after, Rows) and (after.is_blank or not before.is_blank):
            is_same = before.axis == after.axis and np.array_equal(before.owners, after.owners)
        if isinstance(before, Rows) and is_public(after) and call.name in _OVERWRITING:
            return
        if not is_same and not is_public(after) and call.name not in safe.RESHAPING | safe.MOVING:
            mixed = (
                after
                if isinstance(after, Mixed)
                else Mixed.by(call.name, "writes into a tensor that has views")
            )
            self.marks.spoil(target, mixed)
        if after is not None or call.name not in _OVERWRITING:
            self.marks.set(target, after)

    def _size_read(self, call: Call) -> None:
        (value, mark), lengths = call.marked[0], set[int]()
        axes = range(value.ndim)
        if call.name == "len" or (axis := call.argument(1, "dim")) is not None:
            axes = axes[:1] if call.name == "len" else axes[axis:][:1]
        private = {getattr(mark, "axis", 0)}
        for each in getattr(mark, "padding", ()):
            private.add(each.axis)
            if each.axis in axes:
                lengths.add(value.shape[each.axis])
        if not isinstance(mark, One | Total) and private.intersection(axes) and len(self.splitter.sizes) > 1:
            fixed = (value.shape[axis] for axis in axes if axis not in private)
            self.numbers.read_sizes(exit_at(call.name), fixed, lengths)
        else:
            self.numbers.read_fixed(value.shape[axis] for axis in axes)
        is_picked = isinstance(mark, Rows) and not self.splitter.is_regular(mark)
        if is_picked or (
            isinstance(mark, Mixed) and call.args[0].ndim and len(call.args[0]) != self.numbers.rows
        ):
            self.numbers.escape(
                exit_at(call.name), [*call.args[0].shape[: getattr(mark, "axis", 0) + 1]][-1:]
            )

    def _branched(self, call: Call, answer: bool) -> None:
        """Python may branch on the batch only where each record alone would take the same branch."""
        if call.name in ("equal", "allclose"):
            is_agreed = answer
        else:
            shares = getattr(call.marked[0][1], "shares", None)
            own = shares and call.name in ("__bool__", "is_nonzero", "item") and shares()
            is_agreed = isinstance(own, Tensor) and bool((own.bool() == answer).all())
        if not is_agreed and not self.problem and not _is_in_a_metric():
            self.problem = Mixed.by(
                "if", "branches on the batch, where its records alone would not agree", BRANCH
            )

    def _left_torch(self, call: Call, result: Any) -> None:
        mark = call.marked[0][1]
        if (
            isinstance(result, bool)
            and call.name in _LEAVING
            and not all(isinstance(each, One) for _, each in call.marked)
        ):
            self._branched(call, result)
        if isinstance(result, bool | str | None | torch.dtype | torch.device | torch.layout):
            return
        if len(self.splitter.sizes) > 1:
            self.numbers.escape(exit_at(call.name), result)
        is_column = call.name == "tolist" and isinstance(mark, Rows) and not mark.axis
        if isinstance(result, list | np.ndarray):
            self.marks.set(
                result,
                mark
                if is_column or isinstance(mark, One)
                else Mixed.by(call.name, "takes the batch out of torch", STAY_IN_TORCH),
            )


def _is_in_a_metric() -> bool:
    """torchmetrics branches on the batch only to update its totals."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__") == "torchmetrics.metric" for frame in frames)


def _is_blank(pair: tuple[Any, Mark]) -> bool:
    return isinstance(pair[1], Rows) and pair[1].is_blank


def _with_local_rows(call: Call) -> Call:
    """In `x[torch.arange(len(x)), y]`, each record counts its own rows."""
    index, rows = (
        call.args[1] if len(call.args) > 1 else None,
        call.mark_of(call.args[0]) if call.args else None,
    )
    if (
        call.name not in ("getitem", "setitem")
        or type(index) is not tuple
        or getattr(rows, "axis", None) != 0
    ):
        return call
    if not isinstance(index[0], Tensor | range | list) or call.mark_of(index[0]):
        return call
    counter = torch.as_tensor(index[0])
    if counter.flatten().tolist() != list(range(len(call.args[0]))) or len(counter) != counter.numel():
        return call

    def local(values: Tensor, others: tuple[Any, ...], *rest: Any) -> Any:
        return call.func(values, (counter[: len(values)], *others), *rest)

    local.__name__ = call.func.__name__
    return replace(call, func=local, args=(call.args[0], index[1:], *call.args[2:]))


def _random_state(call: Call) -> Tensor:
    device = next((x.device for x in call.operands if isinstance(x, Tensor)), torch.device("cpu"))
    return (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )


def _is_close(own: Tensor, whole: Tensor) -> bool:
    """Kernels round differently for different shapes. Either way, the records' own result is safe."""
    if not (whole.is_floating_point() or whole.is_complex()):
        return torch.equal(own, whole)
    one, other = (widened(x.detach()).nan_to_num(0, 0, 0) for x in (own, whole))
    slack = max(torch.finfo(x.dtype).eps for x in (own, whole)) ** 0.5 * 2
    return bool((one - other).norm() <= slack * other.norm() + 1e-6)
