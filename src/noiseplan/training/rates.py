"""Applies a plan's advice on the learning rate where no scheduler can undo it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import starting_rate
from noiseplan.privacy.plan import Plan

ScaleLr = bool | Literal["advised"]


def rate_factor(plan: Plan, optimizer: Optimizer, scale_lr: ScaleLr) -> float:
    """What each update multiplies the optimizer's rates by."""
    if scale_lr != "advised":
        if scale_lr and plan.lr_scale != 1 and is_advised(plan, optimizer, 1.0):
            warnings.warn(
                "The optimizer is at plan.learning_rate, which already suits the plan, and scale_lr=True "
                f"multiplies it by {plan.lr_scale:g}. Leave scale_lr out.",
                stacklevel=4,
            )
        return plan.lr_scale if scale_lr else 1.0
    if plan.learning_rate is None:
        raise NoiseplanError(
            'scale_lr="advised" needs a plan that advises a learning rate, and this one does not. Choose the '
            f"rate yourself, or with noiseplan.tune. Its verdict is: {plan.notes.verdict}"
        )
    if not (rate := starting_rate(optimizer.param_groups[0])):
        raise NoiseplanError('scale_lr="advised" scales the first group\'s learning rate, so it cannot be 0.')
    return plan.learning_rate / rate


@dataclass
class RateFactor:
    """A run's `rate_factor`. The advised one is fixed at the first step, once any scheduler is built."""

    fixed: float | None
    advised: float | None = None

    def value(self, plan: Plan, optimizer: Optimizer) -> float:
        if self.fixed is not None:
            return self.fixed
        self.advised = self.advised or rate_factor(plan, optimizer, "advised")
        return self.advised


def is_advised(plan: Plan, optimizer: Optimizer, factor: float) -> bool:
    """Whether the run is at `plan.learning_rate`, allowing for a copy in single precision.

    Other optimizers get no advice, and `divided_rate` may not suit them.
    """
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wrapper hides its kind.
    if not isinstance(inner, SGD | Adam | AdamW | RMSprop):
        return False
    rate = factor * starting_rate(optimizer.param_groups[0])
    return plan.learning_rate is not None and math.isclose(rate, plan.learning_rate, rel_tol=1e-6)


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


@contextmanager
def divided_rate(optimizer: Optimizer, weight: Tensor, size: float) -> Iterator[None]:
    """For one update, `weight` moves as `weight * size` would under its group's settings, over `size`."""
    group = next(group for group in optimizer.param_groups if any(p is weight for p in group["params"]))
    members, settings = (
        group["params"],
        {"lr": group["lr"] / size, "weight_decay": group["weight_decay"] * size},
    )
    group["params"] = [parameter for parameter in members if parameter is not weight]
    optimizer.param_groups.append(group | settings | {"params": [weight]})
    try:
        yield
    finally:
        optimizer.param_groups.pop()
        group["params"] = members
