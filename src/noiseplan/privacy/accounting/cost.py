"""Takes the least of the bounds that apply to a record's steps."""

import math
from dataclasses import dataclass

import numpy as np

from noiseplan.privacy.accounting import bounds
from noiseplan.privacy.accounting.attacks import Curve, zcdp_curve
from noiseplan.privacy.accounting.levels import Stage, make_levels
from noiseplan.privacy.accounting.pld import pld_curve, pld_epsilons
from noiseplan.privacy.checks import Floats

# The spacing of the knots and the tolerance of the grid. The rough pass finds the scale for the fine one.
_ROUGH, _FINE = (0.12, 5e-3), (0.015, 1e-3)
_CURVE = 0.06, 5e-3  # the same for attack rates, which need only two digits
_CURVE_DELTAS = 1e-3, 1e-10  # a grid for each, as one is tight for only a few orders of magnitude


@dataclass(frozen=True)
class Cost:
    sampled: list[tuple[Floats, float]]
    """For each run with a rate below 1: its 1 / sigma with a row for each group, and that rate."""
    gaussian_rho: float
    """The other runs, which amount to one Gaussian mechanism."""
    training_rho: float
    """All runs, with no credit for sampling."""
    selection_rho: float

    @property
    def rho(self) -> float:
        return self.training_rho + self.selection_rho

    @property
    def is_gaussian(self) -> bool:
        return not self.sampled and not self.selection_rho

    def epsilon(self, delta: float, *, rough: bool = False) -> tuple[float, str]:
        """The least bound, and its name. `rough` is faster and looser, and still a bound."""
        if self.is_gaussian:
            return bounds.gaussian_epsilon(self.rho, delta), "gaussian"
        best, adding = (bounds.zcdp_epsilon(self.rho, delta), "renyi"), math.inf
        for spacing, tolerance in (_ROUGH,) if rough else (_ROUGH, _FINE):
            stages = self._stages(spacing)
            if self.sampled and best[1] != "pld":
                sampled, rest = stages[: len(self.sampled)], self.gaussian_rho + self.selection_rho
                best = min(best, (bounds.renyi_epsilon(sampled, delta, rest), "renyi"))
            for _ in range(6):  # the grid is fitted to the answer, so repeat while the answer moves
                if (guess := best[0]) == 0:
                    return best
                removing, adding = pld_epsilons(stages, delta, self.selection_rho, guess, tolerance, adding)
                best = min(best, (max(removing, adding), "pld"))
                if best[0] > 0.7 * guess:
                    break
        if best[1] != "pld" and not self.selection_rho:  # sampling can only help
            best = min(best, (bounds.gaussian_epsilon(self.rho, delta), "gaussian"))
        return best

    def curve(self) -> Curve:
        curve = zcdp_curve(self.rho) if self.selection_rho else Curve(mu=math.sqrt(2 * self.rho))
        if self.is_gaussian:
            return curve
        spacing, tolerance = _CURVE
        stages = self._stages(spacing)
        for delta in _CURVE_DELTAS:
            guess, _ = self.epsilon(delta, rough=True)
            curve &= Curve(np.array([guess]), np.array([delta]))
            if guess:
                curve &= Curve(*pld_curve(stages, delta, self.selection_rho, guess, tolerance))
        return curve

    def _stages(self, spacing: float) -> list[Stage]:
        gaussian = [(np.array([[math.sqrt(2 * self.gaussian_rho)]]), 1.0)] if self.gaussian_rho else []
        return [(make_levels(mus, spacing), rate) for mus, rate in self.sampled + gaussian]
