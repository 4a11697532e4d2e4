"""The plans that `auto` and `correlated` choose among."""

from dataclasses import dataclass

import numpy as np

from noiseplan.allocate.correlated.fitting import Correlator, predicted_error
from noiseplan.allocate.response import Array, Noise, Propagation
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.linearity import PropagationCheck, measured_gains
from noiseplan.allocate.spending import Spending

OUTCLASSED = 1.25
"""A schedule whose measured error is this many times a correlated plan's is not worth simulating."""


@dataclass(frozen=True)
class Candidate:
    method: str
    noise: Noise
    predicted: float
    """Its error over uniform noise's, under the optimizer's closed form."""


def propose(
    prior: Array, measured: Propagation, spending: Spending, correlator: Correlator | None, timed: bool
) -> list[Candidate]:
    """A schedule if `timed`, and with a `correlator` one plan from the prior and one from measurement."""
    schedules = [square_root_noise(measured.gains.mean(0), spending)] if timed else []
    correlated = [correlator.fit(prior)] if correlator else []
    if correlator and measured.factors is not None:
        if refitted := correlator.fit_measured(measured.factors, prior, correlated[0]):
            correlated.append(refitted)
        factor = np.hstack(list(measured.factors))
        bar = OUTCLASSED * min(predicted_error(factor, noise) for noise in correlated)
        schedules = [noise for noise in schedules if predicted_error(factor, noise) <= bar]
    return _rated(prior, spending, linearized=schedules, correlated=correlated)


def propose_without_derivative(
    prior: Array, check: PropagationCheck | None, spending: Spending, correlator: Correlator | None
) -> list[Candidate]:
    """A schedule from the errors that `check` simulated, and a correlated plan from the prior."""
    gains = measured_gains(check, spending.uniform, (prior**2).sum(1)) if check else None
    schedules = [] if gains is None else [square_root_noise(gains, spending)]
    return _rated(
        prior, spending, simulated=schedules, correlated=[correlator.fit(prior)] if correlator else []
    )


def _rated(prior: Array, spending: Spending, **by_method: list[Noise]) -> list[Candidate]:
    baseline = predicted_error(prior, spending.uniform)
    return [
        Candidate(method, noise, predicted_error(prior, noise) / baseline)
        for method, noises in by_method.items()
        for noise in noises
    ]
