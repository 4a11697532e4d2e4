"""`certify` for one run, and `compose` for several on the same records. The proof is in docs/ledger.md."""

import os
import warnings
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable
from weakref import WeakValueDictionary

from numpy.typing import ArrayLike

from noiseplan.arguments import is_a_list
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.certificate import Certificate, certify_runs, runs_of
from noiseplan.privacy.runs import PrivacyUnit, Run, checked_run
from noiseplan.privacy.sampling import Sampling


@runtime_checkable  # Pydantic reads the annotations of a Budget.
class Certified(Protocol):
    """All that a ledger needs of a `Plan`."""

    @property
    def certificate(self) -> Certificate: ...


Entry = Certified | Certificate

_GROUPED: WeakValueDictionary[int, Run] = WeakValueDictionary()
"""The runs of this process's plans that have several groups. They serve a warning, and no certificate."""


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
        privacy_unit: What `sampling` counts: "record", "user", or "client", for which a step is a round.

    Raises:
        NoiseplanError: If an argument is out of range, or the sampling cannot separate the bands.

    The multipliers are those of one run. For several, use `compose`.

    >>> from noiseplan import Poisson
    >>> round(certify([1.0] * 100, Poisson(batch_size=80, records=1000), delta=1e-5).epsilon, 1)
    5.6
    """
    run = checked_run(noise_multipliers, sampling, bands, selection_rho, privacy_unit)
    certificate = certify_runs([run], delta)
    _warn_of_plans_in(run)
    return certificate


def compose(plans: Iterable[Entry], delta: float | None = None) -> Certificate:
    """One certificate for running each plan once on the same records. List a plan twice to run it twice.

    A later run's model and hyperparameters may depend on earlier results. Its noise and sampling may not.

    Args:
        plans: Plans, or certificates from `certify` for runs that have no plan.
        delta: The delta at which to state epsilon. By default, the one that the plans state.

    Raises:
        NoiseplanError: If the plans differ in unit, mix `Poisson` with `AnyBatches`, or need a delta.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1 / 3]), npl.Budget(epsilon=1, delta=1e-5))
    >>> round(npl.compose([plan, plan], delta=1e-5).epsilon, 2)
    1.47
    """
    entries = checked_entries("plans", plans)
    if not entries:
        raise NoiseplanError("There are no plans to compose. Give a list of at least one.")
    if delta is None:
        stated = sorted({each.delta for each in map(_certificate, entries) if each.delta is not None})
        if stated[1:]:
            raise NoiseplanError(
                f"The plans state different deltas, from {stated[0]:g} to {stated[-1]:g}. "
                "Give the delta at which to state their total."
            )
        delta = stated[0] if stated else None
    return certify_runs(all_runs(entries), delta)


def checked_entries(name: str, given: Iterable[Entry]) -> tuple[Entry, ...]:
    # A set would count a plan that is run twice as one.
    if not is_a_list(given):
        raise NoiseplanError(f"{name} must be a list of plans, as in [first, second], not {given!r:.60}.")
    entries = tuple(given)
    for index, entry in enumerate(entries):
        if not isinstance(certificate := _certificate(entry), Certificate):
            remedy = "Open it with Plan.load." if isinstance(entry, str | os.PathLike) else "Give a Plan."
            raise NoiseplanError(f"{name}[{index}] is {entry!r:.60}, not a plan. {remedy}")
        if not runs_of(certificate):
            raise NoiseplanError(
                f"{name}[{index}] is a certificate that only states its numbers, as one built by hand or "
                "pickled by the first release does. Give its plan, or call certify again."
            )
    return entries


def all_runs(entries: Iterable[Entry]) -> list[Run]:
    """A run that several of the plans carry comes once."""
    runs = enumerate(run for entry in entries for run in runs_of(_certificate(entry)))
    return list({(run.label, run.identity) if run.label else place: run for place, run in runs}.values())


def _certificate(entry: Any) -> Certificate:
    return getattr(entry, "certificate", entry)


def remember(planned: Run) -> None:
    """For as long as its plan lives. The steps of a run with one group can be laid end to end."""
    if planned.sampling.period(planned.bands) > 1:
        _GROUPED[id(planned)] = planned


def _warn_of_plans_in(run: Run) -> None:
    """Bare multipliers do not say that their noise is correlated, or where a second run starts."""
    for planned in [reference() for reference in _GROUPED.valuerefs()]:
        if planned is None or planned.sampling != run.sampling:
            continue
        copies = run.sigmas.tobytes().count(planned.sigmas.tobytes())
        if copies and run.sampling.period(run.bands) != run.sampling.period(planned.bands):
            mistake = f"hold those of a plan with {planned.bands} bands, but bands={run.bands}"
        elif copies > 1:
            mistake = "repeat a plan's, but each run puts a record in a new group of steps"
        else:
            continue
        warnings.warn(
            f"These multipliers {mistake}, so this certificate may be too low for that plan. "
            "Use plan.certificate for one run, and noiseplan.compose([plan, ...]) for several.",
            stacklevel=3,
        )
        return
