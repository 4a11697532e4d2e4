"""Warns when a run's releases cannot be told from pure noise. It reads them alone, and so costs no privacy.

With no signal, the sum of the first releases, each over its own noise's scale, is normal with a known
variance in each entry. So its squared norm has a chi-squared law, and a steady gradient makes it larger.
"""

import warnings

import numpy as np
import torch
from scipy.sparse.linalg import spsolve_triangular
from scipy.special import chdtri
from torch import Tensor

from noiseplan.privacy.plan import Plan

CHANCE = 5e-4
"""That pure noise passes for a signal, at each look."""
FAINT, PLAIN = 0.02, 0.25
"""Mean gradients, in clips. It warns once it would have seen the first, or at its last look the second."""
PLAIN_UPDATE = 0.05
"""In place of the second, for federated rounds: the updates of unlike clients mostly cancel."""
LEAST_STEPS, MOST_STEPS = 8, 4096
MOST_ENTRIES = 2**24


class SignalWatch:
    """Looks after 1, 2, 4, ... steps of a new run, and lets go of its sum at the first sign of a signal."""

    def __init__(self, plan: Plan, causes: str) -> None:
        self._plan, self._causes = plan, causes
        self._sum: Tensor | None = None

    def observe(self, step: int, release: Tensor) -> None:
        """`release` is the step's noisy sum."""
        if (look := self.add(step, release, 1)) is not None:
            self.judge(step + 1, len(release), *look.tolist())

    def add(self, step: int, release: Tensor, factor: float) -> Tensor | None:
        """The first half of `observe`, for `factor * release`. It leaves the host free. When a look is due,
        it returns the sum's squared norm and its number of entries, which shards can add up."""
        plan, watched = self._plan, release[-MOST_ENTRIES:]
        if step == 0:
            self._sum = torch.zeros_like(watched)
        if self._sum is None:
            return None
        self._sum.add_(watched, alpha=factor / (plan.clip * plan.noise_multipliers[step]))
        if (step + 1) & step and step + 1 < min(plan.steps, MOST_STEPS):  # not a power of two
            return None
        return torch.stack([self._sum.square().sum(), self._sum.new_full((), len(watched))])

    def judge(self, steps: int, size: int, square: float, entries: float) -> None:
        """After so many steps, of `size` trained entries."""
        plan, variance, threshold = self._plan, self._variance(steps), chdtri(entries, CHANCE)
        is_last = steps == min(plan.steps, MOST_STEPS)
        if not square <= threshold * variance:
            self._sum = None
            return
        reach = plan.sampling.batch_size * (1 / plan.noise_multipliers[:steps]).sum()
        least_seen = np.sqrt((threshold - entries) * variance * size / entries) / reach
        plain = PLAIN_UPDATE if plan.privacy_unit == "client" else PLAIN
        is_missing = least_seen <= plain if is_last else least_seen <= FAINT and steps >= LEAST_STEPS
        if is_missing or is_last:
            self._sum = None
        if is_missing:
            warnings.warn(
                f"This run carries no signal: after {steps:,} of {plan.steps:,} steps, what it has released "
                f"cannot be told from pure noise. Stop it, and look for {self._causes}.",
                stacklevel=2,
            )

    def _variance(self, steps: int) -> float:
        if self._plan.bands == 1:
            return steps
        upper = self._plan.correlation.sparse(steps).T.tocsr()
        return float(np.square(spsolve_triangular(upper, np.ones(steps), lower=False)).sum())
