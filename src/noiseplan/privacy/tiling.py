"""Warns when `certify` is given a plan's multipliers without what their price depends on.

Bare numbers do not say that their noise is correlated, or where a second run starts. So they are compared
with the plans that this process holds. A certificate never depends on this.
"""

import warnings
from weakref import WeakValueDictionary

from noiseplan.privacy.runs import Run

_GROUPED: WeakValueDictionary[int, Run] = WeakValueDictionary()


def remember(planned: Run) -> None:
    """For as long as its plan lives. The steps of a run with one group can be laid end to end."""
    if planned.sampling.period(planned.bands) > 1:
        _GROUPED[id(planned)] = planned


def warn_of_plans_in(run: Run) -> None:
    for planned in [reference() for reference in _GROUPED.valuerefs()]:
        if planned and planned.sampling == run.sampling and (mistake := _mistake(run, planned)):
            warnings.warn(
                f"{mistake}, so this certificate may be too low for that plan. "
                "Use plan.certificate for one run, and noiseplan.compose([plan, ...]) for several.",
                stacklevel=3,
            )
            return


def _mistake(run: Run, planned: Run) -> str | None:
    copies = run.sigmas.tobytes().count(planned.sigmas.tobytes())
    period = planned.sampling.period(planned.bands)
    if copies and run.sampling.period(run.bands) != period:
        return f"These multipliers hold those of a plan with {planned.bands} bands, but bands={run.bands}"
    if copies > 1:
        return "These multipliers repeat a plan's, but each run puts a record in a new group of steps"
    return None
