"""Chooses among candidate plans, and says whether the winner beats uniform noise."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, Adviser, advised, rounded
from noiseplan.allocate.selection.proposals import Proposal
from noiseplan.allocate.selection.rates import RATE_SPACING, best_rate
from noiseplan.allocate.selection.verdicts import (
    CLEAR_GAIN,
    NOT_SIMULATED,
    Choice,
    decided_gain,
    describe,
    is_clear,
)
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import Gain

RATE_TRIALS = 4
"""The usual most. A search takes more where its lowest trial wins."""
MAX_HEADROOM = 16.0
PROMISING_GAIN, RETEST_FACTOR = 0.02, 3
"""A gain this large that is not yet clear is measured again, on this many times the draws."""

Shape = Callable[[Noise], Geometry | None]
Test = Callable[[Candidate, Candidate], Gain | None]
"""The second's gain over the first, on fresh paths and records."""


def choose_by_closed_form(
    uniform: Noise, proposals: list[Proposal], advise: Adviser, may_decline: bool
) -> Choice:
    """The proposal with the least predicted error, among those that some learning rate lets gain."""
    ranked = sorted(proposals, key=lambda proposal: proposal.predicted)
    promising = [each for each in ranked if not may_decline or each.predicted <= 1 - CLOSED_FORM_GAIN]
    if not promising:
        verdict = f"Uniform is as good here: at best, {_prediction(ranked[0])}. {NOT_SIMULATED}"
        return Choice(uniform, "uniform", verdict)
    advices = [advise(proposal.noise) for proposal in promising]
    for best, advice in zip(promising, advices, strict=True):
        if not (may_decline and advice.obstacle):
            verdict = f"By the optimizer's closed form, {_prediction(best)}. {NOT_SIMULATED}"
            return advised(best.chosen(verdict), advice)
    verdict = f"Uniform is kept, although {_prediction(promising[0])}. {advices[0].obstacle} {NOT_SIMULATED}"
    return Choice(uniform, "uniform", verdict)


def with_geometry(choice: Choice, geometry: Geometry | None, charges: Array) -> Choice:
    """A closed form cannot see the inputs, so the verdict promises no size of gain."""
    if geometry is None:
        return choice
    timing = choice.verdict[0].lower() + choice.verdict[1:]
    verdict = (
        "A geometry is chosen: it helps where a few input directions dominate, and changes little "
        f"elsewhere. {geometry.summary(charges)} As for the noise over time, {timing}"
    )
    return replace(choice.shaped(geometry), verdict=verdict)


def _prediction(proposal: Proposal) -> str:
    change = f"{abs(1 - proposal.predicted):.0%} {'less' if proposal.predicted < 1 else 'more'}"
    return f"{proposal.name} leaves {change} noise in the parameters than uniform noise"


def choose_by_simulation(
    scorer: Scorer,
    uniform: Noise,
    proposals: list[Proposal],
    screening: Paths,
    confirming: Paths,
    *,
    advise: Adviser | None,
    may_decline: bool,
    shape: Shape = lambda noise: None,
    blind: Proposal | None = None,
) -> Choice:
    """Pick on `screening`, then test that one pick on fresh paths and records.

    Rates are searched from where `advise` puts them. Without it, everything runs at the recipe's rate.
    """
    best, baseline = _screen(scorer, Candidate(uniform), proposals, screening, advise)

    def test(rival: Candidate, candidate: Candidate) -> Gain | None:
        gain = decided_gain(scorer, rival, candidate, confirming)
        if gain is None or gain.estimate < PROMISING_GAIN or is_clear(gain):
            return gain
        # The first draws are left out: they were picked for looking good.
        fresh = Paths(confirming.seed + confirming.draws, confirming.count, RETEST_FACTOR * confirming.draws)
        return decided_gain(scorer, rival, candidate, fresh)

    finalists = [best, *in_geometries(best, baseline, shape)]
    return judged(scorer, finalists, blind, baseline, screening, test, may_decline)


def in_geometries(best: Proposal, baseline: Candidate, shape: Shape) -> list[Proposal]:
    """Bands hide moments, so uniform noise may have a geometry where the proposal has none."""
    plain = Proposal(baseline.noise, "uniform", 1.0, settings=baseline.settings)
    return [each.shaped(geometry) for each in (best, plain) if (geometry := shape(each.noise))]


def is_ahead(scorer: Scorer, candidate: Candidate, rival: Candidate, paths: Paths) -> bool:
    """A simulation remembers its runs, so each candidate costs one."""
    ours, theirs = mean_errors(scorer, [candidate, rival], paths)
    return bool(ours + CLEAR_GAIN * abs(ours) < theirs)


def judged(
    scorer: Scorer,
    finalists: list[Proposal],
    blind: Proposal | None,
    baseline: Candidate,
    screening: Paths,
    test: Test,
    may_decline: bool,
) -> Choice:
    """`blind` is the plan that no data would give, or None for uniform noise. Only a clear test displaces it.

    A simulation has few records and small batches, so it misses gains that the real run has.
    """
    best = finalists[mean_errors(scorer, finalists, screening).argmin() if finalists[1:] else 0]
    if blind and np.isfinite(mean_errors(scorer, [blind], screening)).all():  # Else any plan beats it.
        is_better = is_ahead(scorer, best, blind, screening) and is_clear(test(blind, best))
        best = best if is_better else blind
    gain = test(baseline, best)
    finding = _finding(best, baseline, gain)
    if is_clear(gain) or not may_decline:
        return best.chosen(f"{'This plan helps' if is_clear(gain) else 'No clear gain'}. {finding}", gain)
    if blind is None:
        is_unresolved = gain is not None and gain.estimate >= CLEAR_GAIN
        opening = "Uniform is kept, as no gain is clear" if is_unresolved else "Uniform is as good here"
        return Choice(baseline.noise, "uniform", f"{opening}. {finding}")
    if gain is None or (gain.high < 0 and gain.estimate <= -CLEAR_GAIN):
        verdict = f"Uniform is kept{', as it did clearly better' * bool(gain)}. {finding}"
        return Choice(baseline.noise, "uniform", verdict, settings=baseline.settings)
    grounds = "is the plan" if best is blind else "plan clearly beat the one"
    return best.chosen(f"No clear gain or loss. This {grounds} chosen when nothing is simulated. {finding}")


def _finding(best: Proposal, baseline: Candidate, gain: Gain | None) -> str:
    rate = f" at {best.settings.lr_scale:g} times the learning rate" * (best.settings.lr_scale != 1)
    finding = f"In held-out public runs with {best.name}{rate}, {describe(gain)}."
    if baseline.settings.lr_scale != 1:
        finding += f" Uniform noise ran at {baseline.settings.lr_scale:g} times the rate, where it did best."
    return finding


def _screen(
    scorer: Scorer, uniform: Candidate, proposals: list[Proposal], paths: Paths, advise: Adviser | None
) -> tuple[Proposal, Candidate]:
    """The best proposal and its rival, uniform noise, each at its best learning rate."""
    if advise:
        proposals = [each.at_rate(rounded(advise(each.noise).slowdown)) for each in proposals]
    lead = next((each for each in proposals if each.noise.bands > 1), None)
    if not (advise and lead):
        return proposals[mean_errors(scorer, proposals, paths).argmin() if proposals[1:] else 0], uniform

    # Noise in the parameters grows with the rate, so less noise pays for a rate about that much higher.
    top = np.clip(1.5 * lead.predicted**-0.5, 2, MAX_HEADROOM)
    count = RATE_TRIALS if top > RATE_SPACING**2 else RATE_TRIALS - 1
    trials = lead.settings.lr_scale * np.geomspace(1, top, count)
    # Every plan starts at uniform noise's speed of learning, and uniform noise may change speed as far.
    speed = best_rate(scorer, lead, paths, trials, (min(1, trials[0]), trials[-1])) / lead.settings.lr_scale
    finalists = [
        each.at_rate(rounded(each.settings.lr_scale * speed)) if each.noise.bands > 1 else each
        for each in proposals
    ]
    halfway = speed**0.5 if max(speed, 1 / speed) > RATE_SPACING else speed
    rivals = [uniform.at_rate(rate) for rate in sorted({1.0, rounded(halfway), rounded(speed)})]
    found = mean_errors(scorer, [*finalists, *rivals], paths)
    return finalists[found[: len(finalists)].argmin()], rivals[found[len(finalists) :].argmin()]
