"""The one comparison on public data: which plan runs, and whether it beats uniform noise.

A simulation has few records and small batches, so it misses gains that the real run has. The plan that no
data would give therefore stands until a test clearly beats it, or shows that it does harm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from noiseplan.advice.rate_search import best_factor
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import Advice, Adviser, rounded
from noiseplan.allocate.selection.verdicts import CLEAR_GAIN, decided_gain, describe, is_clear
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import Gain

FASTER = 2.0
"""The second speed of learning, for a plan whose advice has no headroom."""
MAX_HEADROOM = 16.0
PROMISING_GAIN, RETEST_FACTOR = 0.02, 3
"""A gain this large that is not yet clear is measured again, on this many times the draws."""


@dataclass(frozen=True)
class Comparison:
    scorer: Scorer
    uniform: Noise
    screening: Paths
    """Plans are picked on these paths, and on the records that define the objective."""
    confirming: Paths
    """A pick is tested on these, and on the records kept aside."""
    may_decline: bool
    advise: Adviser | None = None
    """Without it, everything runs at the recipe's rate."""
    geometry_for: Callable[[Noise], Geometry | None] = lambda noise: None
    is_frugal: bool = False
    """Runs are costly: no rate is searched for, and a plan that wins at its advised one keeps it."""

    def choose(self, candidates: Sequence[Candidate], blind: Candidate | None = None) -> Candidate:
        """`blind` is the plan that no data would give, or None for uniform noise."""
        prepared = [self._prepared(each) for each in candidates]
        lead, *others = [blind, *prepared] if blind else sorted(prepared, key=lambda each: each.predicted)
        baseline, other_speed = Candidate(self.uniform), lead
        if self.advise:
            find_rates = self._two_speeds if self.is_frugal else self._searched_speeds
            baseline, other_speed = find_rates(lead, self.advise(lead.noise))
        if not (self.is_frugal and self._is_ahead(lead, baseline)):
            others += [other_speed, lead.in_geometry(None)]
        if not lead.settings.geometry:  # Bands hide moments, so uniform noise may have one all the same.
            others.append(baseline.in_geometry(self.geometry_for(self.uniform)))
        best = self._best(lead, others, is_protected=blind is not None)
        return self._judged(best, baseline, blind)

    def _prepared(self, candidate: Candidate) -> Candidate:
        rate = self.advise(candidate.noise).lr_scale if self.advise else 1.0
        return candidate.at_rate(rate).in_geometry(self.geometry_for(candidate.noise))

    def _searched_speeds(self, lead: Candidate, advice: Advice) -> tuple[Candidate, Candidate]:
        """Uniform noise and the lead, each at its best within the same range of speeds of learning."""
        # Noise in the parameters grows with the rate, so less noise pays for a rate about that much higher.
        limits = 1 / max(1, advice.slowdown), np.clip(1.5 * lead.predicted**-0.5, FASTER, MAX_HEADROOM)

        def at_best(candidate: Candidate, unit: float, start: float) -> Candidate:
            def errors(speeds: Array) -> Array:
                tried = [candidate.at_rate(rounded(unit * speed)) for speed in speeds]
                return mean_errors(self.scorer, tried, self.screening)

            return candidate.at_rate(rounded(unit * best_factor(errors, start, limits)))

        headroom = advice.lr_scale / advice.slowdown
        return at_best(Candidate(self.uniform), 1, 1), at_best(lead, advice.slowdown, headroom)

    def _two_speeds(self, lead: Candidate, advice: Advice) -> tuple[Candidate, Candidate]:
        """Uniform noise at the better of two speeds of learning, and the lead at the one that it lacks.

        Uniform noise picks on the test's own first draw. That spares runs, and favours no plan.
        """
        uniform, headroom = Candidate(self.uniform), rounded(advice.lr_scale / advice.slowdown)
        rivals = [uniform, uniform.at_rate(headroom if headroom > 1 else FASTER)]
        baseline = rivals[mean_errors(self.scorer, rivals, self._first_draw, selecting=True).argmin()]
        return baseline, lead.at_rate(rounded(advice.slowdown * (1 if headroom > 1 else FASTER)))

    @property
    def _first_draw(self) -> Paths:
        return replace(self.confirming, draws=1)

    def _is_ahead(self, candidate: Candidate, baseline: Candidate) -> bool:
        return _is_lower(*mean_errors(self.scorer, [candidate, baseline], self._first_draw, selecting=True))

    def _best(self, lead: Candidate, others: list[Candidate], is_protected: bool) -> Candidate:
        """The one that does best in screening. To displace a protected lead, it must also win a test."""
        distinct = {(id(each.noise), each.settings): each for each in others if not each.is_plain}
        distinct.pop((id(lead.noise), lead.settings), None)
        if not distinct:
            return lead
        entrants = [lead, *distinct.values()]
        errors = mean_errors(self.scorer, entrants, self.screening)
        best = entrants[errors.argmin()]
        if not (is_protected and np.isfinite(errors[0])):
            return best
        return best if _is_lower(errors.min(), errors[0]) and is_clear(self._test(lead, best)) else lead

    def _test(self, rival: Candidate, candidate: Candidate) -> Gain | None:
        paths = self.confirming
        gain = decided_gain(self.scorer, rival, candidate, paths)
        if self.is_frugal or gain is None or gain.estimate < PROMISING_GAIN or is_clear(gain):
            return gain
        # The first draws are left out: they were picked for looking good.
        fresh = Paths(paths.seed + paths.draws, paths.count, RETEST_FACTOR * paths.draws)
        return decided_gain(self.scorer, rival, candidate, fresh)

    def _judged(self, best: Candidate, baseline: Candidate, blind: Candidate | None) -> Candidate:
        gain = self._test(baseline, best)
        finding = _finding(best, baseline, gain)
        if is_clear(gain) or not self.may_decline:
            return best.chosen(f"{'This plan helps' if is_clear(gain) else 'No clear gain'}. {finding}", gain)
        if blind is None:
            is_unresolved = gain is not None and gain.estimate >= CLEAR_GAIN
            opening = "Uniform is kept, as no gain is clear" if is_unresolved else "Uniform is as good here"
            return Candidate(self.uniform).chosen(f"{opening}. {finding}")
        if gain is None or (gain.high < 0 and gain.estimate <= -CLEAR_GAIN):
            return baseline.chosen(f"Uniform is kept{', as it did clearly better' * bool(gain)}. {finding}")
        grounds = "is the plan" if best is blind else "plan clearly beat the one"
        return best.chosen(
            f"No clear gain or loss. This {grounds} chosen when nothing is simulated. {finding}"
        )


def _is_lower(ours: float, theirs: float) -> bool:
    return bool(ours + CLEAR_GAIN * abs(ours) < theirs)


def _finding(best: Candidate, baseline: Candidate, gain: Gain | None) -> str:
    rate = f" at {best.settings.lr_scale:g} times the learning rate" * (best.settings.lr_scale != 1)
    finding = f"In held-out public runs with {best.name}{rate}, {describe(gain)}."
    if baseline.settings.lr_scale != 1:
        finding += f" Uniform noise ran at {baseline.settings.lr_scale:g} times the rate, where it did best."
    return finding
