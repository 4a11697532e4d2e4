"""The least time that an H100 needs for one operation: the longer of its matrix work and its bytes."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

HALF_FLOPS, FULL_FLOPS, INTEGER_OPERATIONS, BYTES = 800e12, 60e12, 14e12, 3e12
"""In a second."""
MEMORY = 80e9

PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv"}
GATHERS = {"embedding", "index", "index_select", "gather", "take"}
SCATTERS = {"scatter_", "scatter_add_", "scatter_reduce_", "index_add_", "index_copy_", "index_put_"}
OVERWRITES = {
    "copy_",
    "fill_",
    "zero_",
    "normal_",
    "uniform_",
    "bernoulli_",
    "_foreach_copy_",
    "_foreach_zero_",
}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def by_name(func: OpOverload, args: tuple, kwargs: dict) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def targets(func: OpOverload, given: dict[str, Any]) -> list[Tensor]:
    """The arguments that it writes into."""
    return tensors_in([given.get(a.name) for a in func._schema.arguments if a.is_write])


def seconds(func: OpOverload, given: dict[str, Any], result: Any) -> float:
    name = func.overloadpacket.__name__
    work, size = flops(name, given)
    return max(work / (HALF_FLOPS if size == 2 else FULL_FLOPS), moved(func, name, given, result) / BYTES)


def flops(name: str, given: dict[str, Any]) -> tuple[float, int]:
    """And the bytes in an entry of the operands."""
    if name.rstrip("_") in PRODUCTS:
        left, right = tensors_in([value for key, value in given.items() if key != "out"])[-2:]
        return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1), left.itemsize
    if name.startswith("_scaled_dot_product"):
        products = (5 if name.endswith("backward") else 2) / (2 if given.get("is_causal") else 1)
        return products * 2 * given["query"].numel() * given["key"].shape[-2], given["query"].itemsize
    return 0, 0


def moved(func: OpOverload, name: str, given: dict[str, Any], result: Any) -> int:
    """Bytes read and written."""
    written = targets(func, given) or tensors_in(result)
    outs = {argument.name for argument in func._schema.arguments if argument.is_out}
    first, *others = [value for key, value in given.items() if key not in outs] or [None]
    rest = tensors_in(others)
    if name in GATHERS:
        return size_of(rest) + 2 * size_of(written)
    if name in SCATTERS:
        return size_of(rest) + 2 * max(x.numel() for x in rest) * first.itemsize
    if name.startswith("nll_loss"):  # It reads one entry of each row.
        return 2 * size_of([given["target"]]) + size_of(written)
    is_unread = name in OVERWRITES or name.endswith("_like") or name.startswith("new_")
    return size_of(rest if is_unread or given.get("beta") == 0 else tensors_in(first) + rest) + size_of(
        written
    )


def size_of(tensors: Iterable[Tensor]) -> int:
    """An entry counts once, though it is broadcast or passed twice."""
    sizes = {}
    for x in tensors:
        entries = math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        sizes[x.untyped_storage()._cdata, x.storage_offset(), entries] = entries * x.itemsize
    return sum(sizes.values())
