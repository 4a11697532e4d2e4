"""Reads the user's running program: its line's instructions, and the numbers that it holds as settings."""

import dis
import math
import re
import sys
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice, product, repeat
from numbers import Integral, Number
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from noiseplan.gradients.operations import is_library, operands, users_frame

DEEPEST, MOST_OBJECTS, LONGEST, CALLERS = 4, 20_000, 500, 3
"""Limits of the search for the program's own settings. A number beyond them is not trusted."""
_OPAQUE = ModuleType | type | Tensor
_OURS = ("noiseplan.training", "noiseplan.integrations.lightning")
_LOADING = ("LOAD_CONST", "LOAD_SMALL_INT")
_PASSING = ("CALL", "TO_BOOL", "EXTENDED_ARG")


class Site(NamedTuple):
    """One instruction of the user's code."""

    code: CodeType
    offset: int


class Literals(NamedTuple):
    """What is written out in the running expression."""

    last: Any
    """Its last operand, or None."""
    numbers: list[Any]
    divides: bool


def site() -> Site:
    """The running one."""
    frame = users_frame()
    return Site(frame.f_code, frame.f_lasti)


def literals() -> Literals:
    return _expression(site())[0]


def names_on_the_line() -> set[str]:
    return _expression(site())[1]


@cache
def _expression(now: Site) -> tuple[Literals, set[str]]:
    """From the instructions that lead up to the running one on its lines."""
    *before, running = (each for each in dis.get_instructions(now.code) if each.offset <= now.offset)
    line = running.positions and running.positions.lineno
    inside = [x for x in before if line and x.positions and (x.positions.lineno or 0) >= line]
    written = operands(each.argval for each in inside if each.opname in _LOADING)
    last = inside[-1].argval if inside and inside[-1].opname in _LOADING else None
    found = Literals(last, [x for x in written if isinstance(x, Number)], running.argrepr.startswith("/"))
    return found, {x.argval for x in inside if isinstance(x.argval, str)}


@cache
def encloses(read: Site, now: Site) -> bool:
    """Whether what was read there is being handed to the call that is running `now`."""
    between = [each for each in dis.get_instructions(read.code) if read.offset <= each.offset <= now.offset]
    if (
        read.code is not now.code
        or len(between) < 2
        or any(each.opname.startswith("STORE") for each in between)
    ):
        return False
    inner, outer = (
        (x.lineno or 0, x.col_offset or 0) for x in (between[0].positions, between[-1].positions) if x
    )
    return outer < inner


@cache
def is_only_tested_for_zero(read: Site) -> bool:
    """As in `if len(x)` or `x.shape[0] == 0`, which tell a record nothing of the others."""
    after = (
        x for x in dis.get_instructions(read.code) if x.offset > read.offset and x.opname not in _PASSING
    )
    words = " ".join(f"={x.argval!r}" if x.opname in _LOADING else x.opname for x in islice(after, 4))
    return bool(re.match(r"(=0 BINARY_SUBSCR )?(=0 COMPARE_OP|POP_JUMP\w*_(TRUE|FALSE)|UNARY_NOT)", words))


@cache
def assigned(read: Site, now: Site) -> set[Any]:
    """The names that the code may have set since the read."""
    end = now.offset if now.code is read.code and now.offset > read.offset else math.inf
    since = (x for x in dis.get_instructions(read.code) if read.offset < x.offset < end)
    return set(operands(x.argval for x in since if "STORE" in x.opname))


def is_the_librarys(number: Any) -> bool:
    return any(number in frame.f_code.co_consts for frame in _library_frames())


def library_reads() -> bool:
    """Whether it is one of torch's own functions that reads a size, and not the user's code."""
    return any(x.f_globals["__name__"] not in ("torch._tensor", "torch.overrides") for x in _library_frames())


def running_layers() -> list[nn.Module]:
    owners = (frame.f_locals.get("self") for frame in (*_library_frames(), users_frame()))
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def _library_frames() -> Iterator[FrameType]:
    """Those of torch's Python functions, and of our losses, that the user's code has called."""
    frame = sys._getframe()
    while frame.f_back and is_library(frame):
        if not _is_ours(frame):
            yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OURS)


def _may_hold_settings(kind: type) -> bool:
    """A private model leads to its recorder, which holds the size of the very batch that is in doubt."""
    return not issubclass(kind, _OPAQUE) and kind.__module__ != "noiseplan.training.recorder"


def reachable_numbers(deepest: int) -> Iterator[Any]:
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
            elif depth < deepest and id(value) not in seen and _may_hold_settings(kind):
                seen[id(value)] = value
                if issubclass(kind, dict | list | tuple):
                    waiting.append((name, value, depth + 1))
                elif kind is FunctionType:
                    waiting.append((name, (*(value.__defaults__ or ()), value.__kwdefaults__), depth + 1))
                elif kind.__dictoffset__:
                    waiting.append((name, object.__getattribute__(value, "__dict__"), depth + 1))


def is_among(number: Any, settings: set[Any], scopes: int) -> bool:
    """A program holds many small integers, so one counts only under a name that the running code uses.

    That may be an attribute or a key in any of the nearest callers, or a variable in the first `scopes`.
    """
    if not isinstance(number, Integral) and number in settings:
        return True
    codes = [frame.f_code for frame, _ in islice(traceback.walk_stack(users_frame()), CALLERS)]
    names = [x for code in codes for x in (*code.co_names, *code.co_consts)]
    names += [x for code in codes[:scopes] for x in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)]
    return any((name, number) in settings for name in names)


def worked_out(settings: set[Any], doubtful: set[Any]) -> set[Any]:
    """What one step of arithmetic makes of the settings that the running line names, such as `1 - alpha`."""
    names = names_on_the_line()
    named = [x[1] for x in settings if type(x) is tuple and x[0] in names and x[1] not in doubtful]
    pairs = product([*named, *literals().numbers] if named else [], repeat=2)
    return {x for a, b in pairs for x in (a + b, a - b, a * b, a / b if b else a)}
