"""Chooses among candidates by the optimizer's closed form, when nothing is simulated."""

from noiseplan.allocate.response import Array, Candidate, Noise
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, Adviser, advised
from noiseplan.privacy.geometry import Geometry

NOT_SIMULATED = "This comes from the optimizer alone: no run was simulated on public data."


def choose_by_closed_form(
    uniform: Noise, candidates: list[Candidate], advise: Adviser, may_decline: bool
) -> Candidate:
    """The one with the least predicted error, among those that some learning rate lets gain."""
    ranked = sorted(candidates, key=lambda each: each.predicted)
    promising = [each for each in ranked if not may_decline or each.predicted <= 1 - CLOSED_FORM_GAIN]
    if not promising:
        verdict = f"Uniform is as good here: at best, {_prediction(ranked[0])}. {NOT_SIMULATED}"
        return Candidate(uniform).chosen(verdict)
    advices = [advise(each.noise) for each in promising]
    for best, advice in zip(promising, advices, strict=True):
        if not (may_decline and advice.obstacle):
            verdict = f"By the optimizer's closed form, {_prediction(best)}. {NOT_SIMULATED}"
            return advised(best.chosen(verdict), advice)
    verdict = f"Uniform is kept, although {_prediction(promising[0])}. {advices[0].obstacle} {NOT_SIMULATED}"
    return Candidate(uniform).chosen(verdict)


def with_geometry(choice: Candidate, geometry: Geometry | None, charges: Array) -> Candidate:
    """A closed form cannot see the inputs, so the verdict promises no size of gain."""
    if geometry is None:
        return choice
    timing = choice.verdict[0].lower() + choice.verdict[1:]
    return choice.in_geometry(geometry).chosen(
        "A geometry is chosen: it helps where a few input directions dominate, and changes little "
        f"elsewhere. {geometry.summary(charges)} As for the noise over time, {timing}"
    )


def _prediction(candidate: Candidate) -> str:
    change = f"{abs(1 - candidate.predicted):.0%} {'less' if candidate.predicted < 1 else 'more'}"
    return f"{candidate.name} leaves {change} noise in the parameters than uniform noise"
