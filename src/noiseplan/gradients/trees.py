"""Opens and rebuilds whatever holds a batch's or a model's tensors: containers, dataclasses and objects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES

DEEPEST = 6
"""An object is opened only if it holds a tensor within this many levels."""
_CLOSED = (Tensor, np.ndarray, str, bytes, int, float, Enum, ModuleType, type(None))


class Node(NamedTuple):
    branches: list[Any]
    rebuilt: Callable[[list[Any]], Any]
    """From new branches to a holder of the same kind."""


def opened(holder: Any, depth: int = DEEPEST) -> Node | None:
    """None for a leaf."""
    kind: Any = type(holder)
    if isinstance(holder, _CLOSED) or callable(holder) or not depth:
        return None
    if known := SUPPORTED_NODES.get(kind):
        branches, context = known.flatten_fn(holder)
        return Node(list(branches), lambda new: known.unflatten_fn(new, context))
    if isinstance(holder, tuple) and hasattr(kind, "_make"):
        return Node(list(holder), kind._make)
    if isinstance(holder, Mapping):
        keys = list(holder)
        return Node(list(holder.values()), lambda new: kind(dict(zip(keys, new, strict=True))))
    names = list(getattr(holder, "__dict__", ()))
    if is_dataclass(holder):
        names = list(dict.fromkeys([*names, *(field.name for field in fields(holder))]))

    def rebuilt(new: list[Any]) -> Any:
        twin = kind.__new__(kind)
        for name, value in zip(names, new, strict=True):
            object.__setattr__(twin, name, value)
        return twin

    branches = [getattr(holder, name, None) for name in names]
    return Node(branches, rebuilt) if next(tensors_in(branches, depth - 1), None) is not None else None


def tensors_in(tree: Any, depth: int = 2 * DEEPEST) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif node := opened(tree, min(depth, DEEPEST)):
        for branch in node.branches:
            yield from tensors_in(branch, depth - 1)


def flattened(tree: Any, is_leaf: Callable[[Any], Any] = lambda _: False) -> Node:
    """Every leaf as a branch of one node. A holder whose leaves all stay the same is not rebuilt."""
    leaves: list[Any] = []
    return Node(leaves, _visit(tree, (), is_leaf, leaves))


def _visit(holder: Any, above: tuple[int, ...], is_leaf: Any, leaves: list[Any]) -> Callable[..., Any]:
    """Not nested, since a closure that calls itself would hold the tensors until a garbage collection."""
    start = len(leaves)
    if id(holder) in above or is_leaf(holder) or (node := opened(holder)) is None:
        leaves.append(holder)
        return lambda new: new[start]
    makers = [_visit(branch, (*above, id(holder)), is_leaf, leaves) for branch in node.branches]
    places = range(start, len(leaves))
    return lambda new: (
        holder if all(new[i] is leaves[i] for i in places) else node.rebuilt([f(new) for f in makers])
    )


def with_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    leaves, rebuilt = flattened(tree)
    return rebuilt([change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
