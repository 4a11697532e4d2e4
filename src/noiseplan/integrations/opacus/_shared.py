"""Splits by record the gradient of a tensor that the whole batch shares, such as a position embedding.

Where such a tensor is broadcast over the batch, autograd sums its gradient over the records. So a `Shared`
tensor remembers how it was made. At the broadcast it is made again with a copy for each record, and the
copies stand in for it. A gradient that reaches it by any other way is refused by whoever made it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from noiseplan.integrations.opacus._calls import has_rows
from noiseplan.integrations.opacus._divisors import operation_name
from noiseplan.integrations.opacus._lineage import Kind, Lineages
from noiseplan.integrations.opacus._watch import unwatched

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_BROADCASTING = {
    *_ARITHMETIC,
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")),
    *("subtract", "rsub", "multiply", "divide", "true_divide", "addcmul", "addcdiv", "lerp", "copy"),
    *("where", "masked_fill", "maximum", "minimum", "logaddexp", "xlogy", "broadcast_tensors"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "scaled_dot_product_attention"),
}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "baddbmm"}
_REPEATING = {"expand", "expand_as", "broadcast_to", "repeat", "tile"}
_BORROWING = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
"""These take only a type or a shape from their second argument."""
_SCALING = {name for name in _BROADCASTING if any(part in name for part in ("mul", "div", "pow"))}
_PAIRING = _PRODUCTS | {"mm", "mv", "addmm", "linear", "inner", "tensordot", "cdist"}
"""Given a matrix, these pair each of its rows with every row of the other argument."""

UNSPLIT = (
    "A tensor that all records share is used where its gradient cannot be split by record. It is as long as "
    "the batch only by chance. Expand it to the batch, or combine it with the records' tensors before any "
    "sum over them."
)


@dataclass(eq=False)
class Audience:
    """The batch that shares the tensors of one forward pass."""

    lineages: Lineages
    report: Callable[[str], None]
    broadcasts: Counter[tuple[str, int, int]] = field(default_factory=Counter)
    """Each one's operation, and the shared tensor's number of dimensions before and after it."""

    @property
    def rows(self) -> int:
        return self.lineages.rows


@dataclass(eq=False)
class Copies:
    """How to make a tensor with a copy for each record in a new first dimension, from others' copies."""

    make: Callable[..., Tensor]
    sources: tuple["Copies", ...] = ()

    def made(self, known: dict["Copies", Tensor]) -> Tensor:
        # Nothing is kept between broadcasts: gradient checkpointing must see the same operations again.
        if self not in known:
            known[self] = self.make(*(source.made(known) for source in self.sources))
        return known[self]


class Shared(Tensor):
    """Computed from trained parameters, and from no record."""

    audience: Audience
    _copies: Copies
    _version_copied: int

    @classmethod
    def of(cls, value: Tensor, copies: Copies, audience: Audience) -> "Shared":
        shared = value if isinstance(value, cls) else value.as_subclass(cls)
        shared.audience, shared._copies, shared._version_copied = audience, copies, value._version
        return shared

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return _run(func, args, kwargs or {})

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification)


def copies_of(value: Any) -> Copies | None:
    """None too if it was changed through a view, which its copies would miss."""
    return value._copies if isinstance(value, Shared) and value._version == value._version_copied else None


def spread(shared: Shared, ndim: int) -> Tensor:
    """Its copies, as broadcasting would lay them along the first of `ndim` dimensions."""
    shape = shared.shape[1:] if shared.ndim == ndim else (1,) * (ndim - 1 - shared.ndim) + shared.shape
    return shared._copies.made({}).reshape(-1, *shape).to(shared.dtype)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, (leaves, form) = operation_name(func), tree_flatten((args, kwargs))
    read = [i for i, x in enumerate(leaves[: 1 if name in _BORROWING else None]) if isinstance(x, Tensor)]
    sources = {i: copies for i in read if (copies := copies_of(leaves[i]))}
    if not sources or not torch.is_grad_enabled():
        return func(*args, **kwargs)
    audience = leaves[min(sources)].audience
    others = [leaves[i] for i in read if i not in sources]
    kinds = {lineage.kind for x in others if (lineage := audience.lineages.of(x))}
    if kinds & {Kind.LOSS, Kind.POOLED}:  # Sums over the batch, though there may be as many as records.
        is_scaled = Kind.LOSS in kinds and name in _SCALING
        return _refused(func(*args, **kwargs), audience) if is_scaled else func(*args, **kwargs)
    is_private = bool(kinds) or any(x.requires_grad for x in others)
    is_in_place = func.__name__ == f"{name}_" or name in {f"__i{each}__" for each in _ARITHMETIC}
    given = list(leaves)
    for i in sources:
        if not (is_in_place and i == 0) and (ndim := _broadcast_ndim(name, leaves, i, audience.rows)):
            with suppress(RuntimeError):  # vmap cannot repeat one of the operations that made it
                given[i] = spread(leaves[i], ndim)
                audience.broadcasts[name, leaves[i].ndim, ndim] += 1
    result = _call(func, given, form)
    if kinds and any(given[i] is leaves[i] and _reaches_all(name, leaves, i, audience.rows) for i in sources):
        return _refused(result, audience)
    if is_private or (result is leaves[0] and not is_in_place):
        return result
    if name in _REPEATING and has_rows(result, audience.rows) and _is_narrow(leaves[0], result.ndim):
        with suppress(RuntimeError):
            each = spread(leaves[0], result.ndim)
            result = each.repeat([size // own for size, own in zip(result.shape, each.shape, strict=True)])
            audience.broadcasts[name, leaves[0].ndim, result.ndim] += 1
    # It stays shared until it meets the records: its first dimension may be as long as the batch by chance.
    outputs, layout = tree_flatten(result)
    for place, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            make = _repeating(func, leaves, form, list(sources), place, is_in_place)
            outputs[place] = Shared.of(output, Copies(make, tuple(sources.values())), audience)
    return tree_unflatten(outputs, layout) if any(isinstance(x, Shared) for x in outputs) else result


def _broadcast_ndim(name: str, leaves: list[Any], place: int, rows: int) -> int:
    """If the operation broadcasts that argument over the batch: to how many dimensions. Otherwise 0."""
    shared, tensors = leaves[place], [x for x in leaves if isinstance(x, Tensor)]
    ndim = max(x.ndim for x in tensors)
    if name == "einsum" and isinstance(leaves[0], str):
        *terms, output = leaves[0].replace(" ", "").replace("->", ",").split(",")
        if len(terms) != len(tensors) or not output[:1].isalpha():
            return 0
        leading = [x for x, term in zip(tensors, terms, strict=True) if term[:1] == output[0]]
        is_broadcast = any(x is shared for x in leading) and any(has_rows(x, rows) for x in leading)
        return shared.ndim if is_broadcast and len(shared) == 1 else 0
    if name not in _BROADCASTING and not (name in _PRODUCTS and ndim > 2 and shared.ndim > 1):
        return 0
    return (
        ndim if _is_narrow(shared, ndim) and any(x.ndim == ndim and has_rows(x, rows) for x in tensors) else 0
    )


def _reaches_all(name: str, leaves: list[Any], place: int, rows: int) -> bool:
    """Whether any record can read any row of that argument, which then has no row for each record."""
    shared = leaves[place]
    if name == "einsum" and isinstance(leaves[0], str):
        terms = leaves[0].replace(" ", "").split("->")[0].split(",")
        return shared.ndim <= 2 and len({term[:1] for term in terms}) > 1
    if name == "__getitem__" and len(leaves) == 2 and place == 0:
        return bool(leaves[1].dtype != torch.bool)
    return (name in _PAIRING and shared.ndim <= 2) or not shared.ndim or len(shared) % rows != 0


def _refused(result: Any, audience: Audience) -> Any:
    """Whoever made a shared tensor refuses such a use, unless its length made it pass for the records'."""
    report = audience.report
    for output in tree_leaves(result):
        if audience.rows > 1 and isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: report(UNSPLIT))
    return result


def _is_narrow(shared: Tensor, ndim: int) -> bool:
    return shared.ndim < ndim or has_rows(shared, 1)


def _repeating(
    func: Any, leaves: list[Any], form: TreeSpec, replaced: list[int], place: int, is_in_place: bool
) -> Callable[..., Tensor]:
    """The same operation, on each record's copies of the `replaced` arguments."""
    kept = [
        None if i in replaced else x.detach().clone() if isinstance(x, Tensor) else x
        for i, x in enumerate(leaves)
    ]

    def for_one(*own: Tensor) -> Any:
        given = list(kept)
        for i, tensor in zip(replaced, own, strict=True):
            given[i] = tensor
        if is_in_place and (target := given[0]) is not None:
            given[0] = target.clone()
        return tree_leaves(_call(func, given, form))[place]

    return vmap(for_one, randomness="different")


def _call(func: Any, leaves: list[Any], form: TreeSpec) -> Any:
    args, kwargs = tree_unflatten(leaves, form)
    return func(*args, **kwargs)
