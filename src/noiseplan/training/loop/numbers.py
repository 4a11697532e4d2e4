"""Plain numbers, which carry no mark: those that may have come from the batch's values, or from its size."""

import math
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from noiseplan.gradients.operations import is_library, users_frame, users_line
from noiseplan.training.loop.marks import Mixed
from noiseplan.training.loop.safe import Call, is_pointwise

DEEPEST, MOST_OBJECTS, LONGEST = 4, 20_000, 500
"""Limits of the search for the program's own settings. A number beyond them is not trusted."""
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "lift_fresh", "lift_fresh_copy"}
_FILLING = {"full", "new_full", "fill", "setitem"}
STAY_IN_TORCH = (
    "Keep the computation in torch's operations, or move it into the dataset or collate_fn. If the value is "
    "only logged, read it after backward()."
)


class Numbers:
    """Once a value of the batch has left torch, a number is trusted only if the program had it before that."""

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

    def escape(self, how: str, value: Any = None) -> None:
        if self._exit is None:
            self._exit = how
            if (
                self._wants_settings
            ):  # The search takes milliseconds, and most loops only log after backward().
                self._settings, self._wants_settings = set(_reachable_numbers()), False
        self._escaped.update(
            [value]
            if isinstance(value, Number)
            else value
            if type(value) is list and all(isinstance(x, Number) for x in value)
            else []
        )

    def suspect(self, call: Call) -> Mixed | None:
        """Why the call's plain operands may be the batch's, if they may."""
        exit = self._exit or (self.holds_text and call.name in CONSTRUCTORS and "text")
        is_value = is_pointwise(call.name) or call.name in _FILLING
        for operand in call.operands:
            if isinstance(operand, Number) and not isinstance(operand, bool):
                if not is_value and _is_size_of(operand, call):
                    continue
                if not exit:
                    self._constants.add(("value", *_site(), operand))
                elif not self._is_trusted(operand):
                    return self._refusal(call)
            elif exit and isinstance(operand, np.ndarray) and call.mark_of(operand) is None:
                return self._refusal(call)
        return self._refusal(call) if exit and call.name.startswith("lift_fresh") else None

    def is_size(self, number: Any, *sizes: int, multiple: bool = False) -> bool:
        """Whether a number may have been computed from one of the batch's `sizes`, as itself or its inverse.

        A constant can equal one by chance, so each is remembered from the batches in which it did not.
        """
        if not isinstance(number, int | float) or not number or not math.isfinite(number):
            return False
        factor, key = max(abs(number), 1 / abs(number)), ("size", *_site(), number)
        ratios = [factor / size for size in sizes if size > 1]
        if not self.size_was_read or not any(
            math.isclose(ratio, round(ratio) if multiple else 1, rel_tol=1e-9) for ratio in ratios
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
        if ("value", *_site(), number) in self._constants or number == self.rows:
            return True
        frame: FrameType | None = sys._getframe()
        while frame and (is_library(frame) or frame is users_frame()):
            if not frame.f_globals.get("__name__", "").startswith(
                "noiseplan.training"
            ) and number in _literals(frame):
                return True
            frame = frame.f_back if is_library(frame) else None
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


def _literals(frame: FrameType) -> list[Any]:
    return [
        y for x in frame.f_code.co_consts for y in (x if type(x) is tuple else [x]) if isinstance(y, Number)
    ]


def _is_size_of(number: Any, call: Call) -> bool:
    """Whether it can be a dimension or a size, in an operation that does not compute with its numbers."""
    if not isinstance(number, int):
        return False
    shapes = [x.shape for x in call.operands if isinstance(x, Tensor)]
    return number == -100 or any(
        abs(number) <= len(x) or number in x or not x.numel() % number for x in shapes
    )


def _reachable_numbers() -> Iterator[Any]:
    """The numbers that the running functions can reach, nearest first."""
    waiting, frame = deque([(users_frame().f_globals, 1)]), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if not frame.f_globals.get("__name__", "").startswith("noiseplan.training"):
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
