"""The design methods by name: what each measures, and on which paths."""

from dataclasses import replace

from noiseplan.allocate.base import SELECTING, SWEEP_RUNS, BaseDesigner
from noiseplan.allocate.correlated.fitting import predicted_error
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation, Response, Use
from noiseplan.allocate.schedules import mirror_descent, nonlinear, rules
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.advice import advised
from noiseplan.allocate.selection.closed_form import NOT_SIMULATED, choose_by_closed_form, with_geometry
from noiseplan.allocate.selection.verdicts import EXACT_GAIN, describe, paired_gain

FITTED_TO_RUNS = ("geometric", "pb-amd", "nonlinear")
"""With public data these simulate their own noise at the recipe's rate, so they need no advice on it."""
SIMULATING = (*SELECTING, "linearized", *FITTED_TO_RUNS)
FORWARD_ONLY = (*SELECTING, "geometric")
"""These can do without the run's derivative, which takes the most memory."""
METHODS = ("auto", "uniform", "learning-rate", "decay", "linearized", *FITTED_TO_RUNS, "correlated")


class Designer(BaseDesigner):
    """For one description."""

    @property
    def response(self) -> Response:
        return self.responses[0]

    def choose(self) -> Candidate:
        method, evidence = self.method, self.response.evidence
        if method in SELECTING:
            return self._select()
        self.on_stage(method)
        asked = Candidate(self._schedule(), method)
        if evidence == "exact":
            gain = paired_gain(self.response, Candidate(self.spending.uniform), asked, Paths(0, 1))
            return asked.chosen(
                f"Exactly, the {describe(gain)}." if gain else "Noise causes no error here.", gain
            )
        if method == "uniform":
            return asked.chosen("The same noise at every step, as asked.")
        verdict = f'The {method} schedule, as asked. Only "auto" tests a plan against uniform noise.'
        if evidence == "optimizer-only":
            verdict = f"{verdict} {NOT_SIMULATED}"
        elif method in FITTED_TO_RUNS:
            return asked.chosen(verdict)
        return advised(asked.chosen(verdict), self.advise(asked.noise))

    def most_runs(self, response: Response) -> float:
        if self.method in SELECTING:
            return self._selecting_runs(response)
        sweep = SWEEP_RUNS * self._probing(response, least=1).count
        descent = SWEEP_RUNS * self._descending.count
        return {
            "geometric": rules.GROWTH_TRIALS * self._screening.count,
            "linearized": sweep,
            "nonlinear": sweep + nonlinear.MAX_SWEEPS * descent,
            "pb-amd": (mirror_descent.MAX_SWEEPS + 1) * descent
            + mirror_descent.COMPARED_ITERATES * self._choosing.count,
        }[self.method]

    def first_compared(self) -> tuple[Paths, Noise | None]:
        return (
            (self._descending, None) if self.method in ("nonlinear", "pb-amd") else super().first_compared()
        )

    @property
    def _descending(self) -> Paths:
        count = self.options.paths or self.response.usual_paths * (4 if self.method == "pb-amd" else 2)
        return Use.DESCENDING.paths(self.seed, count + count % 2 * (self.method == "nonlinear"))

    @property
    def _choosing(self) -> Paths:
        return Use.SCREENING.paths(self.seed, 2 * self._descending.count)

    def _schedule(self) -> Noise:
        method, response, spending = self.method, self.response, self.spending
        if method == "uniform":
            return spending.uniform
        if method == "learning-rate":
            return spending.noise(response.rates())
        if method == "decay":
            return rules.decay(response, spending)
        if method == "geometric":
            return rules.geometric(response, spending, self._screening)
        if method == "pb-amd":
            fresh = self.options.fresh_paths
            return mirror_descent.mirror_descent(response, spending, self._descending, fresh, self._choosing)
        measured = response.propagation(spending.uniform, self._probing(response, least=1))
        sensitivities = measured.sensitivities.mean(0)
        if method == "linearized":
            return square_root_noise(sensitivities, spending)
        return nonlinear.nonlinear(response, spending, sensitivities, self._descending)

    def _select(self) -> Candidate:
        response, uniform = self.response, self.spending.uniform
        if response.evidence == "exact":
            best = replace(self, method="linearized").choose()
            if best.gain and best.gain.estimate > EXACT_GAIN:
                return best
            return Candidate(uniform).chosen("Uniform is as good here: it is the exact optimum.")
        self.on_stage("fitting plans")
        prior = self._prior(response)
        correlated = [self._correlator.fit(prior)] if self._correlator else []
        offered = self._offered(prior, response.assumed_sensitivities(), "linearized", correlated)
        if not offered:
            return Candidate(uniform).chosen("Uniform noise is kept: with bands, no step can pay the floor.")
        choice = choose_by_closed_form(uniform, offered, self.advise, self._may_decline)
        choice = with_geometry(choice, self._geometry(choice.noise), self.spending.charges(choice.noise))
        if response.evidence == "optimizer-only":
            return choice
        blind = None if choice.is_plain else choice
        if not self._takes_derivative(response):
            likeliest = min(offered, key=lambda each: each.predicted)
            return self._compare(response, [] if blind else [likeliest], blind)
        measured, check = self._measure(response, "propagation")
        doubt = f" {check.verdict} So no plan relies on it." if check and not check.holds else ""
        offered = self._fitted(prior, measured, "simulated" if doubt else "linearized", correlated)
        if not (offered or choice.settings.geometry):
            verdict = "Uniform noise is kept: the run is too unstable for a schedule to be fitted to it."
            return Candidate(uniform).chosen(verdict)
        choice = self._compare(response, offered, blind)
        return choice.chosen(choice.verdict + doubt, choice.gain)

    def _fitted(
        self, prior: Array, measured: Propagation | None, name: str, correlated: list[Noise]
    ) -> list[Candidate]:
        """The schedule and the correlation that suit what was measured, beside the closed form's."""
        if measured and measured.factors is not None and self._correlator:
            refitted = self._correlator.fit_measured(measured.factors, prior, correlated[0])
            correlated = [*correlated, refitted] if refitted else correlated
        return self._offered(prior, measured.sensitivities.mean(0) if measured else None, name, correlated)

    def _offered(
        self, prior: Array, sensitivities: Array | None, name: str, correlated: list[Noise]
    ) -> list[Candidate]:
        """The correlated noise and, for "auto", the square-root rule on `sensitivities` under this name."""
        named = [("correlated", noise) for noise in correlated]
        if self.method == "auto" and sensitivities is not None:
            named.insert(0, (name, square_root_noise(sensitivities, self.spending)))
        baseline = predicted_error(prior, self.spending.uniform)
        return [Candidate(noise, method, predicted_error(prior, noise) / baseline) for method, noise in named]
