"""The choice for a model whose runs are costly: the closed form proposes, and a dozen runs test it."""

from noiseplan.allocate.response import Candidate, Noise, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import Advice, Adviser, rounded
from noiseplan.allocate.selection.choosing import (
    PROMISING_GAIN,
    Shape,
    choose_by_closed_form,
    finding_of,
    judged,
)
from noiseplan.allocate.selection.proposals import Proposal
from noiseplan.allocate.selection.rates import RATE_SPACING
from noiseplan.allocate.selection.verdicts import CLEAR_GAIN, Choice, decided_gain, is_clear

BRIEF_DAMPINGS = (3.0, 1.0)
"""Factors on the default rule's damping, mildest first. Each is tried only if the one before it won."""
SCREENING_RUNS = 4 + len(BRIEF_DAMPINGS)
"""At most."""


def choose_briefly(
    scorer: Scorer,
    uniform: Noise,
    proposals: list[Proposal],
    screening: Paths,
    confirming: Paths,
    *,
    advise: Adviser,
    may_decline: bool,
    shape: Shape,
) -> Choice:
    """As `choose_by_simulation`, for the one proposal that the closed form likes best."""
    blind = choose_by_closed_form(uniform, proposals, advise, may_decline)
    endorsed = next((each for each in proposals if each.noise is blind.noise), None)
    lead = endorsed or min(proposals, key=lambda each: each.predicted)
    best, baseline = _screen_rates(scorer, Candidate(uniform), lead, screening, advise(lead.noise))

    is_wanted = endorsed or _is_ahead(scorer, best, baseline, screening)
    # Bands hide moments, so uniform noise may have a geometry where the proposal has none.
    is_shaped = is_wanted and shape(best.noise, 1.0)
    base = best if is_shaped else Proposal(uniform, "uniform", 1.0, settings=baseline.settings)
    for damping in BRIEF_DAMPINGS:
        shaped = base.shaped(shape(base.noise, damping))
        if not (shaped.settings.geometry and _is_ahead(scorer, shaped, best, screening)):
            break
        best = shaped

    gain = decided_gain(scorer, baseline, best, confirming)
    is_possible = gain is not None and (gain.estimate >= CLEAR_GAIN or gain.high >= PROMISING_GAIN)
    if is_possible and not is_clear(gain) and may_decline and (endorsed or best.method == "uniform"):
        # A few runs on small batches can miss a gain, and must not leave a user worse off than none.
        opening = "A few simulated runs neither confirm a gain nor rule one out, so the plan rests on the"
        grounds = "default rule for geometry" if best.method == "uniform" else "optimizer's closed form"
        return best.chosen(f"{opening} {grounds}. {finding_of(best, baseline, gain)}")
    return judged(best, baseline, gain, may_decline, shape)


def _screen_rates(
    scorer: Scorer, uniform: Candidate, lead: Proposal, paths: Paths, advice: Advice
) -> tuple[Proposal, Candidate]:
    """The proposal and its rival, uniform noise, each at the better of the same two speeds of learning.

    One run is weak evidence, so the proposal leaves its advised rate only if it does not win there.
    """
    headroom = rounded(advice.lr_scale / advice.slowdown)
    faster = headroom if headroom > 1 else RATE_SPACING
    advised, rivals = lead.at_rate(advice.lr_scale), [uniform, uniform.at_rate(faster)]
    baseline = rivals[mean_errors(scorer, [*rivals, advised], paths)[:2].argmin()]
    if _is_ahead(scorer, advised, baseline, paths):
        return advised, baseline
    other = lead.at_rate(rounded(advice.slowdown * (1 if headroom > 1 else faster)))
    return other if _is_ahead(scorer, other, advised, paths) else advised, baseline


def _is_ahead(scorer: Scorer, candidate: Candidate, rival: Candidate, paths: Paths) -> bool:
    """A simulation remembers its runs, so each candidate costs one."""
    ours, theirs = mean_errors(scorer, [candidate, rival], paths)
    return bool(ours + CLEAR_GAIN * abs(ours) < theirs)
