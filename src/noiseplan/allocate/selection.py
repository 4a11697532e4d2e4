"""Chooses among candidate plans, and says whether the winner beats uniform noise."""

from dataclasses import replace

import numpy as np

from noiseplan.allocate.candidates import Candidate
from noiseplan.allocate.model import Model, Noise, Paths
from noiseplan.allocate.verdicts import (
    CLEAR_GAIN,
    NOT_SIMULATED,
    Choice,
    describe,
    is_clear,
    paired_gain,
    plan_name,
)

RATE_TRIALS = 4
RATE_SPACING = 2.0
MAX_LR_SCALE = 16.0
CLOSED_FORM_GAIN = 0.1
"""The least predicted saving that is acted on without a simulation."""


def choose_by_closed_form(uniform: Noise, candidates: list[Candidate], may_decline: bool) -> Choice:
    best = min(candidates, key=lambda candidate: candidate.predicted)
    change = f"{abs(1 - best.predicted):.0%} {'less' if best.predicted < 1 else 'more'}"
    finding = (
        f"{plan_name(best.method, best.noise)} leaves {change} noise in the parameters than uniform noise"
    )
    if may_decline and best.predicted > 1 - CLOSED_FORM_GAIN:
        return Choice(uniform, "uniform", f"Uniform is as good here: at best, {finding}. {NOT_SIMULATED}")
    return Choice(best.noise, best.method, f"By the optimizer's closed form, {finding}. {NOT_SIMULATED}")


def choose_by_simulation(
    model: Model,
    uniform: Noise,
    candidates: list[Candidate],
    screening: Paths,
    confirming: Paths,
    *,
    tune_rate: bool,
    may_decline: bool,
) -> Choice:
    """Pick on `screening`, then test that one pick against uniform noise on fresh paths and records."""
    best, baseline = _screen(model, uniform, candidates, screening, tune_rate)
    errors = model.errors([baseline, best.noise], confirming, selecting=True)
    gain = paired_gain(errors[0], errors[1], model.measure)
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
    model: Model, uniform: Noise, candidates: list[Candidate], paths: Paths, tune_rate: bool
) -> tuple[Candidate, Noise]:
    """The best candidate and its rival, uniform noise, each at its best learning rate."""

    def scores(noises: list[Noise]) -> np.ndarray:
        return model.errors(noises, paths).mean((1, 2, 3))

    correlated = [candidate for candidate in candidates if candidate.noise.bands > 1]
    if not (tune_rate and correlated):
        index = scores([candidate.noise for candidate in candidates]).argmin() if candidates[1:] else 0
        return candidates[index], uniform

    # Noise in the parameters grows with the rate, so less noise pays for a rate about that much higher.
    top = np.clip(1.5 * correlated[0].predicted ** -0.5, 2, MAX_LR_SCALE)
    trials = np.geomspace(1, top, RATE_TRIALS if top > RATE_SPACING**2 else RATE_TRIALS - 1)
    scale = _lowest_point(trials, scores([replace(correlated[0].noise, lr_scale=trial) for trial in trials]))
    finalists = [
        replace(candidate, noise=replace(candidate.noise, lr_scale=scale))
        if candidate.noise.bands > 1
        else candidate
        for candidate in candidates
    ]
    halfway = _rounded(scale**0.5) if scale > RATE_SPACING else scale
    rivals = [replace(uniform, lr_scale=trial) for trial in sorted({1.0, halfway, scale})]
    found = scores([candidate.noise for candidate in finalists] + rivals)
    return finalists[found[: len(finalists)].argmin()], rivals[found[len(finalists) :].argmin()]


def _lowest_point(trials: np.ndarray, scores: np.ndarray) -> float:
    """The best trial, moved to the vertex of the parabola through it and its neighbours."""
    best = int(scores.argmin())
    around = slice(best - 1, best + 2)
    if not (0 < best < len(trials) - 1 and np.isfinite(scores[around]).all()):
        return _rounded(trials[best])
    curvature, slope, _ = np.polyfit(np.log(trials[around]), scores[around], 2)
    return _rounded(np.exp(-slope / (2 * curvature)))


def _rounded(scale: float) -> float:
    return float(f"{scale:.2g}")
