"""Entries that torch holds still, and so must we: those that a gradient hook zeroes, and padding rows."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]


class BypassHook:
    """Our own hook on a parameter: reports a gradient that was not split by record, and drops it."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        self._report()
        return None if gradient is None else torch.zeros_like(gradient)


def users_hooks(parameter: Tensor) -> tuple[Hook, ...]:
    return tuple(h for h in (parameter._backward_hooks or {}).values() if not isinstance(h, BypassHook))


def through_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    for hook in users_hooks(parameter):
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient


def kept_by_hooks(parameter: Tensor) -> Tensor | None:
    """The entries that the hooks let through in made-up gradients, or None if they do more than mask."""
    small, large = (through_hooks(parameter, torch.full_like(parameter, trial)) for trial in (0.5, -32))
    kept = small != 0
    return kept if (small == 0.5 * kept).all() and (large == -32 * kept).all() else None


def padding_rows(model: nn.Module) -> dict[Tensor, int]:
    """Each table's padding row, unless it is also a row of a tied head, and so gets a gradient."""
    rows: dict[Tensor, set[int | None]] = defaultdict(set)
    for layer in model.modules():
        is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for name, parameter in layer.named_parameters(recurse=False):
            rows[parameter].add(layer.padding_idx if is_table and name == "weight" else None)  # type: ignore[arg-type]
    return {table: row for table, (row, *others) in rows.items() if row is not None and not others}
