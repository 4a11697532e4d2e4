"""Scales a schedule until it spends the budget. A plan certifies the result again for itself."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from noiseplan.arguments import NonNegative, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.accounting import bounds
from noiseplan.privacy.accounting.cost import Cost
from noiseplan.privacy.budget import ROUND_OFF_OF_A_SUM, Budget, check_budget, share_spent
from noiseplan.privacy.certificate import Certificate, certify_runs
from noiseplan.privacy.checks import MAX_MULTIPLIER, MIN_MULTIPLIER, Floats
from noiseplan.privacy.ledger import all_runs
from noiseplan.privacy.runs import Run, by_group, cost_of
from noiseplan.privacy.sampling import Sampling

_ROUND_OFF = 1e-14  # 80 floors of rho / 80 do not add up to exactly rho
_LEAST_EPSILON = 1e-12  # stands for an epsilon of zero, which is no budget

# Shares of an epsilon budget to land between. The gap below 1 lets a plan load where round-off differs.
_CLOSED_FORM, _NUMERICAL, _ROUGH = (1 - 1e-8, 1 - 1e-10), (0.997, 0.999), (0.995, 1.015)


def calibrate(
    schedule: ArrayLike, sampling: Sampling, budget: Budget, *, floor: float = 0.0, bands: int = 1
) -> Floats:
    """The multipliers whose charges are max(floor, k * schedule), with the one k that spends the budget."""
    check_budget(budget, sampling)
    period = sampling.period(bands)
    floor = checked("floor", floor, NonNegative)
    weights = _weights(schedule, floor)
    earlier = all_runs(budget.spent)
    is_amplified = sampling.is_amplified or any(run.sampling.is_amplified for run in earlier)
    is_numerical = is_amplified or budget.selection_rho > 0 or any(run.selection_rho for run in earlier)
    aim = _aim(budget, is_numerical)
    least, most = (sampling.unit_charge / sigma**2 for sigma in (MAX_MULTIPLIER, MIN_MULTIPLIER))

    def multipliers(log_k: float) -> Floats:
        charges = np.maximum(max(floor, least), math.exp(log_k) * weights)
        return np.clip(np.sqrt(sampling.unit_charge / charges), MIN_MULTIPLIER, MAX_MULTIPLIER)

    def cost(log_k: float) -> Cost:
        unit = earlier[0].privacy_unit if earlier else "record"
        return cost_of([*earlier, Run(multipliers(log_k), sampling, bands, budget.selection_rho, unit)])

    def used(log_k: float, rough: bool = False) -> float:
        """The share spent of the rho budget, or of the epsilon aimed at."""
        total = cost(log_k)
        if budget.epsilon is None or budget.delta is None:
            left = (budget.rho or 0) - total.selection_rho
            return total.training_rho / left if left > 0 else math.inf
        return total.epsilon(budget.delta, rough=rough)[0] / aim

    limits = math.log(max(floor, least)) - 1e-9, math.log(max(floor, most))
    full, _ = _NUMERICAL if is_numerical and budget.epsilon else _CLOSED_FORM
    if earlier and all(used(limits[0], rough) >= full for rough in (True, False)):
        raise NoiseplanError(_nothing_left(budget, floor))
    uses = math.ceil(len(weights) / period)
    if earlier and _needs_no_noise(earlier, budget, sampling.group_rate(bands), uses):
        raise NoiseplanError(
            f"A budget of {budget}, is not spent even with no noise: its delta covers the whole chance that "
            "this run samples a record. Lower delta to well below the sampling rate."
        )
    rho = budget.rho or _gaussian_rho(aim, budget.delta or 0)
    start, slope = math.log(rho) - math.log(by_group(weights, period).sum(axis=1).max()), 1.0
    if budget.rho is not None:
        window = (1 - 1e-13, 1 - 1e-15)
    elif is_numerical:
        window = _NUMERICAL
        if sampling.is_amplified:  # steer by the central limit: the cost is rate^2 (e^(2 charge) - 1)
            per_step = 2 * rho / (bands * sampling.group_rate()) ** 2 / uses
            start = math.log(max(math.log1p(per_step) / 2, least) / math.sqrt(np.mean(weights**2)))
            slope = min(0.55 + 0.3 * math.log1p(per_step), 2.0)
        start, _, slope = _search(lambda log_k: used(log_k, rough=True), start, slope, limits, _ROUGH)
    else:
        window = _CLOSED_FORM
    log_k, share, _ = _search(used, start, slope, limits, window)
    if budget.epsilon and aim > budget.epsilon:
        stride = 0.08
        while share * aim > budget.epsilon and log_k > limits[0]:
            log_k, stride = max(log_k - stride, limits[0]), 2 * stride
            share = used(log_k)
        share = share * aim / budget.epsilon

    slack = _ROUND_OFF * (budget.rho / (budget.rho - budget.selection_rho) if budget.rho else 1)
    if not share <= 1 + slack:
        raise NoiseplanError(_overspent(share, budget, floor, len(weights)))
    if share < 0.99 and log_k >= limits[1]:
        raise NoiseplanError(
            f"A budget of {budget} is not spent even with multipliers down to {MIN_MULTIPLIER:g}, the least "
            "supported. Lower the budget, and check that delta is well below the sampling rate."
        )
    return multipliers(log_k)


def own_budget(budget: Budget, certificate: Certificate) -> Budget:
    """The part of a budget with earlier runs that one more run takes, with the margin of `calibrate`."""
    if certificate.rho is not None and budget.rho:
        return replace(
            budget, spent=(), rho=max(certificate.rho, math.nextafter(budget.selection_rho, math.inf))
        )
    _, top = _NUMERICAL if certificate.rho is None or budget.selection_rho else _CLOSED_FORM
    return replace(budget, spent=(), epsilon=(certificate.epsilon or _LEAST_EPSILON) / top)


def spends_the_rest(certificate: Certificate, budget: Budget) -> bool:
    """Whether a run pays the budget's selection and takes what is left, as closely as `calibrate` would."""
    runs = all_runs([certificate])
    if not budget.spent or sum(run.selection_rho for run in runs) < budget.selection_rho:
        return False
    total = certify_runs(all_runs(budget.spent) + runs, budget.delta)
    return _NUMERICAL[0] <= share_spent(budget, total) <= 1 + ROUND_OFF_OF_A_SUM


def _needs_no_noise(earlier: list[Run], budget: Budget, rate: float, uses: int) -> bool:
    """Whether delta can pay for giving away every sampled record. A search is slow to find that out."""
    if rate == 1 or budget.epsilon is None or budget.delta is None:
        return False
    left = budget.delta + math.expm1(uses * math.log1p(-rate))
    if left <= 0:
        return False
    before = cost_of(earlier)
    before = replace(before, selection_rho=before.selection_rho + budget.selection_rho)
    return before.epsilon(left, rough=True)[0] <= budget.epsilon


def _weights(schedule: ArrayLike, floor: float) -> Floats:
    weights = checks.array("The schedule", schedule)
    checks.step_count(len(weights))
    if not (np.all(np.isfinite(weights) & (weights >= 0)) and weights.max() > 0):
        raise NoiseplanError(
            "The weights of a schedule must be finite, none negative and at least one above zero."
        )
    if floor == 0 and weights.min() == 0:
        raise NoiseplanError(
            f"Step {weights.argmin()} has weight zero, and would get infinite noise. Set a floor above zero."
        )
    return weights / weights.max()


def _aim(budget: Budget, is_numerical: bool) -> float:
    """The epsilon to search for. The accountant is slow just above zero, so that stretch is stepped over.

    Far below delta, epsilon hardly matters: 2.5% more noise takes it from delta / 20 to zero.
    """
    epsilon, delta = budget.epsilon or 0, budget.delta or 0
    return delta / 20 if is_numerical and epsilon < delta / 50 else epsilon


def _gaussian_rho(epsilon: float, delta: float) -> float:
    """Roughly the charge that an epsilon budget buys without sampling: a place to start the search."""
    epsilon, log_delta = min(max(epsilon, 1e-12), 1e12), -math.log(delta)
    return 1.5 * (epsilon / (math.sqrt(log_delta + epsilon) + math.sqrt(log_delta))) ** 2


def _search(
    used: Callable[[float], float],
    x: float,
    slope: float,
    limits: tuple[float, float],
    window: tuple[float, float],
) -> tuple[float, float, float]:
    """Secant steps on log(used), kept inside a bracket. Returns x, used(x) and the last slope.

    If no x lands in the window, returns the largest x seen below it, or else the lower limit. The caller
    relies on the returned share alone, so `used` need not be smooth or monotonic.
    """
    under: tuple[float, float] | None = None
    over, last, stride = math.inf, None, 2.0
    for attempt in range(200):
        x = min(max(x, limits[0]), limits[1])
        share = used(x)
        miss = math.log(max(share, 1e-300) / (sum(window) / 2))
        if last is not None and x != last[0]:
            slope = max((miss - last[1]) / (x - last[0]), 1e-9)
        if window[0] <= share <= window[1] or x == limits[1 if share < window[0] else 0]:
            return x, share, slope
        if share < window[0]:
            under = x, share
        else:
            over = x
        last = x, miss
        x -= min(max(miss / slope, -stride), stride)
        stride *= 1.5
        if under is not None and over < math.inf:
            if over - under[0] < (window[1] - window[0]) / 100:
                break
            if not under[0] < x < over or (attempt > 5 and attempt % 2):
                x = (under[0] + over) / 2
    x, share = under or (limits[0], used(limits[0]))
    return x, share, slope


def _nothing_left(budget: Budget, floor: float) -> str:
    charged = [f"selection_rho {budget.selection_rho:g}"] if budget.selection_rho else []
    charged += [f"a floor of {floor:g} on each step"] if floor else []
    besides = f" once it pays for {' and '.join(charged)}" if charged else ""
    return (
        f"A budget of {budget}, has next to nothing left for training{besides}. Raise it: it is the total "
        "for all runs, under the one adjacency that covers them."
    )


def _overspent(share: float, budget: Budget, floor: float, steps: int) -> str:
    selection = budget.selection_rho
    if budget.epsilon and budget.delta and selection:
        alone = bounds.zcdp_epsilon(selection, budget.delta)
        if alone > budget.epsilon or not floor:
            return (
                f"selection_rho {selection:g} alone spends epsilon {alone:.4g}, which leaves nothing of "
                f"{budget} for training. Raise the budget."
            )
    if floor:
        return (
            f"A floor of {floor:g} on each of {steps:,} steps already exceeds the budget of {budget}: it "
            f"spends {share:.9g} times as much. Lower the floor or raise the budget."
        )
    return f"A budget of {budget} needs multipliers above {MAX_MULTIPLIER:g}, the most supported. Raise it."
