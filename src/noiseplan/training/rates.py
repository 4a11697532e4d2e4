"""Applies a plan's advice on the learning rate where no scheduler can undo it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import starting_rate, trained_by
from noiseplan.privacy.plan import Plan

ScaleLr = bool | Literal["advised"]
NEAR_ADVICE = 0.1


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
    """A run's `rate_factor`. What is advised is fixed at the first step, once any scheduler is built."""

    fixed: float | None
    advised: float | None = None
    planned: list[float] = field(default_factory=list)
    """For a run at a plan's `layer_rates`: their factors, in the optimizer's order."""
    by_layer: list[float] | None = None
    """The same, on the groups' own rates."""

    def value(self, plan: Plan, optimizer: Optimizer) -> float:
        if self.fixed is not None:
            return self.fixed
        self.advised = self.advised or rate_factor(plan, optimizer, "advised")
        return self.advised

    def of_layers(self, optimizer: Optimizer) -> dict[Tensor, float]:
        """They undo any ratios between the user's groups, but a group that has no rate stays still."""
        if self.by_layer is None and self.planned:
            groups = optimizer.param_groups
            ratios = {p: starting_rate(g) / starting_rate(groups[0]) for g in groups for p in g["params"]}
            pairs = zip(trained_by(optimizer), self.planned, strict=True)
            self.by_layer = [factor / (ratios[parameter] or 1) for parameter, factor in pairs]
        return dict(zip(trained_by(optimizer), self.by_layer, strict=True)) if self.by_layer else {}


def layer_factors(plan: Plan, model: nn.Module, optimizer: Optimizer) -> list[float]:
    """The plan's, in the optimizer's order."""
    if not _is_modelled(optimizer):
        raise NoiseplanError(
            "The plan's rates by layer are for one SGD, Adam, AdamW or RMSprop of torch's. Train with the "
            "kind of optimizer that it was designed for, or choose the rates yourself."
        )
    trained = trained_by(optimizer)
    own = set(trained)
    ordered: list[Tensor] = [parameter for parameter in model.parameters() if parameter in own]
    if [parameter.numel() for parameter in ordered] != [rate.size for rate in plan.layer_rates]:
        raise NoiseplanError(
            "The plan's rates by layer are for other parameters than this model trains. Design a plan for "
            "this model, or choose the rates yourself."
        )
    factors = {parameter: rate.factor for parameter, rate in zip(ordered, plan.layer_rates, strict=True)}
    return [factors[parameter] for parameter in trained]


def _is_modelled(optimizer: Optimizer) -> bool:
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wrapper hides its kind.
    return isinstance(inner, SGD | Adam | AdamW | RMSprop)


def is_advised(plan: Plan, optimizer: Optimizer, factor: float) -> bool:
    """Whether the run is at `plan.learning_rate`, allowing for a copy in single precision.

    Other optimizers get no advice, and rates by layer may not suit them.
    """
    if not _is_modelled(optimizer):
        return False
    rate = factor * starting_rate(optimizer.param_groups[0])
    return plan.learning_rate is not None and math.isclose(rate, plan.learning_rate, rel_tol=1e-6)


def is_at_server_rate(plan: Plan, optimizer: Optimizer, scale_lr: ScaleLr) -> bool:
    """`is_advised` for federated rounds, where it also decides the gradient's units."""
    if scale_lr == "advised" and not _is_modelled(optimizer):
        raise NoiseplanError(
            "The advised rate is for the kind of server optimizer that the plan was designed for: SGD, Adam, "
            "AdamW or RMSprop. Use that, or choose the rate yourself."
        )
    if scale_lr == "advised" or is_advised(plan, optimizer, factor := plan.lr_scale if scale_lr else 1.0):
        return True
    rate = factor * starting_rate(optimizer.param_groups[0])
    if plan.clip_quantile and math.isclose(rate, plan.learning_rate or math.inf, rel_tol=NEAR_ADVICE):
        warnings.warn(
            f"The server rate, {rate:g}, is near the advised {plan.learning_rate:g}, but any other rate acts "
            'on updates in their own units. If you meant the advised one, pass scale_lr="advised".',
            stacklevel=4,
        )
    return False


@contextmanager
def scaled_rates(
    optimizer: Optimizer, factor: float, own_factors: Mapping[Tensor, float] | None = None
) -> Iterator[None]:
    """Multiplies every group's rate for one update. Schedulers and checkpoints never see the product.

    A parameter in `own_factors` has a further factor on its rate, which leaves its decay as it is.
    """
    groups, kept = optimizer.param_groups, list(optimizer.param_groups)
    rates = [(group, group["lr"]) for group in groups] if factor != 1 else []
    try:
        for group, rate in rates:
            group["lr"] = rate * factor
        if own_factors:
            groups[:] = [part for group in kept for part in _by_factor(group, own_factors)]
        yield
    finally:
        groups[:] = kept
        for group, rate in rates:
            group["lr"] = rate


def _by_factor(group: dict[str, Any], factors: Mapping[Tensor, float]) -> Iterator[dict[str, Any]]:
    members = defaultdict(list)
    for parameter in group["params"]:
        members[factors.get(parameter, 1.0)].append(parameter)
    for factor, alike in members.items():
        yield group | {
            "params": alike,
            "lr": group["lr"] * factor,
            "weight_decay": group["weight_decay"] / factor,
        }
