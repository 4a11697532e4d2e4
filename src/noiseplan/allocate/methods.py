"""The design methods by name: what each measures, and on which paths."""

from dataclasses import replace

from noiseplan.allocate.base import CONFIRMING_DRAWS, SELECTING, SWEEP_RUNS, BaseDesigner
from noiseplan.allocate.linearity import WINDOWS
from noiseplan.allocate.response import Candidate, Noise, Paths, Propagation, Response, Use
from noiseplan.allocate.schedules import mirror_descent, nonlinear, rules
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.selection.advice import advised
from noiseplan.allocate.selection.brief import SCREENING_RUNS
from noiseplan.allocate.selection.choosing import RATE_TRIALS, choose_by_closed_form, with_geometry
from noiseplan.allocate.selection.proposals import Proposal, propose
from noiseplan.allocate.selection.verdicts import EXACT_GAIN, NOT_SIMULATED, Choice, describe, paired_gain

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

    def choose(self) -> Choice:
        method, evidence = self.method, self.response.evidence
        if method in SELECTING:
            return self._select()
        self.on_stage(method)
        noise = self._schedule()
        if evidence == "exact":
            gain = paired_gain(self.response, Candidate(self.spending.uniform), Candidate(noise), Paths(0, 1))
            verdict = f"Exactly, the {describe(gain)}." if gain else "Noise causes no error here."
            return Choice(noise, method, verdict, gain)
        if method == "uniform":
            return Choice(noise, method, "The same noise at every step, as asked.")
        verdict = f'The {method} schedule, as asked. Only "auto" tests a plan against uniform noise.'
        if evidence == "optimizer-only":
            verdict = f"{verdict} {NOT_SIMULATED}"
        elif method in FITTED_TO_RUNS:
            return Choice(noise, method, verdict)
        return advised(Choice(noise, method, verdict), self.advise(noise))

    def most_runs(self, response: Response) -> float:
        sweep, pair = SWEEP_RUNS * self._probing(response, least=1).count, self._screening.count
        if self._is_brief:
            probes = 0 if self._correlator else self._probing(response).count
            return probes * (SWEEP_RUNS + WINDOWS + 1) + SCREENING_RUNS + 3 * CONFIRMING_DRAWS
        if self.method in SELECTING:
            shaping = 3 if self.whitenable else 0
            return sweep + pair * (WINDOWS + 1 + RATE_TRIALS + 7 + shaping + 3 * CONFIRMING_DRAWS)
        descent = SWEEP_RUNS * self._descending.count
        return {
            "geometric": rules.GROWTH_TRIALS * pair,
            "linearized": sweep,
            "nonlinear": sweep + nonlinear.MAX_SWEEPS * descent,
            "pb-amd": (mirror_descent.MAX_SWEEPS + 1) * descent
            + mirror_descent.COMPARED_ITERATES * self._choosing.count,
        }[self.method]

    def first_compared(self) -> Paths:
        return self._descending if self.method in ("nonlinear", "pb-amd") else self._screening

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
        gains = response.propagation(spending.uniform, self._probing(response, least=1)).gains.mean(0)
        if method == "linearized":
            return square_root_noise(gains, spending)
        return nonlinear.nonlinear(response, spending, gains, self._descending)

    def _select(self) -> Choice:
        response, uniform = self.response, self.spending.uniform
        if response.evidence == "exact":
            best = replace(self, method="linearized").choose()
            if best.gain and best.gain.estimate > EXACT_GAIN:
                return best
            return Choice(uniform, "uniform", "Uniform is as good here: it is the exact optimum.")
        is_assumed = self._is_brief and self._correlator  # Beside bands, measuring seldom repays its 18 runs.
        measured, check = (
            (self._assumed(response), None) if is_assumed else self._measure(response, "propagation")
        )
        doubt = f" {check.verdict} So no plan relies on it." if check and not check.holds else ""
        self.on_stage("fitting plans")
        schedule = ("simulated" if doubt else "linearized") if self.method == "auto" else None
        proposals = propose(self._prior(response), measured, self.spending, self._correlator, schedule)
        if not proposals and (geometry := self._geometry(uniform)):
            proposals = [Proposal(uniform, "uniform", 1.0).shaped(geometry)]
        if not proposals:
            verdict = "Uniform noise is kept: the run is too unstable for a schedule to be fitted to it."
            return Choice(uniform, "uniform", verdict)
        if response.evidence == "optimizer-only":
            choice = choose_by_closed_form(uniform, proposals, self.advise, self._may_decline)
            return with_geometry(choice, self._geometry(choice.noise), self.spending.charges(choice.noise))
        choice = self._compare(response, proposals, self._blind(proposals))
        return replace(choice, verdict=choice.verdict + doubt)

    def _blind(self, proposals: list[Proposal]) -> Proposal | None:
        """The plan that this design would choose if it could simulate nothing. None for plain noise."""
        uniform, prior = self.spending.uniform, self._prior(self.response)
        gains = Propagation(self.response.assumed_gains()[None])
        timed = propose(prior, gains, self.spending, None, "linearized" if self.method == "auto" else None)
        # The first correlated proposal was fitted to the closed form alone.
        offered = timed + [each for each in proposals if each.method == "correlated"][:1]
        choice = choose_by_closed_form(uniform, offered, self.advise, self._may_decline)
        plain = Proposal(uniform, "uniform", 1.0)
        found = next((each for each in offered if each.noise is choice.noise), plain)
        blind = found.at_rate(choice.settings.lr_scale).shaped(self._geometry(found.noise))
        return None if blind.method == "uniform" and not blind.settings.geometry else blind
