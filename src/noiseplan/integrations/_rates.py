"""Applies a plan's `lr_scale` where no scheduler can undo it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer


@contextmanager
def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Multiplies every group's rate for one update. Schedulers and checkpoints never see the product."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups] if factor != 1 else []
    for group, rate in rates:
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
