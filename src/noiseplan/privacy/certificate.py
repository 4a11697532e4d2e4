"""An upper bound on the privacy that any schedule spends. The proofs are in docs/certificate.md."""

import math
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.accounting import bounds
from noiseplan.privacy.accounting.levels import make_levels
from noiseplan.privacy.accounting.pld import pld_epsilons
from noiseplan.privacy.assumptions import PrivacyUnit, assumptions
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.sampling import Sampling, check_sampling

# The spacing of the knots and the tolerance of the grid. The rough pass finds the scale for the fine one.
_ROUGH, _FINE = (0.12, 5e-3), (0.015, 1e-3)


@dataclass(frozen=True)
class Certificate:
    """The run is (epsilon, delta)-DP and rho-zCDP, each None where it is not stated.

    `bound` names what gave epsilon: "gaussian", "pld" or "renyi"; or "zcdp" where there is only rho.
    """

    epsilon: float | None
    delta: float | None
    rho: float | None
    bound: str
    adjacency: str
    assumptions: tuple[str, ...]


def certify(
    noise_multipliers: ArrayLike,
    sampling: Sampling,
    delta: float | None = None,
    *,
    bands: int = 1,
    selection_rho: float = 0.0,
    privacy_unit: PrivacyUnit = "record",
) -> Certificate:
    """Bound the privacy spent by one step for each multiplier, plus any declared selection charge.

    Args:
        noise_multipliers: Each step's noise, as a standard deviation over the clip.
        sampling: How the batches are drawn.
        delta: The delta at which to state epsilon. Only `Poisson` needs one.
        bands: The bands of correlated noise, which is the separation that the sampling must keep.
        selection_rho: The zCDP charge of earlier choices that read the private data.
        privacy_unit: With "client", a step is a federated round, and `sampling` counts clients.

    Raises:
        NoiseplanError: If an argument is out of range, or the sampling cannot separate the bands.

    >>> from noiseplan import Poisson
    >>> round(certify([1.0] * 100, Poisson(batch_size=80, records=1000), delta=1e-5).epsilon, 1)
    5.6
    """
    if privacy_unit not in get_args(PrivacyUnit):
        raise NoiseplanError(f'privacy_unit must be "record" or "client", not {privacy_unit!r}.')
    sigmas = checks.multipliers(noise_multipliers)
    check_sampling(sampling)
    sampling.period(bands)
    selection_rho = checks.selection_rho(selection_rho)
    if delta is None and sampling.is_amplified:
        name = type(sampling).__name__
        raise NoiseplanError(f"{name} sampling is certified in (epsilon, delta). Give a delta, such as 1e-5.")
    epsilon, bound = None, "zcdp"
    if delta is not None:
        delta = checks.delta(delta)
        epsilon, bound = spent_epsilon(sigmas, sampling, delta, bands, selection_rho)
    rho = None if sampling.is_amplified else training_rho(sigmas, sampling, bands) + selection_rho
    stated = assumptions(sampling, bands, selection_rho, privacy_unit)
    return Certificate(epsilon, delta, rho, bound, sampling.adjacency, stated)


def by_group(per_step: Floats, period: int) -> Floats:
    """Row g holds steps g, g + period, ...: all that one record can take part in. Padded with zeros."""
    period = min(period, len(per_step))
    return np.ascontiguousarray(np.pad(per_step, (0, -len(per_step) % period)).reshape(-1, period).T)


def training_rho(sigmas: Floats, sampling: Sampling, separation: int) -> float:
    """The charge of a record that is in every batch it can be in."""
    return float(by_group(sampling.unit_charge / sigmas**2, sampling.period(separation)).sum(axis=1).max())


def spent_epsilon(
    sigmas: Floats,
    sampling: Sampling,
    delta: float,
    separation: int,
    selection_rho: float,
    *,
    rough: bool = False,
) -> tuple[float, str]:
    """The least of the bounds that apply, and its name. `rough` is faster and looser, and still a bound."""
    rho, rate = training_rho(sigmas, sampling, separation), sampling.group_rate(separation)
    if rate == 1 and not selection_rho:
        return bounds.gaussian_epsilon(rho, delta), "gaussian"
    best = bounds.zcdp_epsilon(rho + selection_rho, delta), "renyi"
    mus = by_group(1 / sigmas, sampling.period(separation)) if rate < 1 else np.array([[math.sqrt(2 * rho)]])
    adding = math.inf
    for spacing, tolerance in (_ROUGH,) if rough else (_ROUGH, _FINE):
        levels = make_levels(mus, spacing)
        if rate < 1 and best[1] != "pld":
            best = min(best, (bounds.renyi_epsilon(levels, rate, delta, selection_rho), "renyi"))
        for _ in range(6):  # the grid is fitted to the answer, so repeat while the answer moves
            if (guess := best[0]) == 0:
                return best
            removing, adding = pld_epsilons(levels, rate, delta, selection_rho, guess, tolerance, adding)
            best = min(best, (max(removing, adding), "pld"))
            if best[0] > 0.7 * guess:
                break
    if best[1] != "pld" and not selection_rho:  # sampling can only help
        best = min(best, (bounds.gaussian_epsilon(rho, delta), "gaussian"))
    return best
