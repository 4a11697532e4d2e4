"""Plain numbers, which carry no mark: those that may have come from the batch's values, or from its size."""

import math
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product, repeat
from numbers import Integral, Number
from types import CodeType, EllipsisType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noiseplan.gradients.operations import is_library, operands, users_frame, users_line
from noiseplan.training.loop import bytecode
from noiseplan.training.loop.marks import Mixed, Total
from noiseplan.training.loop.padding import indexed_positions
from noiseplan.training.loop.safe import BLANK, DIVIDING, RESHAPING, SCALING, Call, is_pointwise

DEEPEST, MOST_OBJECTS, LONGEST, CALLERS = 4, 20_000, 500, 3
"""Limits of the search for the program's own settings. A number beyond them is not trusted."""
HUGE = torch.finfo(torch.float16).max
"""Masks use numbers this large, and no function of a size gives one."""
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "lift_fresh", "lift_fresh_copy"}
IGNORED = -100
"""The label that losses skip."""
_FILLING = {"full", "new_full", "fill", "setitem", "forward"}
_INERT = (Number, Tensor, str, NoneType, EllipsisType, range, torch.dtype, torch.device, torch.layout)
_INERT += (torch.memory_format, torch.Generator)  # type: ignore[assignment]
_OPAQUE = ModuleType | type | Tensor
STAY_IN_TORCH = (
    "Keep the computation in torch's operations, or move it into the dataset or collate_fn. If the value is "
    "only logged, read it after backward()."
)


BEFORE_THE_SIZE = (
    "Compute the number before the loop reads the batch's shape, or inside the model's forward, where a "
    "batch is one record."
)
SHAPING = RESHAPING | BLANK | {"arange", "eye", "expand", "repeat", "getitem"}
"""Operations that take sizes."""


class Read(NamedTuple):
    """The user's code has read a size that depends on the other records."""

    site: tuple[CodeType, int]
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
        is_the_users = not _library_reads()
        if is_the_users and bytecode.is_only_tested_for_zero(*_site()):
            return
        self.size_was_read = True
        if (lengths or self.is_size_secret) and is_the_users:
            self._note_settings()
            self._reads.append(Read(_site(), how, lengths))
        self.read_fixed(fixed)

    def read_fixed(self, sizes: Iterable[int]) -> None:
        self._fixed.update(_scales(sizes))

    @property
    def lengths(self) -> set[int]:
        """The padded lengths that the loop may hold. A causal model's loss has one position fewer."""
        return {length - fewer for read in self._reads for length in read.lengths for fewer in (0, 1)}

    def is_length(self, value: Any) -> bool:
        """Whether it is one of `lengths`, and not a constant that equals one by chance."""
        if type(value) is not int or value not in self.lengths or value in bytecode.literals(*_site())[1]:
            return False
        return not any((kind, *_site(), value) in self._constants for kind in ("value", "setting"))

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
        if call.name in SHAPING:  # A size that went straight into a shape is not Python's to use.
            self._reads = [read for read in self._reads if not _is_argument(*read.site)]
        return refusal

    def may_follow_size(self, number: Any) -> bool:
        """Whether the loop has read the batch's size, and the number is not written out where it is used."""
        if not self.size_was_read or abs(number) == 1 or _is_the_librarys(number):
            return False
        last, others, divides = bytecode.literals(*_site())
        return number != last and (divides or number not in others)

    def is_size(self, number: Any, sizes: Sequence[int], kind: str = "rows") -> bool:
        """Whether a number, or its inverse, may be one of the batch's `sizes` or, by `kind`, a "multiple".

        A constant can equal one by chance, so each is remembered from the batches in which it did not.
        """
        if not isinstance(number, int | float) or not number or not math.isfinite(number):
            return False
        factor, key = max(abs(number), 1 / abs(number)), (kind, *_site(), number)
        ratios = [factor / size for size in sizes if size > 1]
        if not self.may_follow_size(number) or not any(
            math.isclose(ratio, round(ratio) if kind == "multiple" else 1, rel_tol=1e-9) for ratio in ratios
        ):
            self._constants.add(key)
        # Where the size has been used before, a name may still hold an earlier batch's.
        sized = ("size", *_site())
        if key in self._constants or (
            self.is_size_secret and sized not in self._constants and self._is_named(number)
        ):
            return False
        self._constants.add(sized)
        return True

    def row_axis(self, shape: tuple[int, ...], place: object = None) -> int | None:
        """The axis of a new tensor that has an entry for each row of the batch, if one has."""
        site, found = _site(), None
        for axis, size in enumerate(shape):
            key = ("axis", *site, place, len(shape), axis, size)
            if size != self.rows:
                self._constants.add(key)
            elif key not in self._constants and found is None:
                found = axis
        return found

    def _note_settings(self) -> None:
        if not self.is_wary:
            self._near = set(_reachable_numbers(0))
            if self._uses_far or not self._far:
                self._far = set(_reachable_numbers(DEEPEST))

    def _may_take(self, call: Call, operand: Any, has_left: bool) -> bool:
        if isinstance(operand, bool) or not isinstance(operand, Number):
            return not has_left or isinstance(operand, _INERT) or callable(operand)
        is_computed_with = is_pointwise(call.name) or call.name in _FILLING
        if self.lengths and type(operand) is int and call.name in SHAPING:
            if operand in indexed_positions(call):
                return operand in bytecode.literals(*_site())[1]  # Any small integer is also some setting.
            if operand in self.lengths or (call.name == "getitem" and call.marked and not self.exit):
                return True
        if not is_computed_with and operand not in self.lengths and _is_size_of(operand, call):
            return True
        if not self.is_wary and not has_left:
            self._remember("value", operand)
            return True
        return not (has_left or is_computed_with) or self._is_trusted(operand, call)

    def _is_trusted(self, number: Any, call: Call) -> bool:
        if ("value", *_site(), number) in self._constants or number in bytecode.literals(*_site())[1]:
            return True
        # What the size itself may scale is decided with the loss.
        if number == self.rows and call.name != "forward":
            return number not in self._escaped
        if _is_the_librarys(number) or _is_a_default(number, call):
            return True
        # A count can come to equal a setting, long after the setting's first use.
        was_setting = ("setting", *_site(), number) in self._constants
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
            self._constants.add((kind, *_site(), number))

    def _is_named(self, number: Any) -> bool:
        """Whether the running line names a setting that had this value before the batch's size was read."""
        self._uses_far = True
        names = _names_on_the_line().difference(
            *(bytecode.assigned(*read.site, *_site()) for read in self._reads)
        )
        return any((name, number) in known for name in names for known in (self._near, self._far))

    def _is_setting(self, number: Any) -> bool:
        if number == IGNORED or number in self._fixed or _is_among(number, self._near, CALLERS):
            return True
        if not self.exit and number in _running_layers_numbers():
            return True
        self._uses_far = True
        if _is_among(number, self._far, 1):
            return True
        return number in _worked_out(self._near | self._far, {self.rows, *self._escaped, *self.lengths})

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


def _site() -> tuple[Any, int]:
    frame = users_frame()
    return frame.f_code, frame.f_lasti


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("noiseplan.training")


def _library_frames() -> Iterator[FrameType]:
    """Those of torch's Python functions, and of our losses, that the user's code has called."""
    frame = sys._getframe()
    while frame.f_back and is_library(frame):
        if not _is_ours(frame):
            yield frame
        frame = frame.f_back


def _is_the_librarys(number: Any) -> bool:
    return any(number in frame.f_code.co_consts for frame in _library_frames())


def _is_a_default(number: Any, call: Call) -> bool:
    return any(number is default for default in getattr(call.func, "__defaults__", None) or ())


def _library_reads() -> bool:
    return any(x.f_globals["__name__"] not in ("torch._tensor", "torch.overrides") for x in _library_frames())


def _running_layers_numbers() -> Iterator[Any]:
    """A frozen network in the loop reads sizes, and then uses settings that lie too deep for the search."""
    for frame in (*_library_frames(), users_frame()):
        if isinstance(layer := frame.f_locals.get("self"), nn.Module):
            yield from _scales(x for x in vars(layer).values() if type(x) in (int, float))


def _scales(sizes: Iterable[float]) -> Iterator[float]:
    for size in sizes:
        yield from (size, 1 / size, math.sqrt(size), size**-0.5, 1 / math.sqrt(size)) if size > 0 else [size]


def _is_argument(code: CodeType, offset: int) -> bool:
    """Whether what was read there is being handed to the running call."""
    running, now = _site()
    return running is code and bytecode.encloses(code, offset, now)


def _names_on_the_line() -> set[str]:
    return {x.argval for x in bytecode.expression(*_site())[0] if isinstance(x.argval, str)}


def _worked_out(settings: set[Any], doubtful: set[Any]) -> set[Any]:
    """What one step of arithmetic makes of the settings that the running line names, such as `1 - alpha`."""
    names = _names_on_the_line()
    named = [x[1] for x in settings if type(x) is tuple and x[0] in names and x[1] not in doubtful]
    pairs = product([*named, *bytecode.literals(*_site())[1]] if named else [], repeat=2)
    return {x for a, b in pairs for x in (a + b, a - b, a * b, a / b if b else a)}


def _is_size_of(number: Any, call: Call) -> bool:
    """Whether it can be a dimension or a size, in an operation that does not compute with its numbers."""
    shapes = [x.shape for x in call.operands if isinstance(x, Tensor)]
    is_known = number == IGNORED or any(abs(number) <= len(shape) or number in shape for shape in shapes)
    return isinstance(number, int) and (is_known or call.name in RESHAPING)


def _reachable_numbers(deepest: int) -> Iterator[Any]:
    """The numbers that the running functions can reach, with their names. A fraction also comes alone."""
    waiting, frame = deque[tuple[Any, Any, int]]([(None, users_frame().f_globals, 1)]), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if not _is_ours(frame):
            waiting.append((None, frame.f_locals, 0))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        owner, holder, depth = waiting.popleft()
        entries = holder.items() if isinstance(holder, Mapping) else zip(repeat(owner), holder)
        for name, value in list(islice(entries, LONGEST)):
            if issubclass(kind := type(value), Number):
                if kind.__module__ in ("builtins", "numpy"):
                    yield from [(name, value)] * (type(name) is str)
                    yield from [value] * (not isinstance(value, Integral))
            elif depth < deepest and id(value) not in seen and not issubclass(kind, _OPAQUE):
                seen[id(value)] = value
                if issubclass(kind, dict | list | tuple):
                    waiting.append((name, value, depth + 1))
                elif kind is FunctionType:
                    waiting.append((name, (*(value.__defaults__ or ()), value.__kwdefaults__), depth + 1))
                elif kind.__dictoffset__:
                    waiting.append((name, object.__getattribute__(value, "__dict__"), depth + 1))


def _is_among(number: Any, settings: set[Any], scopes: int) -> bool:
    """A program holds many small integers, so one counts only under a name that the running code uses.

    That may be an attribute or a key in any of the nearest callers, or a variable in the first `scopes`.
    """
    if not isinstance(number, Integral) and number in settings:
        return True
    codes = [frame.f_code for frame, _ in islice(traceback.walk_stack(users_frame()), CALLERS)]
    names = [x for code in codes for x in (*code.co_names, *code.co_consts)]
    names += [x for code in codes[:scopes] for x in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)]
    return any((name, number) in settings for name in names)
