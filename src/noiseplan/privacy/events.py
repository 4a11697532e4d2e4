"""A run as an event of dp-accounting, so that a reviewer can price it without this package's accountant."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from noiseplan.arguments import CountOrZero, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.runs import Run, cost_of

if TYPE_CHECKING:
    from dp_accounting import DpEvent


def dp_event(runs: Sequence[Run], delta: float | None, group: int | None) -> DpEvent:
    """`group` is of the last run. Each earlier one gives its worst."""
    import dp_accounting as peer  # slow to import

    earlier = [event for run in runs[:-1] for event in _events(run, delta, None)]
    return peer.ComposedDpEvent(earlier + _events(runs[-1], delta, group))


def _events(run: Run, delta: float | None, group: int | None) -> list[DpEvent]:
    import dp_accounting as peer

    rows = run.grouped(run.sigmas)
    group = _worst_group(run, delta) if group is None else checked("group", group, CountOrZero)
    if group >= len(rows):
        raise NoiseplanError(f"There is no group {group}: this plan's are 0 to {len(rows) - 1}.")
    clips = math.sqrt(2 * run.sampling.unit_charge)  # how far one record can move a sum
    events = [peer.ZCDpEvent(run.selection_rho)] if run.selection_rho else []
    for sigma, count in Counter(rows[group][rows[group] > 0].tolist()).items():
        step = peer.GaussianDpEvent(sigma / clips)
        step = peer.PoissonSampledDpEvent(run.rate, step) if run.rate < 1 else step
        events.append(peer.SelfComposedDpEvent(step, count))
    return events


def _worst_group(run: Run, delta: float | None) -> int:
    if run.rate == 1 or delta is None:
        return int(run.group_rhos.argmax())
    cost, charges = cost_of([run]), run.group_rhos
    [(mus, rate)] = cost.sampled

    def loss(groups: np.ndarray) -> tuple[float, float]:
        """The charge settles a tie, as at epsilon 0 or under a bound that takes no credit for sampling."""
        epsilon, _ = replace(cost, sampled=[(mus[groups], rate)]).epsilon(delta)
        return epsilon, charges[groups].max()

    # The accountant prices the worst of many groups at once, so halving them is quicker than trying each.
    _, groups = np.unique(np.sort(mus, axis=1), axis=0, return_index=True)
    while len(groups) > 1:
        groups = max(np.array_split(groups, 2), key=loss)
    return int(groups[0])
