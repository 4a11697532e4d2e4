"""`design`: from a description of training and a budget to a certified plan."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from noiseplan.advice import cautions
from noiseplan.advice.learning_rate import advise_rate, scale_instruction
from noiseplan.allocate.base import BaseDesigner
from noiseplan.allocate.methods import FORWARD_ONLY, SIMULATING, Designer
from noiseplan.allocate.response import Candidate, Noise, Response
from noiseplan.allocate.robust.designer import RobustDesigner, blame
from noiseplan.allocate.selection.advice import Advice, shared_advice
from noiseplan.arguments import NonNegative, validated
from noiseplan.descriptions.problem import Problem
from noiseplan.errors import NoDerivativeError, TooLargeError
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter, meter
from noiseplan.request import Method, Objective, Request, Seed, agreed, problems_of
from noiseplan.threads import one_thread

if TYPE_CHECKING:
    from noiseplan.descriptions.federated import Federated
    from noiseplan.descriptions.linear import Linear
    from noiseplan.descriptions.recipe import Recipe
    from noiseplan.simulate.simulation import Simulation

    Description = Recipe | Linear | Federated


@validated("model", "budget")
def design(
    model: Description | Sequence[Description],
    budget: Budget,
    method: Method = "auto",
    objective: Objective = "loss",
    floor: NonNegative | None = None,
    seed: Seed = 0,
    *,
    options: Options | None = None,
    progress: bool = False,
) -> Plan:
    """A certified plan that spends `budget` on training like `model`. It reads public data only.

    `plan.notes.verdict` says whether the plan is known to help, if trained at `plan.lr_scale` times the
    rate. It repeats any warning, such as of so much noise that nothing will be learned.
    If you have no tuned rate, train at `plan.learning_rate`.

    >>> from noiseplan import Linear
    >>> design(Linear([0, 1 / 3]), Budget(rho=1)).charges.round(6).tolist()
    [0.25, 0.75]
    >>> design([Linear([0, 1 / 3]), Linear([0, 1])], Budget(rho=1)).charges.round(6).tolist()
    [0.375, 0.625]

    Args:
        model: A `Recipe`, `Federated` or `Linear`, left untouched. For a list of them, the plan has the
            least worst ratio to each one's own optimum, and is certified for the first one's sampling.
        budget: What the whole run may spend.
        method: "auto" picks the timing, correlation and geometry that help. docs/method.md has the others.
        objective: Held-out "loss", or "tracking" of the noiseless run.
        floor: The least charge of a step.
        seed: Repeats the design. It never enters training.
        options: Limits on work and memory.
        progress: Shows the estimated cost and a bar on stderr.

    Raises:
        NoiseplanError: An argument is wrong, the budget cannot pay for the floor, or the run diverges.
    """
    request = Request(budget, method, objective, floor, seed, Options() if options is None else options)
    with meter(progress) as bar, ExitStack() as stack, ExitStack() as preparing:
        problems = problems_of(model)
        preparing.enter_context(one_thread(all(problem.is_small for problem in problems)))
        request, kept = request.for_optimizers(problems)
        # Before any long work, the cheaper first.
        warned = _warned([cautions.collapsed_rate(problem) for problem in problems])
        warned = _warned([problem.training_refusal() for problem in problems]) + warned
        spending = request.spending(problems)
        whitenable = request.whitenable(problems)
        simulations, unsimulated = _simulations(problems, request, bar, stack)
        warned += _warned(unsimulated)
        sources = [simulations.get(index, problem) for index, problem in enumerate(problems)]
        reduction = agreed("loss reduction", [source.loss_reduction() for source in sources])
        responses = [simulations.get(index, problem.unsimulated) for index, problem in enumerate(problems)]

        def advise(noise: Noise) -> Advice:
            drifts, tracking = [each.drift for each in problems if each.drift], objective == "tracking"
            return shared_advice([drift.advice(spending.uniform, noise, tracking) for drift in drifts])

        asked = request.method, objective, request.seed, request.options, request.most_bands(problems)
        designer = (RobustDesigner if problems[1:] else Designer)(
            responses, spending, *asked, bar.stage, advise, whitenable, problems[0].geometry_rule
        )
        is_small = all(each.resources.is_small for each in simulations.values())
        preparing.close()
        stack.enter_context(one_thread(is_small and all(each.evidence != "exact" for each in responses)))
        choice = _choose(designer, simulations, bar)
    warned += _warned([cautions.drowned_signal(problem, choice.noise) for problem in problems])
    advice = advise_rate(problems, choice.noise, choice.settings.lr_scale)
    warned = warned or _warned([advice.warning])  # No rate mends what the others warn of.
    notes = DesignNotes(
        method=choice.method,
        requested=method,
        objective=objective,
        floor=spending.least_charge,
        seed=request.seed,
        evidence=_evidence(responses, request.method),
        verdict=" ".join(
            [kept or choice.verdict, *_instructions(problems, budget, choice), *advice.remarks, *warned]
        ),
        gain=choice.gain,
    )
    return Plan(
        choice.noise.multipliers,
        sampling=spending.sampling,
        budget=budget,
        notes=notes,
        correlation=choice.noise.correlation,
        lr_scale=choice.settings.lr_scale,
        learning_rate=advice.rate,
        layer_rates=advice.layers,
        geometry=choice.settings.geometry,
        clip=problems[0].clip,
        clip_quantile=problems[0].clip_quantile,
        smooth_clip=problems[0].smooth_clip,
        loss_reduction=reduction,
        privacy_unit=problems[0].privacy_unit,
    )


def _simulations(
    problems: list[Problem], request: Request, bar: Meter, stack: ExitStack
) -> tuple[dict[int, Simulation], list[str | None]]:
    """Opens the problems that have public data, by their places in the list, and says which are too large."""
    if request.method not in SIMULATING:
        return {}, []
    openers = {index: problem.simulate for index, problem in enumerate(problems) if problem.simulate}
    # Each keeps its records, in a quarter of its memory, but only one runs at a time.
    options = replace(request.options, memory=max(1, 4 * request.options.memory // (len(openers) + 3)))
    simulations, left_out = {}, dict.fromkeys(range(len(problems)))
    for index, simulate in openers.items():
        with blame(index, problems), ExitStack() as trial:
            try:
                opened = trial.enter_context(simulate(request.objective, request.seed, options, bar.advance))
                may_do_without = request.may_simulate_less or opened.resources.missing_derivative
                if not (may_do_without and request.method in FORWARD_ONLY):
                    opened.resources.check_sweep()
            except TooLargeError as error:
                if not (request.may_simulate_less or isinstance(error, NoDerivativeError)):
                    raise
                left_out[index] = f"Nothing was simulated, and the optimizer's closed form stands in. {error}"
            else:
                simulations[index] = opened
                stack.enter_context(trial.pop_all())
    return simulations, list(left_out.values())


def _choose(designer: BaseDesigner, simulations: dict[int, Simulation], bar: Meter) -> Candidate:
    """The same choice in every process."""
    if not simulations:
        return designer.choose()
    bar.expect([(designer.most_runs(each), each.seconds_a_run) for each in simulations.values()])
    for index, simulation in simulations.items():
        with blame(index, designer.responses):
            simulation.check_convergence(*designer.first_compared())
    return simulations[min(simulations)].team.broadcast(designer.choose())


def _evidence(responses: Sequence[Response], method: str) -> Any:
    weakest = min((each.evidence for each in responses), key=("optimizer-only", "public-data", "exact").index)
    return "none" if method == "uniform" and weakest != "exact" else weakest


def _instructions(problems: list[Problem], budget: Budget, choice: Candidate) -> list[str]:
    """What whoever runs the plan must know."""
    sampling, scale, found = problems[0].sampling, choice.settings.lr_scale, []
    if any(problem.sampling != sampling for problem in problems):
        found.append(f"The models differ in sampling: the certificate is only for the first's, {sampling}.")
    if problems[0].privacy_unit == "user" and problems[0].simulate:
        found.append("Each public record stood in for one user, so the gain may differ for larger users.")
    if budget.spent:
        found.append(
            f"It was designed for {budget}. Its certificate is for this run: compose gives the total."
        )
    if scale != 1:
        found.append(scale_instruction(scale, problems[0].privacy_unit))
    return found


def _warned(findings: list[str | None]) -> list[str]:
    """Warns the caller of `design` of the first problem's finding, and returns it for the verdict."""
    for number, finding in enumerate(findings, 1):
        if finding:
            message = f"Model {number} of the list: {finding}" if findings[1:] else finding
            warnings.warn(message, stacklevel=4)
            return [f"Warning: {message}"]
    return []
