"""Checks that every integration makes of its arguments."""

import warnings

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan

NOISE_MEMORY = 2**30


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise NoiseplanError(
            f"Expected a Plan, not {type(plan).__name__}. Pass the result of design(...) or Plan.load(path)."
        )


def check_unit(planned: str, unit: str) -> None:
    if planned == unit:
        return
    source = {"record": "Recipe", "user": 'Recipe with privacy_unit="user"', "client": "Federated"}[unit]
    remedy = f"Design the plan from a {source}."
    if (planned, unit) == ("user", "record"):
        remedy = "Say whose each record is: pass Units(dataset, ids, max_records=) as the dataset."
    raise NoiseplanError(f"This plan protects each {planned}, and this training clips each {unit}. {remedy}")


def warn_of_geometry(plan: Plan) -> None:
    """For training that applies none. Each step then gives its whole clip to the gradient."""
    if plan.geometry:
        warnings.warn(
            "Only make_private and PlanStrategy apply a plan's geometry, so this run goes without it. The "
            "certificate and lr_scale hold. To silence this, design with Options(geometry=False).",
            stacklevel=4,
        )


def check_unspent(plan: Plan, steps_taken: int, steps: str = "steps") -> None:
    if steps_taken >= plan.steps:
        raise NoiseplanError(
            f"All {plan.steps} {steps} of the plan are taken, and the budget is spent. To train for longer, "
            f"design a plan with more {steps}."
        )


def check_noise_memory(plan: Plan, vector_bytes: int, noise_memory: int) -> None:
    needed = plan.correlation.memory * vector_bytes
    if needed > noise_memory:
        raise NoiseplanError(
            f"This plan's {plan.bands} bands need {needed:,} bytes of noise history, and noise_memory is "
            f"{noise_memory:,}. Raise noise_memory, or design a plan with at most "
            f"{noise_memory // vector_bytes + 1} bands."
        )
