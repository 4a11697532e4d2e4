"""Plans that differ from the description in steps or batch size, and uniform noise of their length."""

from collections.abc import Mapping, Sequence

from noiseplan.descriptions.problem import Extent, Problem
from noiseplan.privacy.plan import Plan
from noiseplan.study import verdict
from noiseplan.study.rows import AS_DESIGNED, UNIFORM, Row

NOTES = (
    "Each plan ran with its own steps and batch size, and the optimizer's schedule stretched to its length. "
    "All spend one budget, though not the same compute, and the same share of each batch was simulated.",
    "A run that reads more records repeats the public ones more often, so it may overfit them where a real "
    "run would not. Survival, the propagation check and recomputed plans keep the description's steps.",
)


def extent_of(run: Plan | Problem) -> Extent:
    return Extent(run.steps, run.sampling)


def in_words(plan: Plan) -> str:
    unit = "round" if plan.privacy_unit == "client" else "step"
    return f"{plan.steps:,} {unit}{'s' * (plan.steps > 1)} of {plan.sampling.batch_size:,}"


def attribution(
    best: str, plans: Mapping[str, Plan], rivals: Mapping[Extent, str], rows: Sequence[Row]
) -> list[str]:
    """How much of the winner's gain is owed to its noise. `rivals` names uniform noise at other extents."""
    if (rival := rivals.get(extent_of(plans[best]))) is None:
        return []
    lengths = f"It takes {in_words(plans[best])}, and the baseline {in_words(plans[UNIFORM])}"
    if rival == best:
        return [f"{lengths}. Both have uniform noise, so that is the source of the gain."]
    beside = [row for row in rows if (row.scenario, row.method, row.against) == (AS_DESIGNED, best, rival)]
    [row] = verdict.deciding(beside, "loss")
    doubt = ", which is unresolved" * (row.outcome == "unresolved")
    return [f"{lengths}. Against uniform noise at its own length, its {verdict.finding(row)}{doubt}."]
