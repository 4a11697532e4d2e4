"""Reads what the user's code does around one of its instructions, given by its code and its offset."""

import dis
import math
import re
from functools import cache
from itertools import islice
from numbers import Number
from types import CodeType
from typing import Any

from noiseplan.gradients.operations import operands

_LOADING = ("LOAD_CONST", "LOAD_SMALL_INT")
_PASSING = ("CALL", "TO_BOOL", "EXTENDED_ARG")


@cache
def encloses(code: CodeType, start: int, end: int) -> bool:
    between = [each for each in dis.get_instructions(code) if start <= each.offset <= end]
    if len(between) < 2 or any(each.opname.startswith("STORE") for each in between):
        return False
    inner, outer = (
        (x.lineno or 0, x.col_offset or 0) for x in (between[0].positions, between[-1].positions) if x
    )
    return outer < inner


@cache
def is_only_tested_for_zero(code: CodeType, offset: int) -> bool:
    """As in `if len(x)` or `x.shape[0] == 0`, which tell a record nothing of the others."""
    after = (x for x in dis.get_instructions(code) if x.offset > offset and x.opname not in _PASSING)
    words = " ".join(f"={x.argval!r}" if x.opname in _LOADING else x.opname for x in islice(after, 4))
    return bool(re.match(r"(=0 BINARY_SUBSCR )?(=0 COMPARE_OP|POP_JUMP\w*_(TRUE|FALSE)|UNARY_NOT)", words))


@cache
def expression(code: CodeType, offset: int) -> tuple[list[dis.Instruction], dis.Instruction]:
    """The instructions that lead up to the running one on its lines, and that one."""
    *before, running = (each for each in dis.get_instructions(code) if each.offset <= offset)
    line = running.positions and running.positions.lineno
    return [x for x in before if line and x.positions and (x.positions.lineno or 0) >= line], running


@cache
def assigned(code: CodeType, start: int, running: CodeType, now: int) -> set[Any]:
    """The names that the code may have set since `start`."""
    end = now if running is code and now > start else math.inf
    stores = (x.argval for x in dis.get_instructions(code) if "STORE" in x.opname and start < x.offset < end)
    return set(operands(stores))


@cache
def literals(code: CodeType, offset: int) -> tuple[Any, list[Any], bool]:
    """Of the running expression: its last operand if written out, all such numbers, and if it divides."""
    inside, running = expression(code, offset)
    written = operands(each.argval for each in inside if each.opname in _LOADING)
    last = inside[-1].argval if inside and inside[-1].opname in _LOADING else None
    return last, [x for x in written if isinstance(x, Number)], running.argrepr.startswith("/")
