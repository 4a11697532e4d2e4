"""The one way in which an argument is validated: pydantic holds it to its annotation, with no guessing.

A public function or dataclass is `@validated`. A value that is no argument of its own goes through `checked`.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, InstanceOf, TypeAdapter

from noiseplan.errors import NoiseplanError

_NAMES = {"Module": "torch.nn.Module"}
_Target = TypeVar("_Target", bound=Callable[..., Any])


@dataclass(frozen=True)
class Must:
    """Ends the sentence "The argument must be ...", as a part of an `Annotated` type."""

    words: str


def _usable_path(given: str | os.PathLike[str]) -> Path:
    if not (text := os.fsdecode(given)) or "\0" in text:
        raise ValueError("no file has this name")
    return Path(os.path.expanduser(text))


def _a_number(value: object) -> object:
    """Pydantic would take anything that can be converted, such as a tensor."""
    if type(value) not in (int, float):
        raise ValueError("not a number")
    return float(cast(float, value))


Positive = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_a_number), Must("a finite number above zero")
]
NonNegative = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_a_number), Must("a finite number zero or more")
]
Count = Annotated[int, Field(ge=1, lt=2**63), Must("an integer of at least 1, and below 2**63")]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), Must("an integer of at least 0, and below 2**63")]
UserPath = Annotated[str | os.PathLike[str], AfterValidator(_usable_path), Must("a path")]
"""The function receives a `Path`, with `~` expanded."""


def checked(name: str, value: object, kind: Any) -> Any:
    """`value` as a `kind`. NumPy's numbers become Python's, and nothing else is converted."""
    with suppress(ValueError, OverflowError):  # Pydantic's own message could show private records.
        return _adapter(kind).validate_python(_plain(value))
    raise NoiseplanError(f"{name} must be {_in_words(kind)}, not {shown(value)}.")


def validated(*by_hand: str) -> Callable[[_Target], _Target]:
    """Checks each argument of a function, or each field of a dataclass, against its annotation.

    `by_hand` names those that need more than a type, such as a dataset, and have a check with its own remedy.
    """

    def decorate(target: _Target) -> _Target:
        if inspect.isclass(target):
            target.__init__ = decorate_function(target.__init__, target)  # type: ignore[method-assign]
            return target
        return cast(_Target, decorate_function(target, target))

    def decorate_function(function: Callable[..., Any], owner: Any) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @cache
        def kind_of(name: str) -> Any:
            kind = signature.parameters[name].annotation
            return eval(kind, vars(sys.modules[owner.__module__])) if isinstance(kind, str) else kind

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise WrongCall(f"{owner.__qualname__}() {error}.") from None
            for name, value in given.arguments.items():
                if name not in by_hand and kind_of(name) not in (Any, signature.empty):
                    given.arguments[name] = checked(name, value, kind_of(name))
            return function(*given.args, **given.kwargs)

        return call

    return decorate


class WrongCall(NoiseplanError, TypeError):
    """An argument is missing, or has a name that the function does not take."""


def is_a_list(value: object) -> bool:
    """Or anything else that gives items in an order, apart from text."""
    return isinstance(value, Iterable) and not isinstance(value, Mapping | Set) and not is_one_value(value)


def is_one_value(value: object) -> bool:
    """Text, and an array with no axes, have the methods of a list and are none."""
    return isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0


def shown(value: object) -> str:
    """For a message. Anything large may hold private records, so it goes by its type."""
    is_small = value is None or isinstance(value, str | bytes | Real | np.generic | os.PathLike)
    with suppress(ValueError):  # An integer can have too many digits to print.
        if is_small:
            return f"{value!r:.60}"
    return f"a value of type {type(value).__name__}"


def _plain(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


class _Never:
    pass


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # Pydantic takes no configuration for a class with fields of its own, unless that is a part of a union.
    either: Any = Union[_instances(kind), _Never]  # noqa: UP007
    return TypeAdapter(either, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _instances(kind: Any) -> Any:
    """Pydantic would build a dataclass again from its fields."""
    if get_origin(kind) in (Union, UnionType):
        return Union[tuple(map(_instances, get_args(kind)))]  # noqa: UP007
    is_an_object = inspect.isclass(kind) and kind not in (bool, int, float, str, NoneType)
    return InstanceOf[kind] if is_an_object else kind  # type: ignore[misc]


def _in_words(kind: Any) -> str:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return next((x.words for x in reversed(parts) if isinstance(x, Must)), _in_words(parts[0]))
    if origin in (Union, UnionType):
        return ", or ".join(map(_in_words, parts))
    if origin is Literal:
        return " or ".join(f'"{part}"' for part in parts)
    plain = {bool: "True or False", int: "an integer", str: "text", NoneType: "None", Callable: "a function"}
    return plain.get(origin) or f"of type {_NAMES.get(origin.__name__, origin.__name__)}"
