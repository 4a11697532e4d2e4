"""The choice for a model whose runs are costly: the closed form proposes, and a dozen runs test it."""

from functools import partial

from noiseplan.allocate.response import Candidate, Noise, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import Advice, Adviser, rounded
from noiseplan.allocate.selection.choosing import Shape, in_geometries, is_ahead, judged
from noiseplan.allocate.selection.proposals import Proposal
from noiseplan.allocate.selection.rates import RATE_SPACING
from noiseplan.allocate.selection.verdicts import Choice, decided_gain

SCREENING_RUNS = 6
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
    blind: Proposal | None,
) -> Choice:
    """As `choose_by_simulation`, for the one proposal that the closed form likes best."""
    lead = min(proposals, key=lambda each: each.predicted)
    lead = lead.shaped(shape(lead.noise))
    best, baseline = _screen_rates(scorer, Candidate(uniform), lead, screening, advise(lead.noise))
    finalists = [best] if best.settings.geometry else [best, *in_geometries(best, baseline, shape)]
    test = partial(decided_gain, scorer, paths=confirming)
    return judged(scorer, finalists, blind, baseline, screening, test, may_decline)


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
    if is_ahead(scorer, advised, baseline, paths):
        return advised, baseline
    other = lead.at_rate(rounded(advice.slowdown * (1 if headroom > 1 else faster)))
    return other if is_ahead(scorer, other, advised, paths) else advised, baseline
