"""Reads a call into torch, as a TorchFunctionMode is handed it."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_ASSIGNING = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__ilshift__", "__irshift__"}
CONVERTING = {"__bool__", "__int__", "__float__", "__complex__", "__index__"}
READING = CONVERTING | {"item", "tolist", "is_nonzero", "equal", "allclose", "contains"}
LEAVING = READING | {"numpy", "array"}
"""They hand a tensor's values to Python or to NumPy."""
_DRAWING = {"normal", "uniform", "bernoulli", "multinomial", "poisson", "binomial", "exponential", "cauchy"}
_DRAWING |= {"log_normal", "geometric", "rrelu", "gumbel_softmax", "_standard_gamma", "_sample_dirichlet"}
_LIBRARIES = ("torch.", "noiseplan.", "opacus.", "contextlib.")

unwatched = torch._C.DisableTorchFunction
"""For our own work, which no mode needs to see."""


@cache
def named(func: Any) -> tuple[str, bool]:
    """The operation's name without underscores, and whether it writes into its first argument."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):  # a property
        owner = func.__self__
        return getattr(owner, "__name__", None) or owner.fget.__name__, name == "__set__" and _is_data(owner)
    name = name.partition(".")[0]  # An overload in torch.ops has its own name after the dot.
    if name in CONVERTING:  # Without its underscores, each is also the name of a cast.
        return name, False
    if name.endswith("__"):
        return (name[3:-2] if name in _ASSIGNING else name.strip("_")), name in _ASSIGNING | {"__setitem__"}
    return name.removesuffix("_"), name.endswith("_") and name != "requires_grad_"


def _is_data(descriptor: Any) -> bool:
    return getattr(descriptor, "__name__", "") in ("data", "real", "imag")


def operands(values: Iterable[Any], is_leaf: Callable[[Any], Any] | None = None) -> list[Any]:
    """The arguments, with lists, tuples and slices opened."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)) and not (is_leaf and is_leaf(value)):
            found += operands(value, is_leaf)
        else:
            found += [value.start, value.stop, value.step] if type(value) is slice else [value]
    return found


def tensors(*values: Any) -> list[Tensor]:
    """Those among the `operands`."""
    return [x for x in operands(values) if isinstance(x, Tensor)]


def replaced(value: Any, new: dict[int, Any]) -> Any:
    """`value` with other operands, which `new` has by the ids of the old ones."""
    if id(value) in new:
        return new[id(value)]
    if type(value) in (list, tuple):
        return type(value)(replaced(each, new) for each in value)
    return {key: replaced(each, new) for key, each in value.items()} if type(value) is dict else value


def targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the call writes into."""
    if not (kwargs or named(func)[1]):
        return []
    written = [kwargs.get("out")]
    if named(func)[1] or kwargs.get("inplace"):
        written.append(args[0] if args else next(iter(kwargs.values())))
    return tensors(written)


@cache
def draws(name: str) -> bool:
    return name in _DRAWING or name.startswith("rand") or "dropout" in name


def memory_of(tensor: Tensor) -> int:
    """Names the storage that a tensor shares with its views. It is 0 where there is none to name."""
    try:
        return tensor.untyped_storage()._cdata
    except RuntimeError:  # sparse, or inside the map
        return 0


@cache
def is_an_exchange(func: Any) -> bool:
    """Whether it passes tensors between processes, whose batches hold other records."""
    home = getattr(func, "namespace", None) or getattr(func, "__module__", None)
    return "c10d" in str(home)


def is_shard(tensor: Any) -> bool:
    """Whether it holds only this process's part of its entries, as under `fully_shard`."""
    return hasattr(tensor, "device_mesh")


def is_library(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)


def users_frame() -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
