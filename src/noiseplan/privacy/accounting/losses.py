"""The privacy loss of one mechanism on a grid, rounded to the safe side.

This is the "connect the dots" rounding (Doroshenko et al., arXiv:2207.04380) that dp-accounting uses,
on whole arrays: the mass between two grid points is split between them so that the result dominates.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from noiseplan.privacy.checks import Floats

# The bound rests on these. Each is a bound on round-off, and is spent on moving mass upwards.
_NORMAL_ERROR = 1e-15  # relative, of a normal tail near the centre; its argument's error grows further out
_EXP_ERROR = 1e-13  # relative, of exp(-x): x times the unit round-off 1.1e-16, for x up to 745
TINY = 1e-300  # more than underflow can lose

# These keep floats finite.
MAX_EXPONENT = 700  # exp overflows at 709.8
_LINEAR_FROM = 600  # leaves room to divide by a rate; past it, the log ratio is the loss plus a constant
_NORMAL_REACH = 40  # the normal tail beyond this is zero as a float
_LOG_B_RANGE = -200, 50  # holds the first b for every rho from 1e-24 to 200
_FIRST_STEP, _HALVINGS = 128.0, 60  # the steps span that range, and end at round-off


class Losses(NamedTuple):
    """`masses[i]` is the probability of a loss of (first + i) * width; `infinite`, of one off the grid."""

    first: int
    masses: Floats
    infinite: float


def gaussian_range(mu: float, rate: float, tail: float) -> tuple[float, float]:
    """The losses on removing a record, less a probability `tail` at each end."""
    reach = -special.ndtri(tail) * mu
    if rate == 1:
        return mu**2 / 2 - reach, mu**2 / 2 + reach
    low, high = np.logaddexp(math.log1p(-rate), math.log(rate) + (mu**2 / 2 + reach) * np.array([-1, 1]))
    return float(low), float(high)


def gaussian_losses(mu: float, rate: float, width: float, tail: float) -> tuple[Losses, Losses]:
    """(1 - rate) N(0, 1) + rate N(mu, 1) against N(0, 1), and the reverse: removing and adding a record."""
    low, high = gaussian_range(mu, rate, tail)
    first, last = math.floor(low / width) - 1, math.ceil(high / width) + 1
    grid = np.arange(first, last + 1) * width
    lift = np.expm1(np.minimum(grid, MAX_EXPONENT)) + rate  # rate times the normals' likelihood ratio
    if rate == 1:
        log_ratio = grid
    else:
        excess_ratio = np.maximum(np.expm1(np.minimum(grid, _LINEAR_FROM)) / rate, -1)
        with np.errstate(divide="ignore"):
            log_ratio = np.log1p(excess_ratio) + np.maximum(grid - _LINEAR_FROM, 0)
    cuts = np.concatenate([[-np.inf], log_ratio / mu + mu / 2, [np.inf]])  # the outputs with these losses
    absent, absent_error = _normal_masses(cuts, mu)
    present, present_error = _normal_masses(cuts - mu, mu)
    inner = slice(1, -1)
    error = rate * present_error[inner] + (np.abs(lift[1:]) + rate) * absent_error[inner]
    excess = rate * present[inner] - lift[:-1] * absent[inner] + error
    remove = _split(first, (1 - rate) * absent + rate * present, excess, width)
    if rate == 1:
        return remove, remove
    excess = lift[1:] * absent[inner] - rate * present[inner] + error
    excess *= np.exp(-np.clip(grid[1:], -MAX_EXPONENT, MAX_EXPONENT))
    return remove, _split(-last, absent[::-1], excess[::-1], width)


def zcdp_reach(rho: float, tail: float) -> float:
    """The loss that `zcdp_losses` exceeds with probability at most `tail`."""
    return rho + 2 * math.sqrt(-rho * math.log(tail))


def zcdp_losses(rho: float, width: float, tail: float) -> Losses:
    """A pair (P, Q) that dominates every rho-zCDP mechanism: "A selection charge" in docs/certificate.md.

    At the loss (2b + 1) rho - log(1 + 1 / b), P has exp(-b^2 rho) above it and Q has exp(-(b + 1)^2 rho).
    The negative side mirrors this, and b starts where the two sides add up to 1. For rho up to 200.
    """

    def surplus(log_b: float) -> float:
        b = math.exp(log_b)
        return math.log(-math.expm1(-b * b * rho)) + (b + 1) ** 2 * rho

    last = math.ceil(zcdp_reach(rho, tail) / width)
    grid = np.arange(last + 1) * width
    log_b, step = np.full(last + 1, optimize.brentq(surplus, *_LOG_B_RANGE, xtol=1e-15)), _FIRST_STEP
    for _ in range(_HALVINGS):  # bisection, for every grid point at once
        b = np.exp(log_b + step)
        log_b += step * ((2 * b + 1) * rho - np.log1p(1 / b) <= grid)
        step /= 2
    b = np.exp(log_b)
    p, q = np.exp(-(b**2) * rho), np.exp(-((b + 1) ** 2) * rho)
    masses = np.concatenate([q[-1:], -np.diff(q)[::-1], -np.diff(p), p[-1:]]).clip(0)
    error = _EXP_ERROR * np.concatenate([q[-2::-1], p[:-1]])
    excess = masses[1:-1] - np.exp(np.minimum(np.arange(-last, last) * width, MAX_EXPONENT)) * masses[-2:0:-1]
    return _split(-last, masses, excess + error, width)


def _normal_masses(cuts: Floats, mu: float) -> tuple[Floats, Floats]:
    """The standard normal's mass between the cuts, from the nearer tail, and a bound on its round-off."""
    distance = np.minimum(np.abs(cuts), _NORMAL_REACH)
    tails = special.ndtr(-distance)
    right = cuts > 0
    masses = np.diff(np.where(right, -tails, tails)) + np.diff(right)
    error = _NORMAL_ERROR * (1 + distance) * (1 + distance + mu) * tails + TINY * (distance < _NORMAL_REACH)
    return np.maximum(masses, 0), error[:-1] + error[1:] + _NORMAL_ERROR * masses


def _split(first: int, masses: Floats, excess: Floats, width: float) -> Losses:
    """`masses` is P of each interval, the two outside the grid included.

    `excess` is at least P - exp(lower end) Q for each inner one. Too large a value only moves mass upwards.
    """
    upward = np.clip(excess / -math.expm1(-width), 0, masses[1:-1])
    points = np.concatenate([masses[:1], upward])
    points[:-1] += masses[1:-1] - upward
    return Losses(first, points, float(masses[-1]))
