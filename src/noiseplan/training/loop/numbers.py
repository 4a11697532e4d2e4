"""Plain numbers, which carry no mark: those that may have come from the batch's values, or from its size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noiseplan.gradients.operations import operands, users_line
from noiseplan.training.loop import program
from noiseplan.training.loop.marks import Call, Mixed, Total
from noiseplan.training.loop.padding import indexed_positions
from noiseplan.training.loop.safe import BLANK, DIVIDING, RESHAPING, SCALING, is_pointwise

HUGE = torch.finfo(torch.float16).max
"""Masks use numbers this large, and no function of a size gives one."""
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "lift_fresh", "lift_fresh_copy"}
IGNORED = -100
"""The label that losses skip."""
_FILLING = {"full", "new_full", "fill", "setitem", "forward"}
_INERT = (Number, Tensor, str, NoneType, EllipsisType, range, torch.dtype, torch.device, torch.layout)
_INERT += (torch.memory_format, torch.Generator)  # type: ignore[assignment]
STAY_IN_TORCH = (
    "Keep the computation in torch's operations, or move it into the dataset or collate_fn. If the value is "
    "only logged, read it after backward()."
)


BEFORE_THE_SIZE = (
    "Compute the number before the loop reads the batch's shape, or inside the model's forward, where a "
    "batch is one record."
)
_TAKING_SIZES = RESHAPING | BLANK | {"arange", "eye", "expand", "repeat", "getitem"}


class Read(NamedTuple):
    """The user's code has read a size that depends on the other records."""

    site: program.Site
    how: str
    lengths: set[int]
    """The padded lengths among them."""


class Numbers:
    """Once a value or a size of the batch is out, a number is trusted only if the program had it before."""

    def __init__(self, is_size_secret: bool) -> None:
        self.is_size_secret = is_size_secret
        self._constants: set[tuple[Any, ...]] = set()
        """Numbers that a place in the program has used while they could not be the batch's."""
        self._near: set[Any] = set()
        self._far: set[Any] = set()
        """The program's settings before the batch was read: in its variables, and deep in its objects."""
        self._uses_far = False
        """The search for far settings takes milliseconds, so it is repeated only for loops that use some."""
        self.begin(0)

    def begin(self, rows: int) -> None:
        self.rows, self.size_was_read, self.holds_text = rows, False, False
        self.exit: str | None = None
        self._reads: list[Read] = []
        self._escaped: set[Any] = set()
        self._fixed: set[Any] = set()

    def escape(self, how: str, values: Any = None) -> None:
        """Notes that something of the batch has left torch, and which numbers, if that is known."""
        self._note_settings()
        self.exit = self.exit or how
        self._escaped.update(x for x in operands([values]) if isinstance(x, Number))

    def read_sizes(self, how: str, fixed: Iterable[int], lengths: set[int]) -> None:
        """`fixed` are those of the sizes that any batch would have."""
        is_the_users = not program.library_reads()
        if is_the_users and program.is_only_tested_for_zero(program.site()):
            return
        self.size_was_read = True
        if (lengths or self.is_size_secret) and is_the_users:
            self._note_settings()
            self._reads.append(Read(program.site(), how, lengths))
        self.read_fixed(fixed)

    def read_fixed(self, sizes: Iterable[int]) -> None:
        self._fixed.update(_scales(sizes))

    @property
    def lengths(self) -> set[int]:
        """The padded lengths that the loop may hold. A causal model's loss has one position fewer."""
        return {length - fewer for read in self._reads for length in read.lengths for fewer in (0, 1)}

    def is_length(self, value: Any) -> bool:
        """Whether it is one of `lengths`, and not a constant that equals one by chance."""
        if type(value) is not int or value not in self.lengths or value in program.literals().numbers:
            return False
        return not any((kind, program.site(), value) in self._constants for kind in ("value", "setting"))

    @property
    def is_wary(self) -> bool:
        return bool(self.exit or self._reads)

    def suspect(self, call: Call) -> Mixed | None:
        """Why the call's plain operands may be the batch's, if they may."""
        if call.name in DIVIDING and type(call.args[-1]) is int and call.args[-1] == 1:
            return None  # as frameworks divide by their accumulation
        has_left = bool(self.exit or self.lengths or (self.holds_text and call.name in CONSTRUCTORS))
        is_foreign = call.name.startswith("lift_fresh") or (
            call.name in CONSTRUCTORS and not call.marked and bool in map(type, operands(call.args[:1]))
        )
        is_trusted = not (has_left and is_foreign) and all(
            self._may_take(call, x, has_left) for x in call.operands if not call.mark_of(x)
        )
        refusal = None if is_trusted else self._refusal(call)
        if call.name in _TAKING_SIZES:  # A size that went straight into a shape is not Python's to use.
            self._reads = [read for read in self._reads if not program.encloses(read.site, program.site())]
        return refusal

    def may_follow_size(self, number: Any) -> bool:
        """Whether the loop has read the batch's size, and the number is not written out where it is used."""
        if not self.size_was_read or abs(number) == 1 or program.is_the_librarys(number):
            return False
        last, others, divides = program.literals()
        return number != last and (divides or number not in others)

    def is_size(self, number: Any, sizes: Sequence[int], kind: str = "rows") -> bool:
        """Whether a number, or its inverse, may be one of the batch's `sizes` or, by `kind`, a "multiple".

        A constant can equal one by chance, so each is remembered from the batches in which it did not.
        """
        if not isinstance(number, int | float) or not number or not math.isfinite(number):
            return False
        factor, key = max(abs(number), 1 / abs(number)), (kind, program.site(), number)
        ratios = [factor / size for size in sizes if size > 1]
        if not self.may_follow_size(number) or not any(
            math.isclose(ratio, round(ratio) if kind == "multiple" else 1, rel_tol=1e-9) for ratio in ratios
        ):
            self._constants.add(key)
        # Where the size has been used before, a name may still hold an earlier batch's.
        sized = ("size", program.site())
        if key in self._constants or (
            self.is_size_secret and sized not in self._constants and self._is_named(number)
        ):
            return False
        self._constants.add(sized)
        return True

    def row_axis(self, shape: tuple[int, ...], place: object = None) -> int | None:
        """The axis of a new tensor that has an entry for each row of the batch, if one has."""
        site, found = program.site(), None
        for axis, size in enumerate(shape):
            key = ("axis", site, place, len(shape), axis, size)
            if size != self.rows:
                self._constants.add(key)
            elif key not in self._constants and found is None:
                found = axis
        return found

    def _note_settings(self) -> None:
        if not self.is_wary:
            self._near = set(program.reachable_numbers(0))
            if self._uses_far or not self._far:
                self._far = set(program.reachable_numbers(program.DEEPEST))

    def _may_take(self, call: Call, operand: Any, has_left: bool) -> bool:
        """Whether an operand with no mark is free of the batch. `has_left` if Python may hold some of it."""
        if isinstance(operand, bool) or not isinstance(operand, Number):
            return not has_left or isinstance(operand, _INERT) or callable(operand)
        is_computed_with = is_pointwise(call.name) or call.name in _FILLING
        if self.lengths and type(operand) is int and call.name in _TAKING_SIZES:
            if operand in indexed_positions(call):
                return operand in program.literals().numbers  # Any small integer is also some setting.
            if operand in self.lengths or (call.name == "getitem" and call.marked and not self.exit):
                return True
        if not is_computed_with and operand not in self.lengths and _is_size_of(operand, call):
            return True
        if not self.is_wary and not has_left:
            self._remember("value", operand)
            return True
        return not (has_left or is_computed_with) or self._is_trusted(operand, call)

    def _is_trusted(self, number: Any, call: Call) -> bool:
        if ("value", program.site(), number) in self._constants or number in program.literals().numbers:
            return True
        # What the size itself may scale is decided with the loss.
        if number == self.rows and call.name != "forward":
            return number not in self._escaped
        if program.is_the_librarys(number) or _is_a_default(number, call):
            return True
        # A count can come to equal a setting, long after the setting's first use.
        was_setting = ("setting", program.site(), number) in self._constants
        if number in self._escaped or number in self.lengths:
            return was_setting or (isinstance(number, float) and self._is_named(number))
        if not self.exit and (abs(number) >= HUGE or self._divides_a_sum(number, call)):
            return True
        if is_setting := self._is_setting(number):
            self._remember("setting", number)
        return is_setting or was_setting

    def _remember(self, kind: str, number: Any) -> None:
        """Unless it may be a length, which a batch of one record or of equal ones does not show to vary."""
        if self.rows > 1 and number not in self._fixed:
            self._constants.add((kind, program.site(), number))

    def _is_named(self, number: Any) -> bool:
        """Whether the running line names a setting that had this value before the batch's size was read."""
        self._uses_far = True
        assigned = (program.assigned(read.site, program.site()) for read in self._reads)
        names = program.names_on_the_line().difference(*assigned)
        return any((name, number) in known for name in names for known in (self._near, self._far))

    def _is_setting(self, number: Any) -> bool:
        if (
            number == IGNORED
            or number in self._fixed
            or program.is_among(number, self._near, program.CALLERS)
        ):
            return True
        if not self.exit and number in _running_layers_numbers():
            return True
        self._uses_far = True
        if program.is_among(number, self._far, 1):
            return True
        return number in program.worked_out(
            self._near | self._far, {self.rows, *self._escaped, *self.lengths}
        )

    def _divides_a_sum(self, number: Any, call: Call) -> bool:
        is_sum = any(isinstance(m, Total) and m.reduction in ("sum", "mean") for _, m in call.marked)
        return is_sum and call.name in SCALING and self.is_size(number, [self.rows], "multiple")

    def _refusal(self, call: Call) -> Mixed:
        source, remedy = self.exit or "the batch's text", STAY_IN_TORCH
        if self._reads and not self.exit:
            source, remedy = f"the size of {self._reads[-1].how}", BEFORE_THE_SIZE
        return Mixed.by(call.name, f"takes a number or an array that may come from {source}", remedy)


def exit_at(name: str) -> str:
    return f"the batch by `{name}` ({users_line()})"


def _is_a_default(number: Any, call: Call) -> bool:
    return any(number is default for default in getattr(call.func, "__defaults__", None) or ())


def _running_layers_numbers() -> Iterator[Any]:
    """A frozen network in the loop reads sizes, and then uses settings that lie too deep for the search."""
    for layer in program.running_layers():
        yield from _scales(x for x in vars(layer).values() if type(x) in (int, float))


def _scales(sizes: Iterable[float]) -> Iterator[float]:
    for size in sizes:
        yield from (size, 1 / size, math.sqrt(size), size**-0.5, 1 / math.sqrt(size)) if size > 0 else [size]


def _is_size_of(number: Any, call: Call) -> bool:
    """Whether it can be a dimension or a size, in an operation that does not compute with its numbers."""
    shapes = [x.shape for x in call.operands if isinstance(x, Tensor)]
    is_known = number == IGNORED or any(abs(number) <= len(shape) or number in shape for shape in shapes)
    return isinstance(number, int) and (is_known or call.name in RESHAPING)
