"""Divides a budget between the trials, their scores and the final run, before any private record is read."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

from noiseplan.advice.learning_rate import fitted_rate
from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import problem_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.notes import undesigned
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling.base import FromRecords

SCORE_SHARE = 0.15
"""Of what a trial may spend."""
SCORED_RECORDS = 2_000
SCORE_CLIP = 0.5
"""A score from 0 to 1 is this far from one half at most."""
BATCH_SHRINKAGE = 4
LEAST_TRIAL_BATCH = 32


class Plans(NamedTuple):
    """`trial` and `final` hold the learning rates that the search starts from, which match in drift."""

    trial: Plan
    score: Plan
    final: Plan

    @property
    def score_deviation(self) -> float:
        """Of a released score: its noise, and at most as much as the choice of the scored records adds."""
        records = self.score.sampling.batch_size
        return SCORE_CLIP * math.hypot(self.score.noise_multipliers[0] / records, records**-0.5)


def designed(recipe: Recipe, budget: Budget, trials: int, share: float, options: Options | None) -> Plans:
    with warnings.catch_warnings(action="ignore"):  # The final design repeats any warning that matters.
        left = design(replace(recipe, public_data=None), budget, "uniform").budget
        cheaper = _cheaper(recipe)
        trial = design(cheaper, _part(left, share / trials * (1 - SCORE_SHARE)), options=options)
    score = _score_plan(recipe, _part(left, share / trials * SCORE_SHARE))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The recipe's learning rate")
        rest = replace(budget, spent=[*budget.spent, *[trial, score] * trials])
        final = design(recipe, rest, options=options)
    start = final.learning_rate or problem_of(recipe).starting_rate * final.lr_scale
    final_rule, trial_rule = _by_the_rule(recipe, final), _by_the_rule(cheaper, trial)
    return Plans(
        replace(trial, learning_rate=start * trial_rule / final_rule, loss_reduction=final.loss_reduction),
        score,
        replace(final, learning_rate=start),
    )


def _cheaper(recipe: Recipe) -> Recipe:
    """The same steps and schedule, on smaller batches. A schedule in epochs would change with the batch."""
    sampling = recipe.sampling
    if isinstance(sampling, FromRecords) and recipe.scheduler_interval == "step":
        smaller = max(sampling.batch_size // BATCH_SHRINKAGE, min(LEAST_TRIAL_BATCH, sampling.batch_size))
        sampling = replace(sampling, batch_size=smaller)
    return replace(recipe, sampling=sampling, epochs=None, public_data=None)


def _part(budget: Budget, share: float) -> Budget:
    """About this share of the budget, by the conversion from rho. Only the ledger certifies the total."""
    if budget.rho:
        return Budget(rho=share * (budget.rho - budget.selection_rho), delta=budget.delta)
    tail = -math.log(budget.delta or 0)
    rho = share * (math.sqrt(tail + (budget.epsilon or 0)) - math.sqrt(tail)) ** 2
    return Budget(epsilon=rho + 2 * math.sqrt(rho * tail), delta=budget.delta)


def _score_plan(recipe: Recipe, budget: Budget) -> Plan:
    """One step, whose batch is the records that are scored."""
    sampling = recipe.sampling
    if isinstance(sampling, FromRecords):
        sampling = replace(sampling, batch_size=min(SCORED_RECORDS, sampling.records))
    return Plan(
        calibrate([1.0], sampling, budget),
        sampling=sampling,
        budget=budget,
        clip=SCORE_CLIP,
        notes=undesigned("The noisy score of one trial."),
        privacy_unit=recipe.privacy_unit,
    )


def _by_the_rule(recipe: Recipe, plan: Plan) -> float:
    noise = Noise(plan.noise_multipliers, plan.correlation if plan.bands > 1 else None)
    return fitted_rate(problem_of(recipe), noise) or 1.0
