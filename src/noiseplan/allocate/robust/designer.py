"""One plan for several descriptions: what is measured of each, which plan wins, and what it may claim."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from noiseplan.allocate.base import SELECTING, SWEEP_RUNS, BaseDesigner
from noiseplan.allocate.correlated.fitting import better, halves, predicted_error
from noiseplan.allocate.response import Array, Candidate, Noise, Propagation, Response
from noiseplan.allocate.robust.minimax import ratios, robust_correlation, robust_schedule
from noiseplan.allocate.robust.worst_case import WorstCase
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, advised
from noiseplan.allocate.selection.verdicts import EXACT_GAIN
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.notes import Gain

ROBUST_METHODS = ("auto", "uniform", "linearized", "correlated")


@dataclass(frozen=True)
class _Reading:
    """What was measured of one response, and the best noise found for it alone."""

    sensitivities: Array
    schedule: Noise
    own: Noise
    fitting: Array | None = None
    judging: Array | None = None
    """Factors of G. Where they were measured, they share no probes."""

    def error(self, noise: Noise) -> float:
        if self.judging is None:
            return float(self.sensitivities @ noise.multipliers**2)
        return predicted_error(self.judging, noise)


class RobustDesigner(BaseDesigner):
    """Every plan, each response's own included, is held to the one `spending`."""

    def choose(self) -> Candidate:
        uniform = self.spending.uniform
        if self.method == "uniform" and not self._all("exact"):
            return Candidate(uniform).chosen("The same noise at every step, as asked.")
        readings = []
        for index, response in enumerate(self.responses):
            with blame(index, self.responses):
                readings.append(self._read(response, f"model {index + 1} of {len(self.responses)}"))
        self.on_stage("balancing the models")
        plans = self._plans(readings)
        errors = np.array([[each.error(noise) for each in readings] for noise in (uniform, *plans.values())])
        alone = [min(each.error(each.own), each.error(each.schedule)) for each in readings]
        baseline, *table = ratios(errors, np.minimum(errors.min(0), alone))
        candidates = [
            Candidate(noise, name, row.max() / baseline.max())
            for (name, noise), row in zip(plans.items(), table, strict=True)
        ]
        if self._simulates:
            return self._simulated(candidates, [each.own for each in readings])
        best = int(np.argmin([candidate.predicted for candidate in candidates]))
        return self._predicted(candidates[best], table[best], baseline)

    def most_runs(self, response: Response) -> float:
        if self.method not in SELECTING:
            return SWEEP_RUNS * self._probing(response).count
        return 2 * self._selecting_runs(response)  # Each candidate runs beside the response's own plan.

    def _all(self, evidence: str) -> bool:
        return all(response.evidence == evidence for response in self.responses)

    @property
    def _simulates(self) -> bool:
        return self.method in SELECTING and self._all("public-data")

    def _read(self, response: Response, name: str) -> _Reading:
        if self.method in SELECTING:
            measured, _ = self._measure(response, name)
            measured = measured or Propagation(response.assumed_sensitivities()[None])
        else:
            self.on_stage(f"measuring {name}")
            measured = response.propagation(self.spending.uniform, self._probing(response))
        sensitivities = measured.sensitivities.mean(0)
        schedule = square_root_noise(sensitivities, self.spending)
        if (correlator := self._correlator) is None:
            return _Reading(sensitivities, schedule, schedule)
        prior = self._prior(response)
        own = correlator.fit(prior)
        if measured.factors is None or not sensitivities.any():
            return _Reading(sensitivities, schedule, own, prior, prior)
        fitting, judging = halves(measured.factors)
        # A few probes overfit, so the closed form gets an equal say.
        blend = np.hstack([part / predicted_error(part, own) ** 0.5 for part in (fitting, prior)])
        return _Reading(sensitivities, schedule, better(judging, own, correlator.fit(blend)), blend, judging)

    def _plans(self, readings: list[_Reading]) -> dict[str, Noise]:
        plans = {"uniform": self.spending.uniform} if self.method == "uniform" else {}
        if self.method in ("auto", "linearized"):
            sensitivities = np.array([each.sensitivities for each in readings])
            plans["linearized"] = robust_schedule(
                sensitivities, [each.schedule for each in readings], self.spending
            )
        if correlator := self._correlator:
            factors = [each.fitting for each in readings if each.fitting is not None]
            plans["correlated"] = robust_correlation(factors, [each.own for each in readings], correlator)
        return plans

    def _simulated(self, candidates: list[Candidate], own: list[Noise]) -> Candidate:
        worst = WorstCase(self.responses, own)
        choice = self._compare(worst, candidates)
        baseline, found = worst.confirmed
        finding = f"Simulated on {len(own)} models, {_finding('that plan', found, baseline)}"
        return replace(choice, verdict=f"{choice.verdict} {finding}")

    def _predicted(self, best: Candidate, found: Array, baseline: Array) -> Candidate:
        is_exact, saving = self._all("exact"), 1 - best.predicted
        finding = _finding(best.name, found, baseline)
        if is_exact:
            verdict = f"Exactly, over {len(found)} models, {finding}"
        else:
            blind = sum(response.evidence == "optimizer-only" for response in self.responses)
            source = f"the optimizer alone for {blind} of them" if blind else "linearized public runs"
            verdict = (
                f"For the error that noise causes in {len(found)} models, {finding} "
                f"These ratios are predicted, from {source}: the plan was not simulated."
            )
        if self._may_decline and saving <= (EXACT_GAIN if is_exact else CLOSED_FORM_GAIN):
            return Candidate(self.spending.uniform).chosen(f"Uniform is as good here. {verdict}")
        advice = self.advise(best.noise)
        if self._may_decline and advice.obstacle:
            return Candidate(self.spending.uniform).chosen(f"Uniform is kept. {verdict} {advice.obstacle}")
        gain = Gain(measure="worst ratio of error", estimate=saving, low=saving, high=saving)
        return advised(best.chosen(verdict, gain if is_exact else None), advice)


@contextmanager
def blame(index: int, listed: Sized) -> Iterator[None]:
    """Says which description an error is about, if several are `listed`."""
    try:
        yield
    except NoiseplanError as error:
        if len(listed) == 1:
            raise
        raise type(error)(f"Model {index + 1} of the list: {error}") from error


def _finding(name: str, found: Array, baseline: Array) -> str:
    """From each response's ratio under a plan, and under uniform noise."""
    finding = (
        f"the worst ratio to a model's own best plan is {found.max():.3f} with {name}, "
        f"against {baseline.max():.3f} with uniform noise."
    )
    with np.errstate(invalid="ignore"):
        losses = np.nan_to_num(found / baseline - 1, posinf=np.inf)
    if losses.max() >= 5e-4:
        finding += f" On model {losses.argmax() + 1} it is {losses.max():.1%} worse than uniform noise."
    return finding
