"""Plain numbers, which carry no mark: those that may have come from the batch's values, or from its size."""

import dis
import math
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from numbers import Number
from types import CodeType, EllipsisType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

from noiseplan.gradients.operations import is_library, operands, users_frame, users_line
from noiseplan.training.loop.marks import Mixed
from noiseplan.training.loop.safe import DIVIDING, RESHAPING, Call, is_pointwise

DEEPEST, MOST_OBJECTS, LONGEST = 4, 20_000, 500
"""Limits of the search for the program's own settings. A number beyond them is not trusted."""
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "lift_fresh", "lift_fresh_copy"}
_FILLING = {"full", "new_full", "fill", "setitem", "forward"}
_INERT = (Number, Tensor, str, NoneType, EllipsisType, range, torch.dtype, torch.device, torch.layout)
_INERT += (torch.memory_format, torch.Generator)  # type: ignore[assignment]
_LOADING = ("LOAD_CONST", "LOAD_SMALL_INT")
STAY_IN_TORCH = (
    "Keep the computation in torch's operations, or move it into the dataset or collate_fn. If the value is "
    "only logged, read it after backward()."
)


class Numbers:
    """Once a value of the batch has left torch, a number is trusted only if the program had it before."""

    def __init__(self) -> None:
        self._constants: set[tuple[Any, ...]] = set()
        """Numbers that a place in the program has used while they could not be the batch's."""
        self._settings: set[Any] = set()
        self._wants_settings = True
        self.begin(0)

    def begin(self, rows: int) -> None:
        self.rows, self.size_was_read, self.holds_text = rows, False, False
        self._exit: str | None = None
        self._escaped: set[Any] = set()

    def escape(self, how: str, values: Any = None) -> None:
        """Notes that something of the batch has left torch, and which numbers, if that is known."""
        if self._exit is None:
            self._exit = how
            # The search takes milliseconds, and most loops compute nothing more after they have logged.
            if self._wants_settings:
                self._settings, self._wants_settings = set(_reachable_numbers()), False
        self._escaped.update(x for x in operands([values]) if isinstance(x, Number))

    def suspect(self, call: Call) -> Mixed | None:
        """Why the call's plain operands may be the batch's, if they may."""
        has_left = self._exit or (self.holds_text and call.name in CONSTRUCTORS)
        is_computed_with = is_pointwise(call.name) or call.name in _FILLING
        if (
            call.name in DIVIDING and type(call.args[-1]) is int and call.args[-1] == 1
        ):  # as frameworks divide by their accumulation
            return None
        for operand in call.operands:
            if isinstance(operand, bool) or call.mark_of(operand):
                continue
            if isinstance(operand, Number) and (is_computed_with or not _is_size_of(operand, call)):
                if not has_left:
                    self._constants.add(("value", *_site(), operand))
                elif not self._is_trusted(operand):
                    return self._refusal(call)
            elif has_left and not isinstance(operand, _INERT) and not callable(operand):
                return self._refusal(call)
        return self._refusal(call) if has_left and call.name.startswith("lift_fresh") else None

    def may_follow_size(self, number: Any) -> bool:
        """Whether the loop has read the batch's size, and the number is not written out where it is used."""
        if not self.size_was_read or abs(number) == 1 or _is_the_librarys(number):
            return False
        last, others, divides = _literals(*_site())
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
        return key not in self._constants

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

    def _is_trusted(self, number: Any) -> bool:
        if ("value", *_site(), number) in self._constants or number in _literals(*_site())[1]:
            return True
        if number == self.rows:
            return number not in self._escaped
        if _is_the_librarys(number):
            return True
        self._wants_settings = True
        if is_setting := number in self._settings and number not in self._escaped:
            self._constants.add(("value", *_site(), number))
        return is_setting

    def _refusal(self, call: Call) -> Mixed:
        source = self._exit or "the batch's text"
        return Mixed.by(call.name, f"takes a number or an array that may come from {source}", STAY_IN_TORCH)


def exit_at(name: str) -> str:
    return f"the batch by `{name}` ({users_line()})"


def _site() -> tuple[Any, int]:
    frame = users_frame()
    return frame.f_code, frame.f_lasti


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("noiseplan.training")


def _is_the_librarys(number: Any) -> bool:
    """torch's Python functions, and our losses, pass numbers of their own."""
    frame = sys._getframe()
    while frame.f_back and is_library(frame):
        if not _is_ours(frame) and number in frame.f_code.co_consts:
            return True
        frame = frame.f_back
    return False


@cache
def _literals(code: CodeType, offset: int) -> tuple[Any, list[Any], bool]:
    """Of the running expression: its last operand if written out, all such numbers, and if it divides."""
    *before, running = (each for each in dis.get_instructions(code) if each.offset <= offset)
    line = running.positions and running.positions.lineno
    inside = [x for x in before if line and x.positions and (x.positions.lineno or 0) >= line]
    written = operands(each.argval for each in inside if each.opname in _LOADING)
    last = inside[-1].argval if inside and inside[-1].opname in _LOADING else None
    return last, [x for x in written if isinstance(x, Number)], running.argrepr.startswith("/")


def _is_size_of(number: Any, call: Call) -> bool:
    """Whether it can be a dimension or a size, in an operation that does not compute with its numbers."""
    shapes = [x.shape for x in call.operands if isinstance(x, Tensor)]
    is_known = number == -100 or any(abs(number) <= len(shape) or number in shape for shape in shapes)
    return isinstance(number, int) and (is_known or call.name in RESHAPING)


def _reachable_numbers() -> Iterator[Any]:
    """The numbers that the running functions can reach, nearest first."""
    waiting, frame = deque[tuple[Any, int]]([(users_frame().f_globals, 1)]), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if not _is_ours(frame):
            waiting.append((frame.f_locals, 0))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        holder, depth = waiting.popleft()
        for value in list(holder.values() if isinstance(holder, Mapping) else holder)[:LONGEST]:
            if issubclass(kind := type(value), Number):
                yield from [value] * (kind.__module__ in ("builtins", "numpy"))
            elif (
                depth < DEEPEST and id(value) not in seen and not issubclass(kind, ModuleType | type | Tensor)
            ):
                seen[id(value)] = value
                if issubclass(kind, dict | list | tuple):
                    waiting.append((value, depth + 1))
                elif kind is FunctionType:
                    waiting.append(((*(value.__defaults__ or ()), value.__kwdefaults__), depth + 1))
                elif kind.__dictoffset__:
                    waiting.append((object.__getattribute__(value, "__dict__"), depth + 1))
