"""`design`: from a model and a budget to a certified plan."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from noiseplan.allocate.methods import METHODS, SIMULATING, Designer
from noiseplan.allocate.response import Response
from noiseplan.allocate.robust.designer import ROBUST_METHODS, RobustDesigner, blame
from noiseplan.allocate.selection.advice import Adviser, shared_advice
from noiseplan.allocate.selection.verdicts import Choice
from noiseplan.allocate.spending import Spending
from noiseplan.errors import NoiseplanError
from noiseplan.models import cautions, linear
from noiseplan.models.problem import EXACT_FLOOR, Problem, problem_of
from noiseplan.options import Options
from noiseplan.privacy import checks
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter, meter

if TYPE_CHECKING:
    from noiseplan.models.federated import Federated
    from noiseplan.models.recipe import Recipe
    from noiseplan.simulate.simulation import Simulation

    DesignModel = Recipe | linear.Linear | Federated

OBJECTIVES = ("loss", "tracking")
MAX_MODELS = 100


def design(
    model: DesignModel | Sequence[DesignModel],
    budget: Budget,
    method: str = "auto",
    objective: str = "loss",
    floor: float | None = None,
    seed: int = 0,
    *,
    options: Options | None = None,
    progress: bool = False,
) -> Plan:
    """A certified plan that spends `budget` on training like `model`. It reads public data only.

    `objective` is held-out "loss", or "tracking" of the noiseless run. `floor` is the least charge of a
    step. `seed` repeats the design, and never enters training. `plan.notes.verdict` says whether the plan
    is known to help, if trained at `plan.lr_scale` times the rate. It repeats any warning: of a learning
    rate that collapses, or of so much noise that nothing will be learned.

    >>> design(linear.Linear([0, 1 / 3]), Budget(rho=1)).charges.round(6).tolist()
    [0.25, 0.75]

    For a list of models, the plan has the least worst ratio to each model's own optimum. It is certified
    for the first model's sampling.

    >>> design([linear.Linear([0, 1 / 3]), linear.Linear([0, 1])], Budget(rho=1)).charges.round(6).tolist()
    [0.375, 0.625]
    """
    request = _Request(budget, method, objective, floor, seed, Options() if options is None else options)
    with meter(progress) as bar:
        problems = _problems(model) if isinstance(model, list | tuple) else [problem_of(model)]
        early = _warned([problem.training_refusal() for problem in problems])  # Before any long work.
        early += _warned([cautions.collapsed_rate(problem) for problem in problems])
        found = _design_robust(problems, request, bar) if problems[1:] else _design(problems[0], request, bar)
    late = _warned([cautions.drowned_signal(problem, found.choice.noise) for problem in problems])
    return request.plan(problems[0], found, [*early, *late])


class _Found(NamedTuple):
    choice: Choice
    spending: Spending
    evidence: Any
    loss_reduction: Any


def _warned(findings: list[str | None]) -> list[str]:
    """Warns the caller of `design` of the first model's finding, and returns it for the verdict."""
    for number, finding in enumerate(findings, 1):
        if finding:
            message = f"Model {number} of the list: {finding}" if findings[1:] else finding
            warnings.warn(message, stacklevel=3)
            return [f"Warning: {message}"]
    return []


def _how_to_scale(problem: Problem, scale: float) -> list[str]:
    runner = "PlanStrategy" if problem.privacy_unit == "client" else "make_private"
    sentence = f"Train at {scale:g} times the learning rate: {runner}(..., scale_lr=True) does that."
    return [sentence] if scale != 1 else []


def _design(problem: Problem, request: _Request, bar: Meter) -> _Found:
    method, spending = request.method, request.spending(problem)
    if problem.simulate is None or method not in SIMULATING:
        model, reduction = problem.unsimulated, problem.loss_reduction()
        choice = request.designer(problem, model, spending, bar).choose(method)
        is_unfounded = method == "uniform" and model.evidence != "exact"
        return _Found(choice, spending, "none" if is_unfounded else model.evidence, reduction)

    with problem.simulate(request.objective, request.seed, request.options, bar.advance) as simulation:
        designer = request.designer(problem, simulation, spending, bar)
        runs = designer.most_runs(method)
        if bar.shown:
            bar.expect(runs, runs * simulation.seconds_a_run() / simulation.team.size)
        simulation.check_convergence(designer.first_compared(method))
        choice = simulation.team.broadcast(designer.choose(method))
        reduction = "mean" if simulation.training.gradients.loss_is_mean else "sum"
    return _Found(choice, spending, simulation.evidence, reduction)


def _design_robust(problems: list[Problem], request: _Request, bar: Meter) -> _Found:
    first, method = problems[0], request.method
    spending, most_bands = request.shared_spending(problems)
    reduction = _shared("loss reduction", [problem.loss_reduction() for problem in problems])
    with ExitStack() as stack:
        simulations = {} if method == "uniform" else _simulations(problems, request, bar, stack)
        models = [simulations.get(index, problem.unsimulated) for index, problem in enumerate(problems)]
        settings = request.options, request.objective, int(request.seed), most_bands, bar.stage
        designer = RobustDesigner(models, spending, *settings, request.adviser(problems, spending))
        if bar.shown and simulations:
            work = [(designer.most_runs(one, method), one) for one in simulations.values()]
            seconds = sum(runs * one.seconds_a_run() / one.team.size for runs, one in work)
            bar.expect(sum(runs for runs, _ in work), seconds)
        for index, simulation in simulations.items():
            with blame(index):
                simulation.check_convergence(designer.screening)
        choice = designer.choose(method)
        if simulations:
            choice = simulations[min(simulations)].team.broadcast(choice)
    if any(problem.sampling != first.sampling for problem in problems):
        scope = f"The models differ in sampling: the certificate is only for the first's, {first.sampling}."
        choice = replace(choice, verdict=f"{choice.verdict} {scope}")
    weakest = min((model.evidence for model in models), key=("optimizer-only", "public-data", "exact").index)
    is_unfounded = method == "uniform" and weakest != "exact"
    return _Found(choice, spending, "none" if is_unfounded else weakest, reduction)


def _problems(models: Sequence[Any]) -> list[Problem]:
    if not 0 < len(models) <= MAX_MODELS:
        raise NoiseplanError(f"A list needs from 1 to {MAX_MODELS} models, and this has {len(models):,}.")
    problems = []
    for index, model in enumerate(models):
        with blame(index):
            problems.append(problem_of(model))
    for name in ("steps", "clip", "smooth_clip", "privacy_unit"):
        _shared(name, [getattr(problem, name) for problem in problems])
    return problems


def _shared(name: str, values: list[Any]) -> Any:
    for number, value in enumerate(values, 1):
        if value != values[0]:
            raise NoiseplanError(
                f"The models of one plan must agree on {name}: model 1 has {values[0]!r}, and model {number} "
                f"has {value!r}. Make them equal, or design a plan for each."
            )
    return values[0]


def _simulations(
    problems: list[Problem], request: _Request, bar: Meter, stack: ExitStack
) -> dict[int, Simulation]:
    """Opens the models that have public data, by their places in the list."""
    openers = {index: problem.simulate for index, problem in enumerate(problems) if problem.simulate}
    # Each keeps its records, in a quarter of its memory, but only one runs at a time.
    options = replace(request.options, memory=max(1, 4 * request.options.memory // (len(openers) + 3)))
    simulations = {}
    for index, simulate in openers.items():
        with blame(index):
            simulation = simulate(request.objective, request.seed, options, bar.advance)
            simulations[index] = stack.enter_context(simulation)
    return simulations


@dataclass(frozen=True)
class _Request:
    budget: Budget
    method: str
    objective: str
    floor: float | None
    seed: int
    options: Options

    def __post_init__(self) -> None:
        for name, known in (("method", METHODS), ("objective", OBJECTIVES)):
            if getattr(self, name) not in known:
                raise NoiseplanError(
                    f"There is no {name} {getattr(self, name)!r}. Choose from: {', '.join(known)}."
                )
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise NoiseplanError(f"seed must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")
        if not isinstance(self.options, Options):
            raise NoiseplanError(f"options must be a noiseplan.Options, not {self.options!r}.")
        if (self.options.bands or 1) > 1 and self.method not in ("auto", "correlated"):
            raise NoiseplanError(
                f'The method {self.method!r} adds independent noise. For bands, use "correlated".'
            )

    def spending(self, problem: Problem) -> Spending:
        """The budget for this run, with everything that can be refused before a simulation checked."""
        sampling, steps, most_bands = problem.sampling, problem.steps, problem.most_bands(self.options)
        floor = 0.0 if self.floor is None else checks.positive("floor", self.floor, or_zero=True)
        spending = Spending(sampling, self.budget, steps, floor)
        uniform_charge = spending.charges(spending.uniform)[0]
        bands = self._least_bands
        sampling.period(bands)
        if self.method == "correlated" and bands < 2:
            raise NoiseplanError('Correlated noise has at least 2 bands. For one, use method "linearized".')
        if bands > steps:
            raise NoiseplanError(f"{bands} bands need a run of at least as many steps, and this has {steps}.")
        if bands > most_bands:
            raise NoiseplanError(
                f"{bands} bands do not fit in noise_memory={self.options.noise_memory:,} bytes, which holds "
                f"{most_bands}. Raise Options(noise_memory=), or use fewer bands."
            )
        if bands > 1:
            _ = spending.revised(floor, bands).uniform  # These bands may leave too little for the floor.
        # No step may get infinite noise.
        share = problem.default_floor if self.floor is None else EXACT_FLOOR
        return spending.revised(floor or share * uniform_charge, bands=1)

    def shared_spending(self, problems: list[Problem]) -> tuple[Spending, int]:
        """The first model's budget, and the most bands that every model allows."""
        if self.method not in ROBUST_METHODS:
            raise NoiseplanError(
                f"The method {self.method!r} follows one model's optimizer or paths. For a list of models, "
                f"choose from: {', '.join(ROBUST_METHODS)}."
            )
        for index, problem in enumerate(problems):
            with blame(index):
                problem.sampling.period(self._least_bands)
        largest = max(problems, key=lambda problem: problem.trained_bytes)
        # The largest model fills the noise memory first. Only if all are Linear is its floor a Linear's.
        spending = self.spending(replace(largest, sampling=problems[0].sampling))
        most = min(
            min(problem.most_bands(self.options), problem.sampling.max_separation) for problem in problems
        )
        return spending, most

    @property
    def _least_bands(self) -> int:
        return self.options.bands or (2 if self.method == "correlated" else 1)

    def designer(self, problem: Problem, model: Response, spending: Spending, bar: Meter) -> Designer:
        settings = self.options, self.objective, int(self.seed), problem.most_bands(self.options), bar.stage
        return Designer(model, spending, *settings, self.adviser([problem], spending))

    def adviser(self, problems: list[Problem], spending: Spending) -> Adviser:
        drifts = [drift for problem in problems if (drift := problem.drift)]
        uniform, tracking = spending.uniform, self.objective == "tracking"
        return lambda noise: shared_advice([drift.advice(uniform, noise, tracking) for drift in drifts])

    def plan(self, problem: Problem, found: _Found, warned: list[str]) -> Plan:
        choice, spending, evidence, reduction = found
        noise = choice.noise
        notes = DesignNotes(
            method=choice.method,
            requested=self.method,
            objective=self.objective,
            floor=spending.floor,
            seed=int(self.seed),
            evidence=evidence,
            verdict=" ".join([choice.verdict, *_how_to_scale(problem, noise.lr_scale), *warned]),
            gain=choice.gain,
        )
        return Plan(
            noise.multipliers,
            sampling=spending.sampling,
            budget=self.budget,
            notes=notes,
            correlation=noise.correlation,
            lr_scale=noise.lr_scale,
            clip=problem.clip,
            smooth_clip=problem.smooth_clip,
            loss_reduction=reduction,
            privacy_unit=problem.privacy_unit,
        )
