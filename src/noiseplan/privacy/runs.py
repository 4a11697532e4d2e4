"""Runs as the accountant sees them, and what several cost together. The proofs are in docs/ledger.md."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from noiseplan.arguments import checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.accounting.cost import Cost
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.sampling import Sampling, check_sampling

PrivacyUnit = Literal["record", "user", "client"]

# A run under the first adjacency is certified under the second at this many times its charge.
_CONVERSIONS = {
    ("add-remove", "zero-out"): 1,  # a blank adds to a sum what an absent record does
    ("zero-out", "replace-one"): 4,  # a replacement moves a sum twice as far
}


@dataclass(frozen=True, eq=False)
class Run:
    """All that the price of a run depends on."""

    sigmas: Floats
    sampling: Sampling
    bands: int
    selection_rho: float
    privacy_unit: PrivacyUnit
    label: str = ""
    """Names a run that has already happened, so that it counts once however many plans carry it."""
    count_is_public: bool = False
    """Its plan was designed from the exact number of records, so it cannot hide that one was added."""
    repeated_steps: int = 0
    omitted_runs: int = 0
    """That tuned its plan under release 90e40fb, which did not store what they cost."""

    @property
    def adjacency(self) -> str:
        is_known = self.count_is_public and self.sampling.adjacency == "add-remove"
        return "zero-out" if is_known else self.sampling.adjacency

    @property
    def identity(self) -> str:
        """Equal for runs of the same price. Tuning folders store it, so it can never change."""
        facts = f"{self.sampling} {self.bands} {self.selection_rho} {self.sigmas.tolist()}"
        return hashlib.sha256(facts.encode()).hexdigest()

    def grouped(self, per_step: Floats) -> Floats:
        return by_group(per_step, self.sampling.period(self.bands))

    @property
    def rate(self) -> float:
        return self.sampling.group_rate(self.bands)

    @property
    def group_rhos(self) -> Floats:
        """The charge of a record that is in every batch of its group."""
        return self.grouped(self.sampling.unit_charge / self.sigmas**2).sum(axis=1)


def checked_run(
    noise_multipliers: ArrayLike,
    sampling: Sampling,
    bands: int,
    selection_rho: float,
    privacy_unit: PrivacyUnit,
) -> Run:
    checked("privacy_unit", privacy_unit, PrivacyUnit)
    sigmas = checks.multipliers(noise_multipliers)
    check_sampling(sampling)
    sampling.period(bands)
    return Run(
        sigmas, sampling, bands, checked("selection_rho", selection_rho, checks.SelectionRho), privacy_unit
    )


def by_group(per_step: Floats, period: int) -> Floats:
    """Row g holds steps g, g + period, ...: all that one record can take part in. Padded with zeros."""
    period = min(period, len(per_step))
    return np.ascontiguousarray(np.pad(per_step, (0, -len(per_step) % period)).reshape(-1, period).T)


def shared_adjacency(runs: Sequence[Run]) -> str:
    """The adjacency under which all of these runs can be certified, if they protect the same unit."""
    units = [unit for unit in get_args(PrivacyUnit) if any(run.privacy_unit == unit for run in runs)]
    if units[1:]:
        raise NoiseplanError(
            f"Some of these runs protect a {' and some a '.join(units)}, and a certificate has one unit. "
            "Compose each kind on its own."
        )
    found = {run.sampling.adjacency for run in runs}
    for shared in found:
        if all(other == shared or (other, shared) in _CONVERSIONS for other in found):
            return next((run.adjacency for run in runs if run.adjacency != run.sampling.adjacency), shared)
    raise NoiseplanError(
        f"These runs mix {' and '.join(sorted(found))} adjacency, which no one certificate here covers. "
        "Poisson runs compose with FixedOrder runs, and FixedOrder runs with AnyBatches runs, but not "
        "Poisson with AnyBatches. Design the runs that are still to come for a sampling that fits."
    )


def cost_of(runs: Sequence[Run]) -> Cost:
    """The same for any order of the runs."""
    adjacency = shared_adjacency(runs)
    selections, gaussians, charges, banded = [], [], [], []
    plain: dict[float, list[Floats]] = defaultdict(list)
    for run in runs:
        factor = _CONVERSIONS.get((run.sampling.adjacency, adjacency), 1)
        selections.append(factor * run.selection_rho)
        charges.append(factor * float(run.group_rhos.max()))
        if run.rate == 1:
            gaussians.append(charges[-1])
        elif len(mus := run.grouped(math.sqrt(factor) / run.sigmas)) == 1:
            plain[run.rate].append(mus)
        else:
            banded.append((mus, run.rate))
    # Runs of one group and one rate are one longer run.
    sampled = [
        (np.hstack(sorted(each, key=lambda row: row.tobytes())), rate) for rate, each in plain.items()
    ] + banded
    sampled.sort(key=lambda stage: (stage[1], stage[0].shape, stage[0].tobytes()))
    if (steps := sum(mus.shape[1] for mus, _ in sampled)) > checks.MAX_STEPS:
        raise NoiseplanError(
            f"A record can be sampled in {steps:,} steps of these runs, past the limit of "
            f"{checks.MAX_STEPS:,}. Compose fewer."
        )
    return Cost(sampled, math.fsum(gaussians), math.fsum(charges), math.fsum(selections))
