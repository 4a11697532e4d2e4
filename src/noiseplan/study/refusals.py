"""Everything about a study that can be refused before any long work."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from noiseplan.arguments import checked, is_a_list, shown
from noiseplan.descriptions.problem import Problem, problem_of
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import spends_the_rest
from noiseplan.privacy.plan import Plan
from noiseplan.request import Method
from noiseplan.study.rows import AS_DESIGNED, PRIVATE, RECOMPUTED, UNIFORM

MAX_PLANS, MAX_SCENARIOS, MAX_NAME = 16, 100, 200
_RUN = ("steps", "sampling", "privacy_unit")


def is_measurable(problem: Problem) -> bool:
    return problem.simulate is not None or problem.unsimulated.evidence == "exact"


def measurable(description: Any) -> Problem:
    if isinstance(description, list | tuple):
        raise NoiseplanError(
            "A study has one model. To test a robust plan, design it first, then pass it in plans= and the "
            "other models in transfer=."
        )
    problem = problem_of(description)
    if problem.why_unmodelled:
        raise NoiseplanError(
            f"A comparison simulates training, but {problem.why_unmodelled}. Use one of those."
        )
    if not is_measurable(problem):
        raise NoiseplanError(
            "A comparison simulates training, and this model has no public data. Give it public_data (or "
            "public_clients); synthetic records will do, if they resemble the private ones."
        )
    return problem


def check_methods(methods: Any, problem: Problem, options: Options) -> list[str]:
    """Those to design, apart from uniform noise, which is always compared."""
    if not (is_a_list(methods) or isinstance(methods, Set)) or getattr(methods, "ndim", 1) != 1:
        raise NoiseplanError(f'methods must be a list of names, such as ["auto"], not {shown(methods)}.')
    methods = [checked("A finished plan goes in plans=. Each of methods", each, Method) for each in methods]
    problem.sampling.period(options.bands or (2 if "correlated" in methods else 1))
    return [method for method in dict.fromkeys(methods) if method != UNIFORM]


def check_plans(
    plans: Mapping[str, Plan], methods: list[str], problem: Problem, budget: Budget, objective: str
) -> None:
    _check_names("plans", plans, {UNIFORM, RECOMPUTED, *methods})
    if not 1 <= len(plans) + len(methods) <= MAX_PLANS:
        raise NoiseplanError(
            f"A study sets 1 to {MAX_PLANS} methods and plans beside uniform noise, and this has "
            f'{len(plans) + len(methods)}. Try methods=["auto"].'
        )
    shared = ("privacy_unit",) if problem.resized else _RUN
    parts = *shared, "clip", "clip_quantile", "smooth_clip"
    wanted = {part: getattr(problem, part) for part in parts} | {"budget": budget}
    for name, plan in plans.items():
        for part, value in wanted.items():
            if getattr(plan, part) != value and not (
                part == "budget" and spends_the_rest(plan.certificate, budget)
            ):
                raise NoiseplanError(
                    f"The plan {name!r} has {part} {getattr(plan, part)!r}, and the study has {value!r}. "
                    "Plans are compared on one certificate: design it again for this model and budget."
                )
        _check_extent(name, plan, problem, objective)


def _check_extent(name: str, plan: Plan, problem: Problem, objective: str) -> None:
    theirs, ours = (each.sampling.as_json() | {"batch_size": None} for each in (plan, problem))
    if theirs != ours:
        raise NoiseplanError(
            f"The plan {name!r} has sampling {plan.sampling!r}, and the study has {problem.sampling!r}. "
            "Plans are compared on one certificate, so only the batch size may differ: design it again."
        )
    if objective == "tracking" and (plan.steps, plan.sampling) != (problem.steps, problem.sampling):
        raise NoiseplanError(
            f"The plan {name!r} has other steps or batches than the study, so it tracks another noiseless "
            'run. Compare them with objective="loss".'
        )


def check_transfer(transfer: Mapping[str, Any], problem: Problem) -> None:
    _check_names("transfer", transfer, {AS_DESIGNED, PRIVATE})
    if len(transfer) > MAX_SCENARIOS:
        raise NoiseplanError(f"transfer may have up to {MAX_SCENARIOS} models, and has {len(transfer):,}.")
    for name, description in transfer.items():
        try:
            other = measurable(description)
        except NoiseplanError as error:
            raise NoiseplanError(f"In the transfer model {name!r}: {error}") from error
        for part in _RUN:
            if getattr(other, part) != getattr(problem, part):
                raise NoiseplanError(
                    f"The transfer model {name!r} has {part} {getattr(other, part)!r}, and the plans are "
                    f"certified for {getattr(problem, part)!r}. Keep those alike, or study it on its own."
                )
        if (other.simulate is None) != (problem.simulate is None):
            raise NoiseplanError(
                f"The transfer model {name!r} must be a Linear if, and only if, the model is."
            )


def on_private(description: Any, private_data: Any) -> Any:
    """The description with private records in the place of its public ones."""
    field = next((name for name in ("public_data", "public_clients") if hasattr(description, name)), None)
    if field is None:
        raise NoiseplanError("A Linear model has no records. Leave private_data out.")
    try:
        return replace(description, **{field: private_data})
    except NoiseplanError as error:
        raise NoiseplanError(f"private_data must have the form of {field}. {error}") from error


def name_is_taken(name: str, argument: str) -> NoiseplanError:
    return NoiseplanError(f"The name {name!r} in {argument} is the study's own. Choose another.")


def _check_names(argument: str, named: Mapping[str, Any], taken: set[str]) -> None:
    for name in named:
        if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
            raise NoiseplanError(
                f"A name in {argument} must be one line of 1 to {MAX_NAME} characters, not {name!r:.60}."
            )
        if name in taken:
            raise name_is_taken(name, argument)
