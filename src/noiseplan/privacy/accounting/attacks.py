"""From a privacy curve to what a membership test can do. See "Attack rates" in docs/ledger.md."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from noiseplan.arguments import NonNegative, checked
from noiseplan.privacy import checks
from noiseplan.privacy.checks import Floats

_MARGIN = 1 + 1e-10  # far above the round-off of each formula here, which is 1e-12 in the farthest tail
_LEAST_RATE = 1e-300  # a lower rate above zero is raised to this, where floats still have all their digits
_ORDERS = np.geomspace(1e-8, 30, 8000)  # Renyi orders less 1, times sqrt(rho): any values give a bound


@dataclass(frozen=True)
class Curve:
    """Pairs (epsilon, delta) that each hold in both directions, and a Gaussian mechanism that dominates."""

    epsilons: Floats = field(default_factory=lambda: np.zeros(0))  # none negative
    deltas: Floats = field(default_factory=lambda: np.zeros(0))
    mu: float = math.inf

    def __and__(self, other: "Curve") -> "Curve":
        """All that either knows."""
        epsilons, deltas = np.append(self.epsilons, other.epsilons), np.append(self.deltas, other.deltas)
        return Curve(epsilons, deltas, min(self.mu, other.mu))

    def true_positive_rates(self, false_positive_rates: Floats) -> Floats:
        shrink, rest = np.exp(-self.epsilons), -np.expm1(-self.epsilons)
        rates = np.where(false_positive_rates > 0, np.maximum(false_positive_rates, _LEAST_RATE), 0)
        found = np.ones(len(rates))
        for index, rate in enumerate(rates):
            accusing = np.exp(np.minimum(self.epsilons + math.log(rate), 0)) if rate else 0
            clearing = rest + shrink * (rate + self.deltas)
            found[index] = np.minimum(accusing + self.deltas, clearing).min(initial=1)
        if self.mu < math.inf:
            found = np.minimum(found, special.ndtr(special.ndtri(rates) + self.mu))
        return np.clip(found * _MARGIN, rates, 1)

    def advantage(self) -> float:
        """A pair's two lines are furthest above the diagonal where they cross."""
        crossings = self.deltas + (1 - self.deltas) * np.tanh(self.epsilons / 2)
        return min(float(crossings.min(initial=math.erf(self.mu / math.sqrt(8)))) * _MARGIN, 1.0)


def zcdp_curve(rho: float) -> Curve:
    """Holds for every rho-zCDP mechanism: the conversion in "A selection charge" of docs/certificate.md."""
    if rho == 0:
        return Curve(mu=0.0)
    b = _ORDERS / math.sqrt(rho)
    epsilons = np.maximum((2 * b + 1) * rho - np.log1p(1 / b), 0)
    log_deltas = b * ((1 + b) * rho - epsilons - np.log1p(1 / b)) - np.log1p(b)
    return Curve(epsilons * _MARGIN, np.exp(np.clip(log_deltas, -700, 0)))


def stated_curve(epsilon: float | None, delta: float | None, rho: float | None) -> Curve:
    """What follows from these numbers alone, whatever the mechanism."""
    curve = Curve()
    if rho not in (None, math.inf):
        curve = zcdp_curve(checked("The certificate's rho", rho, NonNegative))
    if epsilon not in (None, math.inf) and delta is not None:
        epsilons = np.array([checked("The certificate's epsilon", epsilon, NonNegative)])
        curve &= Curve(epsilons, checks.probabilities("The certificate's delta", delta).ravel())
    return curve
