"""What a design may claim: gains with their intervals, and the words for them."""

from dataclasses import replace

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Paths, Scorer
from noiseplan.allocate.selection.intervals import Estimate, student
from noiseplan.privacy.notes import Gain

CLEAR_GAIN = 0.005
"""A smaller share of the objective is not worth leaving uniform noise for."""
DECISIVE_LEVEL = 0.005
"""Stopping at a p-value this small adds little to the chance of a false claim."""
EXACT_GAIN = 1e-9


def paired_gain(scorer: Scorer, baseline: Candidate, candidate: Candidate, paths: Paths) -> Gain | None:
    """On shared randomness and on the records kept aside. None if either run diverged."""
    return _gain(scorer, _saving(*scorer.errors([baseline, candidate], paths, selecting=True)))


def decided_gain(scorer: Scorer, baseline: Candidate, candidate: Candidate, paths: Paths) -> Gain | None:
    """As `paired_gain`, but it stops after half of the draws if they settle whether the gain is clear."""
    half = replace(paths, draws=max(2, paths.draws // 2))
    saving = _saving(*scorer.errors([baseline, candidate], half, selecting=True))
    is_settled = (
        saving is None
        or saving.high < CLEAR_GAIN
        or (saving.p_value < DECISIVE_LEVEL and saving.low > CLEAR_GAIN)
    )
    # A simulation remembers the first half.
    return _gain(scorer, saving) if is_settled else paired_gain(scorer, baseline, candidate, paths)


def _saving(theirs: Array, ours: Array) -> Estimate | None:
    level = abs(theirs.mean())
    if not (np.isfinite(ours).all() and 0 < level < np.inf):
        return None
    return student((theirs - ours).mean(1) / level)


def _gain(scorer: Scorer, saving: Estimate | None) -> Gain | None:
    return saving and Gain(measure=scorer.measure, estimate=saving.mean, low=saving.low, high=saving.high)


def is_clear(gain: Gain | None) -> bool:
    return gain is not None and gain.low > 0 and gain.estimate >= CLEAR_GAIN


def describe(gain: Gain | None) -> str:
    if gain is None:
        return "its simulated runs could not be compared with uniform noise's"
    direction = "lower" if gain.estimate >= 0 else "higher"
    change = f"{gain.measure} is {abs(gain.estimate):.1%} {direction} than with uniform noise"
    spread = f" (95% interval of the gain: {gain.low:.1%} to {gain.high:.1%})"
    return change if gain.low == gain.high else change + spread
