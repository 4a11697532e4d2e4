"""Stops a run that could only waste its budget. It reads weights and rates, and no private record."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from noiseplan.errors import DivergenceError, NoiseplanError
from noiseplan.gradients.operations import is_shard
from noiseplan.training.rates import scaled_rates
from noiseplan.training.sharding.shards import local


def are_finite(weights: Iterable[Tensor]) -> bool:
    """Weights whose squares overflow are as useless as infinite ones."""
    return bool(nn.utils.get_total_norm(weights).isfinite())


@torch.no_grad()
def check_starting_weights(model: nn.Module, trained: Iterable[Tensor]) -> None:
    own = set(trained)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        is_trained, tensor = tensor in own, local(tensor) if is_shard(tensor) else tensor
        # A frozen tensor may be a mask, with infinite entries.
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        is_readable = is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta
        if not are_finite([tensor]) if is_trained else is_readable and tensor.isnan().any():
            raise DivergenceError(
                f"{name} is NaN or infinite, or large enough to overflow, so training would spend the budget "
                "and learn nothing. Initialise or load the model's weights first."
            )


def check_still_finite(is_finite: bool, step: int, planned: int) -> None:
    if not is_finite:
        raise DivergenceError(
            f"The weights overflowed, or are no longer finite, after step {step:,} of {planned:,}. The run "
            "stops, so as to spend no more. Lower the learning rate."
        )


class RateCheck:
    """A warm-up may start with one step at a rate of 0. A second is a mistake."""

    def __init__(self, *, is_an_experiment: bool) -> None:
        """A run under a known seed has no privacy to waste, and may only be reading its gradients."""
        self._is_an_experiment, self._has_moved, self._has_warned = is_an_experiment, False, False
        self._first_step: int | None = None

    def check(self, optimizer: Optimizer, step: int) -> None:
        groups = optimizer.param_groups
        # A rate of None is one that the optimizer sets for itself.
        rates = [1.0 if group.get("lr") is None else float(group["lr"]) for group in groups]
        if bad := [rate for rate in rates if not math.isfinite(rate)]:
            raise NoiseplanError(f"The learning rate is {bad[0]}. Give the optimizer a finite one.")
        self._first_step = step if self._first_step is None else self._first_step
        self._has_moved |= any(rates)
        if any(rates) or (step == 0 and any(group.get("initial_lr") for group in groups)):
            return
        problem = (
            f"The learning rate is 0 at step {step + 1:,}, which spends budget and trains nothing. Give the "
            "optimizer a rate, step its scheduler at each update, and give the schedule the plan's length."
        )
        if step > self._first_step and not (self._has_moved or self._is_an_experiment):
            raise NoiseplanError(problem)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(problem, stacklevel=2)


def rehearse_update(optimizer: Optimizer, factor: float, noise: float) -> None:
    """Takes one step of pure noise on tiny stand-ins. Only torch's own optimizers are known to allow that."""
    for own in _innermost(optimizer):
        if not type(own).__module__.startswith("torch.optim."):
            continue
        trial = copy.copy(own)  # It has no hooks, and no scheduler's patch.
        trial.state = defaultdict(dict)
        trial.param_groups = [
            group | {"params": [_stand_in(p, noise) for p in group["params"] if p.requires_grad]}
            for group in own.param_groups
        ]
        try:
            with scaled_rates(trial, factor):
                trial.step()
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise NoiseplanError(
                f"The optimizer fails on a trial step, and nothing is spent: {error}"
            ) from error
        if not are_finite(p for group in trial.param_groups for p in group["params"]):
            raise DivergenceError(
                "One step of the plan's noise makes the weights overflow, so nothing is spent. Lower the "
                "learning rate, and train weights in float32 if Adam's eps is too small for their type."
            )


def _innermost(optimizer: Any) -> Iterator[Optimizer]:
    for member in getattr(optimizer, "members", [optimizer]):
        yield getattr(member, "optimizer", member)  # Accelerate wraps it.


def _stand_in(parameter: Tensor, noise: float) -> Tensor:
    own = local(parameter)
    small = own[(slice(2),) * own.ndim].clone() if own.numel() else own.new_ones([2] * own.ndim)
    small.requires_grad_()
    small.grad = torch.full_like(small, min(noise, torch.finfo(small.dtype).max))
    return small
