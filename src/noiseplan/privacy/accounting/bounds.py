"""Bounds in closed form: the Gaussian curve and Renyi divergences, turned into epsilon by dp-accounting.

It is imported on first use, as it takes longer to import than most certificates take to compute.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from noiseplan.privacy.accounting.levels import Levels, Stage
from noiseplan.privacy.checks import Floats

_ANY_ORDERS = 1 + np.geomspace(0.011, 1e14, 1500)
_WHOLE_ORDERS = np.unique(np.geomspace(2, 4096, 90).astype(int))
_FAINT = 1e-8  # below this 1 / sigma, the Gaussian curve's two terms cancel in floating point
_LEFT_OUT = 1e-6  # the share of delta for each of: unlikely counts of uses, round-off


def gaussian_epsilon(rho: float, delta: float) -> float:
    """Exact for one Gaussian mechanism, or several composed, with this total charge."""
    if (mu := math.sqrt(2 * rho)) < _FAINT:
        return _faint_epsilon(mu, delta)
    from dp_accounting import get_epsilon_gaussian

    with np.errstate(divide="ignore"):
        epsilon = float(get_epsilon_gaussian(1 / mu, delta))
    if epsilon == 0 and math.erf(math.sqrt(rho) / 2) * (1 + 1e-12) <= delta:
        return 0.0
    return epsilon * (1 + 1e-9) + 1e-11  # the root finder may stop on either side


def zcdp_epsilon(rho: float, delta: float) -> float:
    """Holds for every rho-zCDP mechanism, Gaussian or not."""
    return _convert(_ANY_ORDERS, rho * _ANY_ORDERS, delta)


def seen_batches_epsilon(sigma: float, rate: float, steps: int, delta: float) -> float:
    """For Poisson batches that are no secret, under zero-out adjacency.

    Both neighbours then draw the same batches, whatever was released. A record that is in k of them faces k
    Gaussian mechanisms, so delta is the mean of their exact curves over a binomial k.
    """
    from scipy.stats import binom

    uses = np.arange(1, steps + 1)
    log_chances = binom.logpmf(uses, steps, rate)
    is_kept = log_chances > math.log(_LEFT_OUT * delta) - math.log(steps)
    mus, log_chances = np.sqrt(uses[is_kept]) / sigma, log_chances[is_kept]

    def log_excess(epsilon: float) -> float:
        first = special.log_ndtr(mus / 2 - epsilon / mus)
        second = epsilon + special.log_ndtr(-mus / 2 - epsilon / mus)
        gaps = second - first - 1e-14 * (1 + epsilon - first)  # round-off must not close a gap
        log_deltas = first + np.log(-np.expm1(gaps))
        return float(special.logsumexp(log_chances + log_deltas)) - math.log(delta * (1 - 2 * _LEFT_OUT))

    if not len(mus) or log_excess(0) <= 0:
        return 0.0
    most = gaussian_epsilon(mus[-1] ** 2 / 2, delta / 2)
    if log_excess(most) >= 0:
        return most
    return float(optimize.brentq(log_excess, 0, most, xtol=1e-12)) * (1 + 1e-9) + 1e-11


def renyi_epsilon(stages: Sequence[Stage], delta: float, rho: float) -> float:
    """Poisson-sampled Gaussian steps, with rates below 1, and a further charge of `rho`."""
    worst = sum(_log_moments(levels, rate) for levels, rate in stages)
    return _convert(_WHOLE_ORDERS, worst / (_WHOLE_ORDERS - 1) + rho * _WHOLE_ORDERS, delta)


def _log_moments(levels: Levels, rate: float) -> Floats:
    """log E[likelihood ratio ** order] of the worst group, for each whole order."""
    hits = np.arange(2, _WHOLE_ORDERS[-1] + 1)
    exponent = np.outer(levels.knots**2 / 2, hits * (hits - 1.0))
    log_expm1 = exponent + np.log(-np.expm1(-exponent))
    log_factorial = special.gammaln(np.arange(_WHOLE_ORDERS[-1] + 1) + 1)
    # The binomial sum for E[likelihood ratio ** order] - 1. Its terms are all positive, so round-off
    # cannot make a divergence zero or negative, which dp-accounting would report as epsilon 0.
    log_excess = np.empty((len(levels.knots), len(_WHOLE_ORDERS)))
    for column, order in enumerate(_WHOLE_ORDERS):
        k = hits[: order - 1]
        log_choose = log_factorial[order] - log_factorial[k] - log_factorial[order - k]
        terms = log_expm1[:, : order - 1] + (
            log_choose + k * math.log(rate) + (order - k) * math.log1p(-rate)
        )
        peak = terms.max(axis=1)
        log_excess[:, column] = peak + np.log(np.exp(terms - peak[:, None]).sum(axis=1))
    return (levels.counts @ np.logaddexp(0, levels.log_mix(log_excess))).max(axis=0)


def _faint_epsilon(mu: float, delta: float) -> float:
    """At epsilon = mu (a + mu / 2), delta is E[1 - exp(-mu Y)] for Y = max(Z - a, 0): just below mu E[Y]."""

    def log_excess(a: float) -> float:
        mills_ratio = math.sqrt(math.pi / 2) * special.erfcx(a / math.sqrt(2))
        return (
            math.log(mu / delta / math.sqrt(2 * math.pi)) - a * a / 2 + math.log1p(-a * mills_ratio) + 1e-12
        )

    if log_excess(-mu / 2) <= 0:
        return 0.0
    return mu * (float(optimize.brentq(log_excess, -mu / 2, 40, xtol=1e-13)) + mu / 2 + 1e-12)


def _convert(orders: Floats, divergences: Floats, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(orders.tolist(), (divergences * (1 + 1e-9) + 1e-300).tolist(), delta)[0])
