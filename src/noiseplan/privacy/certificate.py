"""An upper bound on the privacy that any schedule spends. The proofs are in docs/certificate.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.accounting.attacks import Curve, stated_curve
from noiseplan.privacy.assumptions import assumptions
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.runs import Run, cost_of, shared_adjacency


@dataclass(frozen=True)
class Certificate:
    """The run is (epsilon, delta)-DP and rho-zCDP, each None where it is not stated.

    `bound` names what gave epsilon: "gaussian", "pld" or "renyi"; or "zcdp" where there is only rho.
    """

    # The fields are what it states. What it was computed from is kept apart, where `asdict`, `vars`,
    # `replace` and equality do not see it, and is missing if it was built by hand.
    __slots__ = ("__dict__", "__weakref__", "_known_curve", "_runs")

    epsilon: float | None
    delta: float | None
    rho: float | None
    bound: str
    adjacency: str
    assumptions: tuple[str, ...]

    @overload
    def attack_rate(self, false_positive_rate: float) -> float: ...
    @overload
    def attack_rate(self, false_positive_rate: Sequence[float] | Floats) -> Floats: ...
    def attack_rate(self, false_positive_rate: Any) -> float | Floats:
        """An upper bound on the true positive rate of any test of whether one record was used.

        Args:
            false_positive_rate: How often the test may accuse wrongly, from 0 to 1; or a list of such rates.

        Raises:
            NoiseplanError: If a rate is not a number from 0 to 1.

        >>> from noiseplan import FixedOrder, certify
        >>> round(certify([1.0], FixedOrder(batch_size=10, records=10)).attack_rate(0.05), 3)
        0.26
        """
        rates = checks.probabilities("false_positive_rate", false_positive_rate)
        found = self._curve().true_positive_rates(rates.ravel())
        return found if rates.ndim else float(found[0])

    @property
    def advantage(self) -> float:
        """An upper bound on any such test's true positive rate less its false positive rate."""
        return self._curve().advantage()

    def _curve(self) -> Curve:
        if not hasattr(self, "_known_curve"):
            curve = stated_curve(self.epsilon, self.delta, self.rho)
            if runs := runs_of(self):
                curve &= cost_of(runs).curve()
            object.__setattr__(self, "_known_curve", curve)
        return self._known_curve  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle names no further class."""
        return vars(self) | {"_runs": [vars(run) for run in runs_of(self)]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        attach_runs(self, [Run(**run) for run in vars(self).pop("_runs", ())])


def runs_of(certificate: Certificate) -> tuple[Run, ...]:
    """The runs that it covers, or none if it only states its numbers."""
    return getattr(certificate, "_runs", ())


def attach_runs(certificate: Certificate, runs: Sequence[Run]) -> None:
    object.__setattr__(certificate, "_runs", tuple(runs))


def certify_runs(runs: Sequence[Run], delta: float | None) -> Certificate:
    """One certificate for all of these runs on the same records."""
    amplified = [run.sampling for run in runs if run.sampling.is_amplified]
    if delta is None and amplified:
        name = type(amplified[0]).__name__
        raise NoiseplanError(f"{name} sampling is certified in (epsilon, delta). Give a delta, such as 1e-5.")
    cost, adjacency = cost_of(runs), shared_adjacency(runs)
    epsilon, bound = None, "zcdp"
    if delta is not None:
        delta = checks.delta(delta)
        epsilon, bound = cost.epsilon(delta)
    rho = None if amplified else cost.rho
    stated = assumptions(runs, adjacency, cost.selection_rho)
    certificate = Certificate(epsilon, delta, rho, bound, adjacency, stated)
    attach_runs(certificate, runs)
    return certificate
