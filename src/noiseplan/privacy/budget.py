"""The total privacy to spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from noiseplan.arguments import Positive, validated
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.certificate import Certificate, certify_runs
from noiseplan.privacy.checks import Delta, SelectionRho
from noiseplan.privacy.ledger import Entry, all_runs, checked_entries
from noiseplan.privacy.runs import Run
from noiseplan.privacy.sampling import Sampling, check_sampling

ROUND_OFF_OF_A_SUM = 1e-13  # the share by which a certificate may pass its budget


@validated("spent")
@dataclass(frozen=True, kw_only=True)
class Budget:
    """`Budget(epsilon=, delta=)`, or `Budget(rho=)` in zCDP, where a delta only serves to report an epsilon.

    Args:
        selection_rho: The zCDP charge of earlier choices that read the private data. It comes out of the
            budget: the certificate includes it, and training gets the rest.
        spent: Plans already run on the same records, as `compose` takes them. A design gets what they leave,
            and its plan's own `budget` is that part alone.

    Raises:
        NoiseplanError: Unless it is one of those two forms, with finite numbers above zero, and `spent`
            leaves some of it.

    >>> print(Budget(epsilon=2, delta=1e-5))
    epsilon 2 at delta 1e-05
    """

    epsilon: Positive | None = None
    delta: Delta | None = None
    rho: Positive | None = None
    selection_rho: SelectionRho = 0.0
    spent: Sequence[Entry] = ()

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.rho is None):
            raise NoiseplanError(
                "A budget takes either epsilon and delta, or rho. Give exactly one of the two."
            )
        if self.epsilon is not None and self.delta is None:
            raise NoiseplanError("An epsilon budget needs a delta too. A usual choice is below 1 / records.")
        if self.rho is not None and self.selection_rho >= self.rho:
            raise NoiseplanError(
                f"selection_rho {self.selection_rho:g} leaves nothing of rho {self.rho:g} for training. "
                "Raise the budget."
            )
        object.__setattr__(self, "spent", checked_entries("spent", self.spent))
        if runs := all_runs(self.spent):
            self._check_room_after(runs)

    def _check_room_after(self, runs: list[Run]) -> None:
        if any(run.omitted_runs for run in runs):
            raise NoiseplanError(
                "A plan in `spent` was tuned by an earlier release, and leaves out its trials. Call tune "
                "again with that tuning's folder, which spends nothing, and list the plan it returns."
            )
        if self.rho and any(run.sampling.is_amplified for run in runs):
            raise NoiseplanError(
                "A rho budget cannot express what the Poisson runs in `spent` cost. "
                "Use Budget(epsilon=, delta=, spent=)."
            )
        before = certify_runs(runs, self.delta)
        if share_spent(self, before) >= 1:
            unit, amount = ("rho", before.rho) if self.rho else ("epsilon", before.epsilon)
            raise NoiseplanError(
                f"The earlier runs already spend {unit} {amount:.6g}, which leaves nothing of "
                f"{self._total}. Raise the budget: it is the total, for those runs and the new one."
            )

    @property
    def _total(self) -> str:
        return f"rho {self.rho:g}" if self.rho else f"epsilon {self.epsilon:g} at delta {self.delta:g}"

    def __str__(self) -> str:
        count = len(all_runs(self.spent))
        return self._total + (f", less {count:,} earlier run{'s' * (count > 1)}" if count else "")

    def __repr__(self) -> str:
        shown = budget_json(self) | ({"spent": self.spent} if self.spent else {})
        return f"Budget({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def share_spent(budget: Budget, certificate: Certificate) -> float:
    """How much of the budget the certificate takes, where 1 is all."""
    amount, allowed = (certificate.rho, budget.rho) if budget.rho else (certificate.epsilon, budget.epsilon)
    return math.inf if amount is None or allowed is None else amount / allowed


def budget_json(budget: Budget) -> dict[str, float | None]:
    """Its numbers, which are all of a plan's own budget."""
    return {name: getattr(budget, name) for name in ("epsilon", "delta", "rho", "selection_rho")}


def check_unit(budget: Budget, unit: str) -> None:
    """Refuse a budget whose earlier runs protect another unit."""
    for run in all_runs(budget.spent)[:1]:
        if run.privacy_unit != unit:
            raise NoiseplanError(
                f"The earlier runs protect a {run.privacy_unit} and this one a {unit}, and neither guarantee "
                "gives the other. Give each kind a budget of its own."
            )


def check_budget(budget: Budget, sampling: Sampling) -> None:
    """Refuse a budget in units that this sampling is not certified in."""
    check_sampling(sampling)
    if not isinstance(budget, Budget):
        raise NoiseplanError(f"budget must be Budget(epsilon=, delta=) or Budget(rho=), not {budget!r}.")
    if budget.rho is not None and sampling.is_amplified:
        raise NoiseplanError(
            f"A rho budget cannot express the privacy that {type(sampling).__name__} sampling adds. "
            "Use Budget(epsilon=, delta=), or keep rho and use FixedOrder or AnyBatches."
        )


def implied_selection_rho(rho: float, old: Sampling, new: Sampling) -> float:
    """What a charge under one adjacency is under another. See "Adjacency" in docs/sampling.md."""
    if not rho or new.adjacency in (old.adjacency, "zero-out"):
        return rho
    if new.adjacency == "replace-one":  # two changes, and k changes cost k**2 times as much
        return 4 * rho
    raise NoiseplanError(
        f"selection_rho {rho:g} was declared under {old.adjacency} adjacency, where the size of the data is "
        f"no secret, so it bounds nothing under {new.adjacency}. Give the selection's charge under "
        f"{new.adjacency}, as in recalibrated(sampling, selection_rho=...)."
    )
