"""The design methods by name: what each measures, and on which paths."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from noiseplan.allocate.correlated.fitting import Correlator, band_choices, factor_width
from noiseplan.allocate.response import Noise, Paths, Propagation, Response
from noiseplan.allocate.schedules import mirror_descent, nonlinear, rules
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.advice import Adviser, advised
from noiseplan.allocate.selection.candidates import Candidate, propose, propose_without_derivative
from noiseplan.allocate.selection.choosing import RATE_TRIALS, choose_by_closed_form, choose_by_simulation
from noiseplan.allocate.selection.linearity import WINDOWS, PropagationCheck, check_propagation
from noiseplan.allocate.selection.verdicts import NOT_SIMULATED, Choice, describe, paired_gain
from noiseplan.allocate.spending import Spending
from noiseplan.errors import DivergenceError
from noiseplan.options import Options

METHODS = (
    "auto",
    "uniform",
    "learning-rate",
    "decay",
    "geometric",
    "linearized",
    "pb-amd",
    "nonlinear",
    "correlated",
)
SIMULATING = ("auto", "geometric", "linearized", "pb-amd", "nonlinear", "correlated")
CONFIRMING_DRAWS = 4
SWEEP_RUNS = 4
"""A forward run and its pull-back cost about this many forward runs."""

# Each use of randomness has its own range of seeds.
_PROBING, _DESCENDING, _SCREENING, _CONFIRMING = (1_000 * use for use in range(4))


@dataclass(frozen=True)
class Designer:
    response: Response
    spending: Spending
    options: Options
    objective: str
    seed: int
    most_bands: int
    on_stage: Callable[[str], None]
    advise: Adviser

    def choose(self, method: str) -> Choice:
        if method in ("auto", "correlated"):
            return self._select(may_decline=method == "auto")
        self.on_stage(method)
        noise = self._schedule(method)
        if self.response.evidence == "exact":
            errors = self.response.errors([self.spending.uniform, noise], self._probing)
            gain = paired_gain(errors[0], errors[1], self.response.measure)
            verdict = f"Exactly, the {describe(gain)}." if gain else "Noise causes no error here."
            return Choice(noise, method, verdict, gain)
        if method == "uniform":
            return Choice(noise, method, "The same noise at every step, as asked.")
        verdict = f'The {method} schedule, as asked. Only "auto" tests a plan against uniform noise.'
        if self.response.evidence == "optimizer-only":
            verdict = f"{verdict} {NOT_SIMULATED}"
        elif (
            method != "linearized"
        ):  # The others were fitted to runs of their own noise at the recipe's rate.
            return Choice(noise, method, verdict)
        return advised(Choice(noise, method, verdict), self.advise(noise))

    def most_runs(self, method: str) -> float:
        """An upper estimate of the work, in forward runs of one path."""
        sweep, pair = SWEEP_RUNS * self._probing.count, self._screening.count
        descent = SWEEP_RUNS * self._descending(method).count
        selecting = sweep + pair * (WINDOWS + 1 + RATE_TRIALS + 6 + 2 * CONFIRMING_DRAWS)
        return {
            "geometric": rules.GROWTH_TRIALS * pair,
            "linearized": sweep,
            "nonlinear": sweep + nonlinear.MAX_SWEEPS * descent,
            "pb-amd": (mirror_descent.MAX_SWEEPS + 1) * descent
            + mirror_descent.COMPARED_ITERATES * self._choosing.count,
            "auto": selecting,
            "correlated": selecting,
        }.get(method, 0)

    def first_compared(self, method: str) -> Paths:
        """The first paths that need a noiseless run, which can then serve the check for divergence too."""
        return self._descending(method) if method in ("nonlinear", "pb-amd") else self._screening

    @property
    def _probing(self) -> Paths:
        return self._paths(_PROBING, self.options.paths or self.response.usual_paths)

    def _descending(self, method: str) -> Paths:
        usual = self.response.usual_paths * (4 if method == "pb-amd" else 2)
        return self._paths(_DESCENDING, self.options.paths or usual, even=method == "nonlinear")

    @property
    def _screening(self) -> Paths:
        return self._paths(_SCREENING, self._probing.count, even=True)

    @property
    def _choosing(self) -> Paths:
        return self._paths(_SCREENING, 2 * self._descending("pb-amd").count)

    def _paths(self, use: int, count: int, even: bool = False, draws: int = 1) -> Paths:
        return Paths(10_000 * self.seed + use, count + count % 2 * even, draws)

    def _schedule(self, method: str) -> Noise:
        response, spending = self.response, self.spending
        if method == "uniform":
            return spending.uniform
        if method in ("learning-rate", "decay"):
            return (rules.decay if method == "decay" else rules.learning_rate)(response, spending)
        if method == "geometric":
            return rules.geometric(response, spending, self._screening)
        if method == "pb-amd":
            paths, fresh = self._descending(method), self.options.fresh_paths
            return mirror_descent.mirror_descent(response, spending, paths, fresh, self._choosing)
        gains = response.propagation(spending.uniform, self._probing).gains.mean(0)
        if method == "linearized":
            return square_root_noise(gains, spending)
        return nonlinear.nonlinear(response, spending, gains, self._descending(method))

    def _select(self, may_decline: bool) -> Choice:
        uniform = self.spending.uniform
        if self.response.evidence == "exact":
            best = self.choose("linearized")
            if best.gain and best.gain.estimate > 1e-9:
                return best
            return Choice(uniform, "uniform", "Uniform is as good here: it is the exact optimum.")
        candidates, check = self._candidates(timed=may_decline)
        if not candidates:
            verdict = "Uniform noise is kept: the run is too unstable for a schedule to be fitted to it."
            return Choice(uniform, "uniform", verdict)
        if self.response.evidence == "optimizer-only":
            return choose_by_closed_form(uniform, candidates, self.advise, may_decline)
        self.on_stage("comparing plans")
        confirming = self._paths(_CONFIRMING, self._screening.count, draws=CONFIRMING_DRAWS)
        choice = choose_by_simulation(
            self.response,
            uniform,
            candidates,
            self._screening,
            confirming,
            advise=self.advise if self.objective == "loss" else None,
            may_decline=may_decline,
        )
        if check is None or check.holds:
            return choice
        return replace(choice, verdict=f"{choice.verdict} {check.verdict} So no plan relies on it.")

    def _candidates(self, timed: bool) -> tuple[list[Candidate], PropagationCheck | None]:
        bands = [self.options.bands] if self.options.bands else band_choices(self.spending, self.most_bands)
        correlator = Correlator(self.spending, bands)
        correlating = bool(bands) and bands[0] > 1 and correlator.affords(bands[0])
        width = factor_width(self.response.steps)
        uniform, probes = self.spending.uniform, replace(self._probing, count=max(2, self._probing.count))
        self.on_stage("measuring propagation")
        measured: Propagation | None = None
        with suppress(DivergenceError):  # The closed form still gives a candidate.
            measured = self.response.propagation(uniform, probes, width if correlating else 0)
        self.on_stage("checking propagation")
        gains = measured.gains.mean(0) if measured else np.full(self.response.steps, np.inf)
        check = check_propagation(self.response, uniform, probes, gains)
        self.on_stage("fitting plans")
        prior, fitter = self.response.prior(width), correlator if correlating else None
        if measured and (check is None or check.holds):
            return propose(prior, measured, self.spending, fitter, timed), check
        return propose_without_derivative(prior, check if timed else None, self.spending, fitter), check
