"""Reads an optimizer's settings at every step of the run, by stepping a copy of its scheduler."""

import copy
import inspect
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer, RMSprop, SparseAdam
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from noiseplan.allocate.response import Array
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import starting_rate

KINDS: dict[type[Optimizer], str] = {SGD: "sgd", Adam: "adam", AdamW: "adam", RMSprop: "rmsprop"}
REPEATED_STEPS = 50


@dataclass(frozen=True)
class Group:
    """One parameter group. The arrays hold what schedulers change, a value for each step."""

    kind: str
    parameters: list[Tensor]
    states: list[dict[str, Any]]
    options: dict[str, Any]
    rate: Array
    momentum: Array
    weight_decay: Array

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    @property
    def starting_rate(self) -> float:
        return starting_rate(self.options)

    @property
    def decoupled(self) -> bool:
        return bool(self.options.get("decoupled_weight_decay"))

    @property
    def prompt_share(self) -> Array:
        """The share of a gradient's whole effect that comes in its own step. Momentum spreads the rest."""
        return np.maximum(1 - self.momentum, 1 / len(self.momentum))

    @property
    def steps_taken(self) -> int:
        return max(int(state.get("step", 0)) for state in self.states)

    def stretched(self, steps: int) -> "Group":
        """With the same settings at the same share of the run."""
        known = np.arange(len(self.rate))
        rate, momentum, weight_decay = (
            np.interp(np.arange(steps) * len(known) / steps, known, values)
            for values in (self.rate, self.momentum, self.weight_decay)
        )
        return replace(self, rate=rate, momentum=momentum, weight_decay=weight_decay)


def why_unmodelled(optimizer: object) -> str | None:
    """A subclass counts as unknown, since it may update in any way."""
    if type(optimizer) in KINDS:
        return None
    return f"noiseplan models a plain SGD, Adam, AdamW or RMSprop, and not {type(optimizer).__name__}"


def check_optimizer(optimizer: Any, scheduler: LRScheduler | None) -> None:
    is_wrapped = hasattr(optimizer, "original_optimizer")
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LBFGS | SparseAdam) or is_wrapped:
        raise NoiseplanError(
            f"The optimizer is a {type(optimizer).__name__}. Pass a torch optimizer that takes one dense "
            "gradient a step, such as SGD or AdamW, before make_private wraps it."
        )
    if scheduler is None:
        return
    if scheduler.optimizer is not optimizer:
        raise NoiseplanError(
            "The scheduler belongs to another optimizer. Build it on the recipe's optimizer."
        )
    arguments = inspect.signature(scheduler.step).parameters.values()
    if isinstance(scheduler, ReduceLROnPlateau) or any(
        argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        for argument in arguments
    ):
        raise NoiseplanError(
            f"The scheduler {type(scheduler).__name__} depends on the data, and a plan is fixed before "
            "training. Use a fixed schedule, such as LambdaLR or CosineAnnealingLR."
        )


def read_groups(
    optimizer: Optimizer, scheduler: LRScheduler | None, steps: int, period: int = 1
) -> list[Group]:
    """The groups that have something to train. The scheduler steps after every `period` updates."""
    turns, unit = -(-steps // period), "step" if period == 1 else "epoch"
    table, again = (
        _tabulate(optimizer, scheduler, count, unit) for count in (turns, min(turns, REPEATED_STEPS))
    )
    if not np.array_equal(table[:REPEATED_STEPS], again):
        raise NoiseplanError(
            "The scheduler gives other rates each time it runs, and a plan is fixed before training. "
            "Make the rate a function of the step alone."
        )
    groups, table = [], table[np.arange(steps) // period]
    for index, group in enumerate(optimizer.param_groups):
        trained = list({id(tensor): tensor for tensor in group["params"] if tensor.requires_grad}.values())
        options = {**group, "decoupled_weight_decay": True} if type(optimizer) is AdamW else group
        states = [optimizer.state.get(parameter, {}) for parameter in trained]
        if trained:
            groups.append(Group(KINDS[type(optimizer)], trained, states, options, *table[:, index].T))
    if not any(group.rate.any() for group in groups):
        raise NoiseplanError("The learning rate is zero at every step, so there is no training to plan.")
    return groups


def _scheduled(group: dict[str, Any]) -> tuple[float, float, float]:
    momentum = group["betas"][0] if "betas" in group else group["momentum"]
    return float(group["lr"]), float(momentum), float(group["weight_decay"])


def _tabulate(optimizer: Optimizer, scheduler: LRScheduler | None, steps: int, unit: str) -> Array:
    rows = [list(map(_scheduled, optimizer.param_groups))]
    if scheduler is not None:
        shared: dict[int, Any] = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        optimizer, scheduler = copy.deepcopy((optimizer, scheduler), shared | {id(optimizer.state): {}})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The copy's optimizer never steps, and torch warns of that.
            try:
                for _ in range(steps - 1):
                    scheduler.step()
                    rows.append(list(map(_scheduled, optimizer.param_groups)))
            except (ValueError, TypeError, IndexError, ArithmeticError) as error:
                raise NoiseplanError(
                    f"The scheduler fails at {unit} {len(rows)} of {steps} ({error}). It must cover the "
                    f"whole run, stepped after each {unit}."
                ) from error
    table = np.broadcast_to(rows, (steps, *np.shape(rows[0])))
    if (bad := np.argwhere(~(np.isfinite(table) & (table >= 0)))).size:
        step, group, setting = bad[0]
        name = ("learning rate", "momentum", "weight decay")[setting]
        raise NoiseplanError(
            f"The {name} is {table[step, group, setting]:g} at {unit} {step}. It must be zero or more."
        )
    return table
