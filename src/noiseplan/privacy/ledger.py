"""One certificate for several runs on the same records. The proof is in docs/ledger.md."""

import os
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from noiseplan.arguments import is_a_list
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.certificate import Certificate, certify_runs, runs_of
from noiseplan.privacy.runs import Run


@runtime_checkable  # Pydantic reads the annotations of a Budget.
class Certified(Protocol):
    """All that a ledger needs of a `Plan`."""

    @property
    def certificate(self) -> Certificate: ...


Entry = Certified | Certificate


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
