"""The plans that `auto` and `correlated` choose among."""

from dataclasses import dataclass

import numpy as np

from noiseplan.allocate.correlated.fitting import Correlator, predicted_error
from noiseplan.allocate.response import Array, Candidate, Propagation
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.verdicts import Choice
from noiseplan.allocate.spending import Spending
from noiseplan.privacy.notes import Gain

OUTCLASSED = 1.25
"""A schedule whose measured error is this many times a correlated plan's is not worth simulating."""


@dataclass(frozen=True)
class Proposal(Candidate):
    method: str
    predicted: float
    """Its error over uniform noise's, under the optimizer's closed form."""

    @property
    def name(self) -> str:
        bands = self.noise.bands
        noise = f"correlated noise with {bands} bands" if bands > 1 else f"the {self.method} schedule"
        if self.settings.geometry is None:
            return noise
        return "a geometry" if self.method == "uniform" else f"{noise} and a geometry"

    def chosen(self, verdict: str, gain: Gain | None = None) -> Choice:
        return Choice(self.noise, self.method, verdict, gain, settings=self.settings)


def propose(
    prior: Array,
    measured: Propagation | None,
    spending: Spending,
    correlator: Correlator | None,
    schedule: str | None,
) -> list[Proposal]:
    """The schedule of this name, if any, and correlated plans fitted to the prior and to measurement."""
    timed = {schedule: square_root_noise(measured.gains.mean(0), spending)} if measured and schedule else {}
    correlated = [correlator.fit(prior)] if correlator else []
    if correlator and measured and measured.factors is not None:
        if refitted := correlator.fit_measured(measured.factors, prior, correlated[0]):
            correlated.append(refitted)
        factor = np.hstack(list(measured.factors))
        bar = OUTCLASSED * min(predicted_error(factor, noise) for noise in correlated)
        timed = {name: noise for name, noise in timed.items() if predicted_error(factor, noise) <= bar}
    named = [*timed.items(), *(("correlated", noise) for noise in correlated)]
    baseline = predicted_error(prior, spending.uniform)
    return [Proposal(noise, name, predicted_error(prior, noise) / baseline) for name, noise in named]
