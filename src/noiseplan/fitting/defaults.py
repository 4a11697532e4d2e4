"""The settings that `fit` chooses, from the model, the budget and the count of records alone."""

import math
from dataclasses import replace
from functools import partial

from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

from noiseplan.allocate.response import Noise
from noiseplan.models.problem import problem_of
from noiseplan.models.recipe import Recipe
from noiseplan.privacy.plan import Plan

# Chosen on the fitted tables of benchmarks/accuracy/table_tasks.py.
BATCH_OF_ROOT = 4.0
"""A batch is this many times the square root of the count of records."""
RECORDS_READ, FEWEST_EPOCHS, MOST_EPOCHS = 400_000, 8, 16
TUNED_EPOCHS = 3
"""For a model that gets no advice on its rate: it is usually large, and trials multiply its cost."""
MOMENTUM, SWINGS, COOL_DOWN = 0.9, 10, 0.25
FIRST_TRIED_RATE = 1e-3
TABLE_HARM, USUAL_NOISE, NOISE_POWER = 0.12, 1e-3, 0.35
"""A network on a table does best at this harm if its noise is the usual one, and at less if it is less."""
LINEAR_HARM = 0.17
MOST_STRIDE = 0.3
"""The rate times the clip. With little noise, more would only overshoot."""
BIAS_PACE = 4.0
"""Times the others' rate. A rare class needs the last bias to go far from where it starts."""
FORGETTING = 1.2
"""Over a classifier's run, weight decay shrinks the random start and the early noise by e to this power."""


def batch_size_for(records: int) -> int:
    return max(1, min(round(BATCH_OF_ROOT * math.sqrt(records)), records // 4))


def epochs_for(records: int, *, is_tuned: bool) -> int:
    return TUNED_EPOCHS if is_tuned else min(MOST_EPOCHS, max(FEWEST_EPOCHS, round(RECORDS_READ / records)))


def optimizer_for(model: nn.Module, *, is_tuned: bool) -> optim.Optimizer:
    """The matrices are its first group, and the biases its second."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = [each for each in trained if each.ndim > 1], [each for each in trained if each.ndim <= 1]
    groups = [{"params": part} for part in parts if part]
    return optim.Adam(groups, FIRST_TRIED_RATE) if is_tuned else optim.SGD(groups, 1.0)


def scheduled(recipe: Recipe) -> Recipe:
    """For an optimizer from `optimizer_for`, once the run's length is known."""
    for group in recipe.optimizer.param_groups if isinstance(recipe.optimizer, optim.SGD) else ():
        group["momentum"] = _momentum(recipe.steps)
    return replace(recipe, scheduler=LambdaLR(recipe.optimizer, partial(_rate_factor, recipe.steps)))


def _momentum(steps: int) -> float:
    """A short run would end while it still swings."""
    return min(MOMENTUM, max(0.0, 1 - SWINGS / steps))


def _rate_factor(steps: int, step: int) -> float:
    return min(1.0, (steps - step) / (COOL_DOWN * steps))


def table_rate(recipe: Recipe, plan: Plan) -> float:
    """For standardised inputs. Their weak directions hold the noise, and outliers magnify it."""
    problem, noise = problem_of(recipe), Noise(plan.noise_multipliers, plan.correlation)
    assert problem.drift
    motion = problem.drift.undecayed.motion(noise)
    is_linear = sum(isinstance(layer, nn.Linear) for layer in recipe.model.modules()) == 1
    harm = TABLE_HARM * (motion.drift / motion.reach / USUAL_NOISE) ** NOISE_POWER
    rate = problem.starting_rate * (LINEAR_HARM if is_linear else harm) / motion.harm
    return float(f"{min(rate, MOST_STRIDE / plan.clip):.3g}")


def for_a_table(recipe: Recipe, rate: float, *, is_classifier: bool) -> Recipe:
    groups = optimizer_for(recipe.model, is_tuned=False).param_groups
    for group in groups:
        group["lr"] = rate
    if is_classifier:
        groups[0]["weight_decay"] = weight_decay(rate, recipe.steps)
    if is_classifier and groups[1:]:
        groups.append({"params": [groups[1]["params"].pop()], "lr": BIAS_PACE * rate})
    optimizer = optim.SGD([group for group in groups if group["params"]])
    return scheduled(replace(recipe, optimizer=optimizer, scheduler=None))


def weight_decay(rate: float, steps: int) -> float:
    return FORGETTING * (1 - _momentum(steps)) / (rate * steps * (1 - COOL_DOWN / 2))
