"""One plan for several models: what is measured of each, which plan wins, and what it may claim."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from noiseplan.allocate.correlated.fitting import Correlator, band_choices, factor_width, predicted_error
from noiseplan.allocate.methods import CONFIRMING_DRAWS, SWEEP_RUNS
from noiseplan.allocate.response import Array, Noise, Paths, Propagation, Response
from noiseplan.allocate.robust.minimax import ratios, robust_correlation, robust_schedule
from noiseplan.allocate.robust.worst_case import WorstCase
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, Adviser, advised
from noiseplan.allocate.selection.candidates import Candidate
from noiseplan.allocate.selection.choosing import RATE_TRIALS, choose_by_simulation
from noiseplan.allocate.selection.linearity import WINDOWS, check_propagation, measured_gains
from noiseplan.allocate.selection.verdicts import Choice, plan_name
from noiseplan.allocate.spending import Spending
from noiseplan.errors import DivergenceError, NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy.notes import Gain

ROBUST_METHODS = ("auto", "uniform", "linearized", "correlated")
SELECTING = ("auto", "correlated")
EXACT_GAIN = 1e-9

# Each use of randomness has its own range of seeds, as for one model.
_PROBING, _SCREENING, _CONFIRMING = 0, 2_000, 3_000


@dataclass(frozen=True)
class _Reading:
    """What was measured of one model, and the best noise found for it alone."""

    gains: Array
    schedule: Noise
    own: Noise
    fitting: Array | None = None
    judging: Array | None = None
    """Factors of G. Where they were measured, they share no probes."""

    def error(self, noise: Noise) -> float:
        if self.judging is None:
            return float(self.gains @ noise.multipliers**2)
        return predicted_error(self.judging, noise)


@dataclass(frozen=True)
class RobustDesigner:
    """Every plan, each model's own included, is held to the one `spending`."""

    responses: Sequence[Response]
    spending: Spending
    options: Options
    objective: str
    seed: int
    most_bands: int
    on_stage: Callable[[str], None]
    advise: Adviser

    def choose(self, method: str) -> Choice:
        uniform = self.spending.uniform
        if method == "uniform" and not self._all("exact"):
            return Choice(uniform, method, "The same noise at every step, as asked.")
        correlator = self._correlator() if method in SELECTING else None
        readings = [self._read(index, method, correlator) for index in range(len(self.responses))]
        self.on_stage("balancing the models")
        plans = self._plans(method, readings, correlator)
        errors = np.array([[part.error(noise) for part in readings] for noise in (uniform, *plans.values())])
        alone = [min(part.error(part.own), part.error(part.schedule)) for part in readings]
        baseline, *table = ratios(errors, np.minimum(errors.min(0), alone))
        candidates = [
            Candidate(name, noise, row.max() / baseline.max())
            for (name, noise), row in zip(plans.items(), table, strict=True)
        ]
        if self._simulates(method):
            return self._simulated(candidates, [part.own for part in readings], may_decline=method == "auto")
        best = int(np.argmin([candidate.predicted for candidate in candidates]))
        return self._predicted(candidates[best], table[best], baseline, may_decline=method == "auto")

    def most_runs(self, response: Response, method: str) -> float:
        """An upper estimate of the work on one model, in forward runs of one path."""
        compared = 2 * (RATE_TRIALS + 4 + 2 * CONFIRMING_DRAWS) * self.screening.count
        measuring = SWEEP_RUNS + (WINDOWS + 1) * (method in SELECTING)
        return measuring * self._probing(response).count + compared * self._simulates(method)

    @property
    def screening(self) -> Paths:
        count = self.options.paths or min(response.usual_paths for response in self.responses)
        return Paths(10_000 * self.seed + _SCREENING, count + count % 2)

    def _probing(self, response: Response) -> Paths:
        return Paths(10_000 * self.seed + _PROBING, max(2, self.options.paths or response.usual_paths))

    def _all(self, evidence: str) -> bool:
        return all(response.evidence == evidence for response in self.responses)

    def _simulates(self, method: str) -> bool:
        return method in SELECTING and self._all("public-data")

    def _correlator(self) -> Correlator | None:
        bands = [self.options.bands] if self.options.bands else band_choices(self.spending, self.most_bands)
        correlator = Correlator(self.spending, bands)
        return correlator if bands and bands[0] > 1 and correlator.affords(bands[0]) else None

    def _measure(self, response: Response, method: str, width: int) -> Propagation:
        """As for one model, "auto" and "correlated" use the derivative only where real noise bears it out."""
        uniform, probes = self.spending.uniform, self._probing(response)
        if method not in SELECTING:
            return response.propagation(uniform, probes)
        measured = Propagation(np.full((1, response.steps), np.inf))
        with suppress(DivergenceError):
            measured = response.propagation(uniform, probes, width)
        check = check_propagation(response, uniform, probes, measured.gains.mean(0))
        if check is None or check.holds:
            return measured
        shape = np.square(response.prior(factor_width(response.steps))).sum(1)
        gains = measured_gains(check, uniform, shape)
        return Propagation((shape if gains is None else gains)[None])

    def _read(self, index: int, method: str, correlator: Correlator | None) -> _Reading:
        response = self.responses[index]
        width = factor_width(response.steps)
        self.on_stage(f"measuring model {index + 1} of {len(self.responses)}")
        with blame(index):
            measured = self._measure(response, method, width if correlator else 0)
        gains = measured.gains.mean(0)
        schedule = square_root_noise(gains, self.spending)
        if correlator is None:
            return _Reading(gains, schedule, schedule)
        prior = response.prior(width)
        own = correlator.fit(prior)
        if measured.factors is None or not gains.any():
            return _Reading(gains, schedule, own, prior, prior)
        fitting, judging = (np.hstack(list(half)) for half in np.array_split(measured.factors, 2))
        # A few probes overfit, so the closed form gets an equal say.
        blend = np.hstack([part / predicted_error(part, own) ** 0.5 for part in (fitting, prior)])
        own = min(own, correlator.fit(blend), key=lambda noise: predicted_error(judging, noise))
        return _Reading(gains, schedule, own, blend, judging)

    def _plans(self, method: str, parts: list[_Reading], correlator: Correlator | None) -> dict[str, Noise]:
        plans = {"uniform": self.spending.uniform} if method == "uniform" else {}
        if method in ("auto", "linearized"):
            gains, schedules = np.array([part.gains for part in parts]), [part.schedule for part in parts]
            plans["linearized"] = robust_schedule(gains, schedules, self.spending)
        if correlator:
            factors = [part.fitting for part in parts if part.fitting is not None]
            plans["correlated"] = robust_correlation(factors, [part.own for part in parts], correlator)
        return plans

    def _simulated(self, candidates: list[Candidate], own: list[Noise], may_decline: bool) -> Choice:
        self.on_stage("comparing plans")
        worst = WorstCase(self.responses, own)
        confirming = Paths(10_000 * self.seed + _CONFIRMING, self.screening.count, CONFIRMING_DRAWS)
        choice = choose_by_simulation(
            worst,  # type: ignore[arg-type]  # Selection reads only errors and measure.
            self.spending.uniform,
            candidates,
            self.screening,
            confirming,
            advise=self.advise if self.objective == "loss" else None,
            may_decline=may_decline,
        )
        baseline, found = worst.confirmed
        finding = f"Simulated on {len(own)} models, {_finding('that plan', found, baseline)}"
        return replace(choice, verdict=f"{choice.verdict} {finding}")

    def _predicted(self, best: Candidate, found: Array, baseline: Array, may_decline: bool) -> Choice:
        is_exact, saving = self._all("exact"), 1 - best.predicted
        finding = _finding(plan_name(best.method, best.noise), found, baseline)
        if is_exact:
            verdict = f"Exactly, over {len(found)} models, {finding}"
        else:
            blind = sum(response.evidence == "optimizer-only" for response in self.responses)
            source = f"the optimizer alone for {blind} of them" if blind else "linearized public runs"
            verdict = (
                f"For the error that noise causes in {len(found)} models, {finding} "
                f"These ratios are predicted, from {source}: the plan was not simulated."
            )
        if may_decline and saving <= (EXACT_GAIN if is_exact else CLOSED_FORM_GAIN):
            return Choice(self.spending.uniform, "uniform", f"Uniform is as good here. {verdict}")
        advice = self.advise(best.noise)
        if may_decline and advice.obstacle:
            return Choice(self.spending.uniform, "uniform", f"Uniform is kept. {verdict} {advice.obstacle}")
        gain = Gain(measure="worst ratio of error", estimate=saving, low=saving, high=saving)
        return advised(Choice(best.noise, best.method, verdict, gain if is_exact else None), advice)


@contextmanager
def blame(index: int) -> Iterator[None]:
    """Says which model of the list an error is about."""
    try:
        yield
    except NoiseplanError as error:
        raise type(error)(f"Model {index + 1} of the list: {error}") from error


def _finding(name: str, found: Array, baseline: Array) -> str:
    """From each model's ratio under a plan, and under uniform noise."""
    finding = (
        f"the worst ratio to a model's own best plan is {found.max():.3f} with {name}, "
        f"against {baseline.max():.3f} with uniform noise."
    )
    with np.errstate(invalid="ignore"):
        losses = np.nan_to_num(found / baseline - 1, posinf=np.inf)
    if losses.max() >= 5e-4:
        finding += f" On model {losses.argmax() + 1} it is {losses.max():.1%} worse than uniform noise."
    return finding
