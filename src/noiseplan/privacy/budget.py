"""The total privacy to spend."""

from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.sampling import Sampling, check_sampling


@dataclass(frozen=True, kw_only=True)
class Budget:
    """`Budget(epsilon=, delta=)`, or `Budget(rho=)` in zCDP, where a delta only serves to report an epsilon.

    Args:
        selection_rho: The zCDP charge of earlier choices that read the private data. It comes out of the
            budget: the certificate includes it, and training gets the rest.

    Raises:
        NoiseplanError: Unless it is one of those two forms, with finite numbers above zero.

    >>> print(Budget(epsilon=2, delta=1e-5))
    epsilon 2 at delta 1e-05
    """

    epsilon: float | None = None
    delta: float | None = None
    rho: float | None = None
    selection_rho: float = 0.0

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.rho is None):
            raise NoiseplanError(
                "A budget takes either epsilon and delta, or rho. Give exactly one of the two."
            )
        for name in ("epsilon", "rho"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.positive(name, getattr(self, name)))
        if self.delta is not None:
            object.__setattr__(self, "delta", checks.delta(self.delta))
        elif self.epsilon is not None:
            raise NoiseplanError("An epsilon budget needs a delta too. A usual choice is below 1 / records.")
        selection = checks.selection_rho(self.selection_rho)
        object.__setattr__(self, "selection_rho", selection)
        if self.rho is not None and selection >= self.rho:
            raise NoiseplanError(
                f"selection_rho {selection:g} leaves nothing of rho {self.rho:g} for training. "
                "Raise the budget."
            )

    def __str__(self) -> str:
        return f"rho {self.rho:g}" if self.rho else f"epsilon {self.epsilon:g} at delta {self.delta:g}"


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
