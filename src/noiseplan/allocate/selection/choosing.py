"""Chooses among candidate plans, and says whether the winner beats uniform noise."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from noiseplan.allocate.response import Array, Noise, Paths, Response
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, Adviser, advised, rounded
from noiseplan.allocate.selection.candidates import Candidate
from noiseplan.allocate.selection.verdicts import (
    CLEAR_GAIN,
    NOT_SIMULATED,
    Choice,
    describe,
    is_clear,
    paired_gain,
    plan_name,
)

RATE_TRIALS = 4
"""The usual most. A search takes more where its lowest trial wins."""
RATE_SPACING = 2.0
MAX_HEADROOM = 16.0
PROMISING_GAIN, RETEST_FACTOR = 0.02, 3
"""A gain this large that is not yet clear is measured again, on this many times the draws."""


def choose_by_closed_form(
    uniform: Noise, candidates: list[Candidate], advise: Adviser, may_decline: bool
) -> Choice:
    """The candidate with the least predicted error, among those that some learning rate lets gain."""
    ranked = sorted(candidates, key=lambda candidate: candidate.predicted)
    promising = [each for each in ranked if not may_decline or each.predicted <= 1 - CLOSED_FORM_GAIN]
    if not promising:
        verdict = f"Uniform is as good here: at best, {_prediction(ranked[0])}. {NOT_SIMULATED}"
        return Choice(uniform, "uniform", verdict)
    advices = [advise(candidate.noise) for candidate in promising]
    for best, advice in zip(promising, advices, strict=True):
        if not (may_decline and advice.obstacle):
            verdict = f"By the optimizer's closed form, {_prediction(best)}. {NOT_SIMULATED}"
            return advised(Choice(best.noise, best.method, verdict), advice)
    verdict = f"Uniform is kept, although {_prediction(promising[0])}. {advices[0].obstacle} {NOT_SIMULATED}"
    return Choice(uniform, "uniform", verdict)


def _prediction(candidate: Candidate) -> str:
    change = f"{abs(1 - candidate.predicted):.0%} {'less' if candidate.predicted < 1 else 'more'}"
    name = plan_name(candidate.method, candidate.noise)
    return f"{name} leaves {change} noise in the parameters than uniform noise"


def choose_by_simulation(
    response: Response,
    uniform: Noise,
    candidates: list[Candidate],
    screening: Paths,
    confirming: Paths,
    *,
    advise: Adviser | None,
    may_decline: bool,
) -> Choice:
    """Pick on `screening`, then test that one pick against uniform noise on fresh paths and records.

    Rates are searched from where `advise` puts them. Without it, everything runs at the recipe's rate.
    """
    best, baseline = _screen(response, uniform, candidates, screening, advise)
    errors = response.errors([baseline, best.noise], confirming, selecting=True)
    gain = paired_gain(errors[0], errors[1], response.measure)
    if gain is not None and gain.estimate >= PROMISING_GAIN and not is_clear(gain):
        # The first draws are left out: they were picked for looking good.
        fresh = Paths(confirming.seed + confirming.draws, confirming.count, RETEST_FACTOR * confirming.draws)
        errors = response.errors([baseline, best.noise], fresh, selecting=True)
        gain = paired_gain(errors[0], errors[1], response.measure)
    name = plan_name(best.method, best.noise)
    if best.noise.lr_scale != 1:
        name += f" at {best.noise.lr_scale:g} times the learning rate"
    finding = f"with {name}, {describe(gain)}"
    if baseline.lr_scale != 1:
        finding += f". Uniform noise ran at {baseline.lr_scale:g} times the rate, where it did best"
    if is_clear(gain):
        return Choice(best.noise, best.method, f"This plan helps. In held-out public runs {finding}.", gain)
    if may_decline:
        unresolved = gain is not None and gain.estimate >= CLEAR_GAIN
        opening = "Uniform is kept, as no gain is clear" if unresolved else "Uniform is as good here"
        return Choice(uniform, "uniform", f"{opening}. In held-out public runs {finding}.")
    return Choice(best.noise, best.method, f"No clear gain. In held-out public runs {finding}.", gain)


def _screen(
    response: Response, uniform: Noise, candidates: list[Candidate], paths: Paths, advise: Adviser | None
) -> tuple[Candidate, Noise]:
    """The best candidate and its rival, uniform noise, each at its best learning rate."""

    def scores(noises: list[Noise]) -> np.ndarray:
        return response.errors(noises, paths).mean((1, 2, 3))

    if advise:
        candidates = [_at_rate(each, rounded(advise(each.noise).slowdown)) for each in candidates]
    correlated = [candidate for candidate in candidates if candidate.noise.bands > 1]
    if not (advise and correlated):
        index = scores([candidate.noise for candidate in candidates]).argmin() if candidates[1:] else 0
        return candidates[index], uniform

    lead = correlated[0]
    scale = _best_scale(lead, lambda trials: scores([_at_rate(lead, trial).noise for trial in trials]))
    # Every plan starts at uniform noise's speed of learning, and uniform noise may change speed as far.
    speed = scale / lead.noise.lr_scale
    finalists = [
        _at_rate(each, rounded(each.noise.lr_scale * speed)) if each.noise.bands > 1 else each
        for each in candidates
    ]
    halfway = speed**0.5 if max(speed, 1 / speed) > RATE_SPACING else speed
    rivals = [replace(uniform, lr_scale=trial) for trial in sorted({1.0, rounded(halfway), rounded(speed)})]
    found = scores([candidate.noise for candidate in finalists] + rivals)
    return finalists[found[: len(finalists)].argmin()], rivals[found[len(finalists) :].argmin()]


def _at_rate(candidate: Candidate, scale: float) -> Candidate:
    return replace(candidate, noise=replace(candidate.noise, lr_scale=scale))


def _best_scale(candidate: Candidate, score: Callable[[Array], Array]) -> float:
    """Searched from the candidate's own scale up, and down to 1 if lower keeps being better."""
    # Noise in the parameters grows with the rate, so less noise pays for a rate about that much higher.
    top = np.clip(1.5 * candidate.predicted**-0.5, 2, MAX_HEADROOM)
    count = RATE_TRIALS if top > RATE_SPACING**2 else RATE_TRIALS - 1
    trials = candidate.noise.lr_scale * np.geomspace(1, top, count)
    scores = score(trials)
    while scores.argmin() == 0 and trials[0] > 1:
        trials = np.append(max(1.0, trials[0] / RATE_SPACING), trials)
        scores = np.append(score(trials[:1]), scores)
    return _lowest_point(trials, scores)


def _lowest_point(trials: np.ndarray, scores: np.ndarray) -> float:
    """The best trial, moved to the vertex of the parabola through it and its neighbours."""
    best = int(scores.argmin())
    around = slice(best - 1, best + 2)
    if not (0 < best < len(trials) - 1 and np.isfinite(scores[around]).all()):
        return rounded(trials[best])
    curvature, slope, _ = np.polyfit(np.log(trials[around]), scores[around], 2)
    return rounded(np.exp(-slope / (2 * curvature)))
