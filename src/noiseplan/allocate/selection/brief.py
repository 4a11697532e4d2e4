"""The choice for a model whose runs are costly: the closed form proposes, and a dozen runs test it."""

from noiseplan.allocate.response import Candidate, Noise, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import Adviser, rounded
from noiseplan.allocate.selection.choosing import Shape, choose_by_closed_form, finding_of, judged
from noiseplan.allocate.selection.proposals import Proposal
from noiseplan.allocate.selection.verdicts import CLEAR_GAIN, Choice, decided_gain, is_clear

BRIEF_DAMPINGS = (3.0, 1.0)
"""Factors on the default rule's damping, mildest first. Each is tried only if the one before it won."""
SCREENING_RUNS = 3 + len(BRIEF_DAMPINGS)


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
    """As `choose_by_simulation`, for the one proposal that the closed form likes best, at its advised rate."""
    blind = choose_by_closed_form(uniform, proposals, advise, may_decline)
    endorsed = next((each for each in proposals if each.noise is blind.noise), None)
    lead = endorsed or min(proposals, key=lambda each: each.predicted)
    best, baseline = _screen_rates(scorer, Candidate(uniform), lead, screening, advise)

    plain = Proposal(uniform, "uniform", 1.0, settings=baseline.settings)
    # Bands hide moments, so uniform noise may have a geometry where the proposal has none.
    is_ahead = endorsed or mean_errors(scorer, [baseline, best], screening).argmin()
    base = best if is_ahead and shape(best.noise, 1.0) else plain
    for damping in BRIEF_DAMPINGS:
        shaped = base.shaped(shape(base.noise, damping))
        if not (shaped.settings.geometry and mean_errors(scorer, [best, shaped], screening).argmin()):
            break
        best = shaped

    gain = decided_gain(scorer, baseline, best, confirming)
    is_open = gain is not None and not is_clear(gain) and gain.high >= CLEAR_GAIN
    if is_open and may_decline and (best.noise is blind.noise or best.method == "uniform"):
        # A few runs on small batches can miss a gain, and must not leave a user worse off than none.
        opening = "A few simulated runs neither confirm a gain nor rule one out, so the plan rests on the"
        grounds = "default rule for geometry" if best.method == "uniform" else "optimizer's closed form"
        return best.chosen(f"{opening} {grounds}. {finding_of(best, baseline, gain)}")
    return judged(best, baseline, gain, may_decline, shape)


def _screen_rates(
    scorer: Scorer, uniform: Candidate, lead: Proposal, paths: Paths, advise: Adviser
) -> tuple[Proposal, Candidate]:
    """The proposal and its rival, in three runs at most.

    The advised rate learns faster than uniform noise. If it wins, uniform noise may try that speed too. If
    it loses, the proposal may try uniform noise's speed.
    """
    advice = advise(lead.noise)
    fast, level = lead.at_rate(advice.lr_scale), lead.at_rate(rounded(advice.slowdown))
    ours, theirs = mean_errors(scorer, [fast, uniform], paths)
    if ours < theirs:
        rivals = [uniform, uniform.at_rate(rounded(advice.lr_scale / advice.slowdown))]
        return fast, rivals[mean_errors(scorer, rivals, paths).argmin()]
    return (fast, level)[mean_errors(scorer, [fast, level], paths).argmin()], uniform
