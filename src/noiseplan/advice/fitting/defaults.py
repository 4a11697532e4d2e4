"""The settings that `fit` chooses, from the model, the budget and the count of records alone."""

import math
from dataclasses import replace
from functools import partial

from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import problem_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.geometry.blocks import blocks_of
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.plan import Plan
from noiseplan.tables.columns import Columns

# Chosen on the fitted tables of benchmarks/accuracy/table_tasks.py.
BATCH_OF_ROOT = 4.0
"""A batch is this many times the square root of the count of records."""
LARGE_BATCH = 512
"""A larger one leaves too few steps in an epoch for correlated noise, unless the records are many."""
RECORDS_READ, FEWEST_EPOCHS, MOST_EPOCHS = 400_000, 8, 16
DEEP_EPOCHS = 3
"""For any but a shallow network: it is usually large, and may need trials, which multiply its cost."""
MOMENTUM, SWINGS = 0.9, 10
"""Momentum remembers no more than one part in SWINGS of the run."""
COOL_DOWN = 0.25
FIRST_TRIED_RATE = 1e-3
CLASSIFIER_HARM, REGRESSION_HARM, USUAL_NOISE, NOISE_POWER = 0.15, 0.11, 1e-3, 0.35
"""A network on a table does best at this harm if its noise is the usual one, and at less if it is less."""
LINEAR_HARM = 0.17
MOST_STRIDE = 0.3
"""The rate times the clip. With little noise, more would only overshoot."""
BIAS_PACE = 4.0
"""Times the others' rate. A rare class needs the last bias to go far from where it starts."""
MUCH_NOISE, LEAST_ERROR = 0.007, 0.18
"""The noise of `Columns` at which a table gets all the weight decay, and the least `surprising_error`."""
WIDENING_POWER = 0.3
"""Chosen on the validation records of three CNNs."""
FORGETTING = 1.2
"""Over a run, weight decay shrinks the random start and the early noise by e to this power."""


def batch_size_for(records: int) -> int:
    most = min(records // 4, max(LARGE_BATCH, records // 100))
    return max(1, min(round(BATCH_OF_ROOT * math.sqrt(records)), most))


def epochs_for(records: int, *, is_deep: bool) -> int:
    return DEEP_EPOCHS if is_deep else min(MOST_EPOCHS, max(FEWEST_EPOCHS, round(RECORDS_READ / records)))


def optimizer_for(model: nn.Module, *, is_deep: bool) -> optim.Optimizer:
    """The matrices are its first group, and the biases its second."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = [each for each in trained if each.ndim > 1], [each for each in trained if each.ndim <= 1]
    groups = [{"params": part} for part in parts if part]
    return optim.Adam(groups, FIRST_TRIED_RATE) if is_deep else optim.SGD(groups, 1.0)


def scheduled(recipe: Recipe) -> Recipe:
    """For an optimizer from `optimizer_for`, once the run's length is known."""
    if isinstance(recipe.optimizer, optim.SGD):
        for group in recipe.optimizer.param_groups:
            group["momentum"] = _momentum(recipe.steps)
    return replace(recipe, scheduler=LambdaLR(recipe.optimizer, partial(_rate_factor, recipe.steps)))


def _momentum(steps: int) -> float:
    """A short run would end while it still swings."""
    return min(MOMENTUM, max(0.0, 1 - SWINGS / steps))


def _rate_factor(steps: int, step: int) -> float:
    return min(1.0, (steps - step) / (COOL_DOWN * steps))


def table_rate(recipe: Recipe, plan: Plan, columns: Columns) -> float:
    """For standardised inputs. Their weak directions hold the noise, and outliers magnify it."""
    problem, noise = problem_of(recipe), Noise(plan.noise_multipliers, plan.correlation)
    assert problem.drift
    motion = problem.drift.undecayed.motion(noise)
    is_linear = sum(isinstance(layer, nn.Linear) for layer in recipe.model.modules()) == 1
    usual = REGRESSION_HARM if columns.is_regression else CLASSIFIER_HARM
    harm = usual * (motion.drift / motion.reach / USUAL_NOISE) ** NOISE_POWER
    rate = problem.starting_rate * (LINEAR_HARM if is_linear else harm) / motion.harm
    return float(f"{min(rate, MOST_STRIDE / plan.clip):.3g}")


def for_a_table(recipe: Recipe, rate: float, columns: Columns) -> Recipe:
    """A regression bears decay less well, since it shrinks the predictions."""
    groups = optimizer_for(recipe.model, is_deep=False).param_groups
    for group in groups:
        group["lr"] = rate
    forgetting = FORGETTING * min(1, columns.noise / MUCH_NOISE) ** (1 if columns.is_regression else 0.5)
    travel = rate * recipe.steps * (1 - COOL_DOWN / 2) / (1 - _momentum(recipe.steps))
    groups[0]["weight_decay"] = forgetting / travel
    if groups[1:] and not columns.is_regression:
        groups.append({"params": [groups[1]["params"].pop()], "lr": BIAS_PACE * rate})
    optimizer = optim.SGD([group for group in groups if group["params"]])
    return scheduled(replace(recipe, optimizer=optimizer, scheduler=None))


def surprising_error(noise: float) -> float:
    """Of a regression, in spreads of its targets. Clipping more adds bias, which only much noise repays."""
    return min(1.0, LEAST_ERROR * max(1, MUCH_NOISE / noise) ** 0.5)


def rate_for_layers(recipe: Recipe, advised: float) -> float:
    """The advice goes by the first layer. A wider one after it, as in a CNN, bears less noise."""
    widths = [block.width for block in blocks_of(recipe.model, trained_by(recipe.optimizer))]
    return float(f"{advised * max(0.5, (widths[0] / max(widths)) ** WIDENING_POWER):.3g}")
