"""The noise whose worst ratio to each response's own optimum is least.

The best noise for a weighted sum of the ratios is a problem for one response. Its value bounds the least
worst ratio from below, and the two meet at the right weights: so only the weights are searched.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from noiseplan.allocate.correlated.fitting import Correlator, predicted_error
from noiseplan.allocate.response import Array, Noise
from noiseplan.allocate.schedules.square_root import square_root_charges
from noiseplan.allocate.spending import Spending

EXACT_GAP, EXACT_ROUNDS = 1e-11, 3_000
STEERING_GAP, STEERING_ROUNDS = 1e-4, 100
FITTING_GAP, FITTING_ROUNDS = 3e-3, 7
LARGEST_MOVE, LEAST_LOG_WEIGHT = 2.0, -60.0

Answer = TypeVar("Answer")


def ratios(errors: Array, least: Array) -> Array:
    """A response that no noise can harm has ratio 1."""
    return np.divide(errors, least, out=np.ones_like(errors), where=least > 0)


def robust_schedule(sensitivities: Array, own: Sequence[Noise], spending: Spending) -> Noise:
    """For `sensitivities` of shape (responses, steps), where each response does best with its `own` noise."""
    least = np.einsum("ms,ms->m", sensitivities, [noise.multipliers**2 for noise in own])
    if not (least > 0).any():
        return spending.uniform
    sensitivities = sensitivities[least > 0] / least[least > 0, None]

    def respond(weights: Array) -> tuple[Array, Array]:
        charges = square_root_charges(weights @ sensitivities, spending)
        return charges, sensitivities @ (1 / charges)

    if spending.amplified_rate is None:
        return spending.noise(balance(respond, len(sensitivities), EXACT_GAP, EXACT_ROUNDS))
    schedule, found = balance(respond, len(sensitivities), STEERING_GAP, STEERING_ROUNDS), [spending.uniform]

    def worst(noise: Noise) -> float:
        return float((sensitivities @ noise.multipliers**2).max())

    def tempered(power: float) -> float:
        found.append(spending.noise(schedule**power))
        return worst(found[-1])

    # The real accountant punishes small multipliers more than the stand-in, so it picks how flat to go.
    minimize_scalar(tempered, bounds=(0, 1.1), options={"xatol": 0.03})
    return min(found, key=worst)


def robust_correlation(factors: Sequence[Array], own: Sequence[Noise], correlator: Correlator) -> Noise:
    """For a factor of each response's G."""
    scaled = [part / predicted_error(part, noise) ** 0.5 for part, noise in zip(factors, own, strict=True)]

    def respond(weights: Array) -> tuple[Noise, Array]:
        parts = [weight**0.5 * part for weight, part in zip(weights, scaled, strict=True)]
        noise = correlator.fit(np.hstack(parts))
        return noise, np.array([predicted_error(part, noise) for part in scaled])

    return balance(respond, len(scaled), FITTING_GAP, FITTING_ROUNDS)


def balance(
    respond: Callable[[Array], tuple[Answer, Array]], responses: int, gap: float, rounds: int
) -> Answer:
    """Shift weight toward the worst ratios, by mirror ascent with Barzilai-Borwein steps.

    `respond` gives the best answer for some weights, and its ratios. The answer with the least worst wins.
    """
    logits, step, bound = log_softmax(np.zeros(responses)), 2.0, 0.0
    best, found = respond(np.exp(logits))
    least_worst = found.max()
    for _ in range(rounds - 1):
        weights = np.exp(logits)
        bound = max(bound, weights @ found)
        if least_worst <= bound * (1 + gap):
            break
        slopes = np.log(found / (weights @ found))
        step = min(step, LARGEST_MOVE / max(slopes.max(), weights @ np.abs(slopes)))
        moved = log_softmax(np.maximum(logits + step * slopes, LEAST_LOG_WEIGHT))
        answer, after = respond(np.exp(moved))
        shift = np.exp(moved) - weights
        curvature = shift @ np.log(found / after)
        step = shift @ (moved - logits) / curvature if curvature > 0 else 2 * step
        logits, found = moved, after
        if found.max() < least_worst:
            best, least_worst = answer, found.max()
    return best
