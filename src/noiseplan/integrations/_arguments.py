"""Checks of the arguments that every integration takes."""

from numbers import Integral

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan

NOISE_MEMORY = 2**30


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise NoiseplanError(
            f"Expected a Plan, not {type(plan).__name__}. Pass the result of design(...) or Plan.load(path)."
        )


def check_unit(plan: Plan, unit: str) -> None:
    if plan.privacy_unit != unit:
        raise NoiseplanError(
            f"This plan protects each {plan.privacy_unit}, and this training clips each {unit}. "
            f"Design the plan from a {'Recipe' if unit == 'record' else 'Federated'}."
        )


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise NoiseplanError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_noise_memory(plan: Plan, vector_bytes: int, noise_memory: int) -> None:
    check_count("noise_memory", noise_memory, 0)
    needed = (plan.bands - 1) * vector_bytes
    if needed > noise_memory:
        raise NoiseplanError(
            f"This plan's {plan.bands} bands need {needed:,} bytes of noise history, and noise_memory is "
            f"{noise_memory:,}. Raise noise_memory, or design a plan with at most "
            f"{noise_memory // vector_bytes + 1} bands."
        )
