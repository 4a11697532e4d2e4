"""How much memory autograd keeps for a computation."""

from collections.abc import Callable

import torch
from torch import Tensor


def saved_bytes(compute: Callable[[], Tensor], point: Tensor) -> int:
    """Also differentiates the result in `point`, which shows that it can be done."""
    storages = {}  # Held, since a freed address is reused at random and the count must repeat.

    def note(saved: Tensor) -> Tensor:
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        result = compute()
    torch.autograd.grad(point.sum() + result.sum(), point)
    return sum(storage.nbytes() for storage in storages.values())
