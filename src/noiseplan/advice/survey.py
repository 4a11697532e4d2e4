"""`survey`: how much noise survives at each batch size and number of epochs, before any training."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated

import numpy as np
import torch

from noiseplan.advice.learning_rate import fitted_rate
from noiseplan.advice.optimizer.closed_form import OptimizerAlone
from noiseplan.advice.optimizer.drift import USUAL_WIDTH, Drift
from noiseplan.allocate.correlated.fitting import LONG_WIDTH, band_choices, predicted_error
from noiseplan.allocate.correlated.toeplitz import fit_coefficients, power_spectrum
from noiseplan.allocate.response import Candidate, Noise
from noiseplan.allocate.selection.advice import rounded
from noiseplan.allocate.selection.closed_form import choose_by_closed_form
from noiseplan.allocate.spending import Spending
from noiseplan.arguments import Count, Must, validated
from noiseplan.descriptions.problem import Problem, problem_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget, check_budget
from noiseplan.privacy.sampling import Poisson
from noiseplan.privacy.sampling.base import FromRecords
from noiseplan.privacy.strategy import Strategy

BATCH_SIZES, EPOCH_COUNTS = 6, 5
"""Each is half of the one before."""
LARGEST_BATCH = 8_192
FEWEST_STEPS, MOST_STEPS = 10, 50_000
COARSENESS = 0.006
"""Over the number of steps, the noise that does as much harm as taking so few. Fitted to real training."""
NEGLIGIBLE_NOISE = 1.05
"""Less compute is recommended if it leaves no more than this many times the least noise."""


@dataclass(frozen=True)
class Row:
    batch_size: int
    epochs: int
    steps: int
    bands: int
    noise: float
    """The drift over the farthest that gradients could move a parameter, raised for a run of few steps."""
    learning_rate: float | None


@dataclass(frozen=True)
class Survey:
    """Estimates for each choice. Only `design` certifies one."""

    rows: list[Row]
    recommended: Row
    """The fewest epochs that leave nearly the least noise, at their best batch size."""
    verdict: str


@validated("budget")
def survey(
    model: Recipe | Annotated[Count, Must("a number of records")], budget: Budget, *, max_epochs: Count
) -> Survey:
    """Lays out batch sizes and epochs against the noise that the best plan for each leaves. It reads no data.

    >>> found = survey(2_000, Budget(epsilon=1, delta=1e-5), max_epochs=2)
    >>> found.recommended.steps == found.recommended.epochs * (2_000 // found.recommended.batch_size)
    True

    Args:
        model: A `Recipe`, whose schedule is stretched to each length. Or else the number of records, for
            Poisson sampling and SGD at a constant rate, with momentum 0.9 and clip 1.
        budget: What the run may spend.
        max_epochs: The limit on compute, in passes over the records.

    Raises:
        NoiseplanError: If an argument is wrong, or the records are too few for a run of 10 steps.
    """
    recipe = model if isinstance(model, Recipe) else _usual_recipe(model)
    if not isinstance(sampling := recipe.sampling, FromRecords):
        raise NoiseplanError(
            f"A survey counts epochs, and {type(sampling).__name__} has no count of records. Use Poisson or "
            "FixedOrder."
        )
    check_budget(budget, sampling)
    problem, epoch_counts = problem_of(recipe), _halvings(max_epochs, EPOCH_COUNTS)
    if problem.why_unmodelled:
        raise NoiseplanError(f"A survey needs SGD, Adam, AdamW or RMSprop. {problem.why_unmodelled}")
    largest = min(max(LARGEST_BATCH, sampling.records // 64), max(1, sampling.records // 2))
    estimator, reason = _Estimator(problem, sampling, budget), problem.grounds().refusal
    rows = [
        estimator.row(batch_size, epochs, is_advised=not reason)
        for epochs in epoch_counts
        for batch_size in _halvings(2 ** (largest.bit_length() - 1), BATCH_SIZES)
        if FEWEST_STEPS <= epochs * (sampling.records // batch_size) <= MOST_STEPS
    ]
    if not rows:
        raise NoiseplanError(
            f"{max_epochs:,} epochs of {sampling.records:,} records give no run of {FEWEST_STEPS} to "
            f"{MOST_STEPS:,} steps. Check both numbers."
        )
    least = min(row.noise for row in rows)
    best = min(
        (row for row in rows if row.noise <= NEGLIGIBLE_NOISE * least), key=lambda r: (r.epochs, r.noise)
    )
    verdict = f"Train for {best.epochs:,} epoch{'s' * (best.epochs > 1)} with batches of {best.batch_size:,}"
    if reason:
        return Survey(rows, best, f"{verdict}. No learning rate is advised, since {reason}.")
    return Survey(rows, best, f"{verdict}, at the plan's learning_rate: about {best.learning_rate:g}.")


def _usual_recipe(records: int) -> Recipe:
    with torch.random.fork_rng([]):
        layer = torch.nn.Linear(USUAL_WIDTH, 100)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1, momentum=0.9)
    sampling = Poisson(batch_size=1, records=records)
    return Recipe(layer, torch.nn.CrossEntropyLoss(), optimizer, steps=1, clip=1, sampling=sampling)


def _halvings(most: int, count: int) -> list[int]:
    return sorted({max(1, most >> times) for times in range(count)})


class _Estimator:
    """Chooses as `auto` does with no data, but among Toeplitz strategies alone, which are quick to fit."""

    def __init__(self, problem: Problem, sampling: FromRecords, budget: Budget) -> None:
        self._problem, self._sampling, self._budget = problem, sampling, budget
        self._spending = cache(self._uncached_spending)

    def row(self, batch_size: int, epochs: int, is_advised: bool) -> Row:
        spending = self._spending(batch_size, epochs)
        groups = [group.stretched(spending.steps) for group in self._problem.unsimulated.groups]
        drift, uniform = Drift(groups, self._problem.clip, batch_size), spending.uniform
        prior = OptimizerAlone(groups).prior(LONG_WIDTH)
        power, baseline = power_spectrum(prior), predicted_error(prior, uniform)
        candidates: list[Candidate] = []
        for bands in band_choices(spending, self._problem.most_bands(Options())):
            strategy = Strategy.toeplitz(fit_coefficients(power, bands), spending.steps)
            noise = Noise(np.full(spending.steps, self._multiplier(spending, epochs, bands)), strategy)
            candidates.append(Candidate(noise, "correlated", predicted_error(prior, noise) / baseline))
            if candidates[1:] and candidates[-1].predicted > candidates[-2].predicted:
                break
        noise = uniform
        if candidates:
            noise = choose_by_closed_form(uniform, candidates, lambda n: drift.advice(uniform, n), True).noise
        fitted = is_advised and fitted_rate(self._problem, noise, drift)
        rate = rounded(fitted) if fitted else None
        return Row(
            batch_size,
            epochs,
            spending.steps,
            noise.bands,
            math.hypot(drift.surviving_noise(noise), COARSENESS / spending.steps),
            rate,
        )

    def _multiplier(self, spending: Spending, epochs: int, bands: int) -> float:
        """Under Poisson sampling, b bands cost what batches b times as large do, which other rows share."""
        if not spending.sampling.is_amplified:
            return float(spending.uniform.multipliers[0])
        priced = self._spending(spending.sampling.batch_size * bands, epochs)
        uses = math.ceil(spending.steps / bands)  # Epochs are cut to whole batches, so the counts can differ.
        return float(priced.uniform.multipliers[0]) * math.sqrt(uses / priced.steps)

    def _uncached_spending(self, batch_size: int, epochs: int) -> Spending:
        sampling = replace(self._sampling, batch_size=batch_size)
        return Spending(sampling, self._budget, epochs * (sampling.records // batch_size), floor=0)
