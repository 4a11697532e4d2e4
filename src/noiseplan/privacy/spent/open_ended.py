"""Runs that state their noise and no budget. One trains under a very long plan, and reports its own steps."""

from typing import Literal

import numpy as np

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.notes import undesigned
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.privacy.spent.progress import Progress

MOST_STEPS = 1_000_000
"""A plan's fingerprint covers its length, so checkpoints open only while this stays as it is."""
_NO_LIMIT = 1e300
_MARGIN = 1e-6
"""Lets a plan file load where the accountant rounds differently."""
_NOTES = undesigned("The noise multiplier was given, and nothing was designed. These are the steps taken.")


def longest_plan(
    multiplier: float, sampling: Poisson | FixedOrder, clip: float, loss_reduction: Literal["mean", "sum"]
) -> Plan:
    """For the engine alone: its certificate is for steps that nobody means to take."""
    delta = min(1e-5, float(f"1e-{len(str(sampling.records))}"))  # always below 1 / records
    return Plan(
        np.full(MOST_STEPS, multiplier),
        sampling=sampling,
        budget=Budget(epsilon=_NO_LIMIT, delta=delta),
        clip=clip,
        notes=_NOTES,
        loss_reduction=loss_reduction,
        count_is_public=isinstance(sampling, Poisson),  # A fixed order takes it as public anyway.
    )


def plan_so_far(progress: Progress) -> Plan | None:
    """A plan that costs what the steps taken did, repeated ones too. None before the first."""
    longest, spent = progress.plan, progress.certificate()
    if progress.shows_sizes:
        raise NoiseplanError(
            "This run shows its batches' sizes, and a plan would certify them as secret. "
            "optimizer.save_statement(folder) writes what it has spent."
        )
    if not runs_of(spent):
        return None
    [run] = runs_of(spent)
    return Plan(
        np.minimum(run.sigmas, checks.MAX_MULTIPLIER),  # Infinite ones keep a fixed order's batches in place.
        sampling=longest.sampling,
        budget=Budget(epsilon=(spent.epsilon or _MARGIN) * (1 + _MARGIN), delta=spent.delta),
        clip=longest.clip,
        notes=longest.notes,
        loss_reduction=longest.loss_reduction,
        count_is_public=longest.count_is_public,
    )
