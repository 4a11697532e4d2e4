"""What a certificate takes for granted, in words."""

from collections import defaultdict
from collections.abc import Sequence

from noiseplan.privacy.runs import Run

OMITTED_TUNING = (
    "The plan's learning rate was tuned on the private data, and its file, from an earlier release, does not "
    "say what the trials cost. `noiseplan show` on the tuning's folder gives the total."
)


def assumptions(runs: Sequence[Run], adjacency: str, selection_rho: float) -> tuple[str, ...]:
    unit = runs[0].privacy_unit
    batch, step = ("cohort", "round") if unit == "client" else ("batch", "step")
    draws = [run.sampling.assumption(run.bands, unit, batch, step) for run in runs]
    selection = f"No {'other' if runs[1:] else 'earlier'} choice, such as tuning, read the private data."
    if selection_rho:
        selection = (
            f"Earlier choices that read the private data were {selection_rho:g}-zCDP in all, "
            f"under {adjacency} adjacency."
        )
        if any(run.sampling.is_amplified for run in runs):
            selection += " They did not choose the multipliers, the bands or the sampling."
    if any(run.omitted_runs for run in runs):
        selection = f"{OMITTED_TUNING} {selection if selection_rho else ''}".strip()
    carried = sum(bool(run.label) for run in runs)
    once = "The plan is run once."
    if len(runs) - carried > 1:
        once = "Each plan is run once for each time that it is listed."
    if carried:
        once += f" A plan carries {carried:,} of the runs: its tuning, standardising or repeated steps."
    if repeated := sum(run.repeated_steps for run in runs):
        once += f" It includes {repeated:,} repeated {step}s. No result decided which were repeated."
    return (
        *(_of_several(runs, draws, adjacency) if runs[1:] else draws),
        *_CONTRIBUTIONS[unit],
        "The noise is ideal Gaussian, fresh and secret; floating-point arithmetic is not modelled.",
        f"Only the noisy sums, and what is computed from them, are released. {once}",
        f"The {batch} size, the stated number of {unit}s and the design data are public.",
        selection,
    )


def _of_several(runs: Sequence[Run], draws: list[str], adjacency: str) -> list[str]:
    unit, numbers = runs[0].privacy_unit, defaultdict(list)
    for number, draw in enumerate(draws, 1):
        numbers[draw].append(str(number))
    stated = [f"Run{'s' * (len(each) > 1)} {', '.join(each)}: {draw}" for draw, each in numbers.items()]
    stated.append(
        "Each run draws its own samples and noise. A run's model and hyperparameters may depend on the "
        "results of others. The list of plans, with their multipliers, bands and sampling, does not."
    )
    if len({getattr(run.sampling, "records", None) for run in runs} - {None}) > 1:
        stated.append(
            f"The runs state different numbers of {unit}s. A {unit} is charged for all of them, and whether "
            f"it is in a run's data depends on no other {unit}."
        )
        if not all(run.sampling.is_amplified for run in runs):
            stated[-1] += (
                f" Unless that run samples in secret, it does not depend on the {unit}'s own data either."
            )
    for other in {run.adjacency for run in runs} - {adjacency}:
        stated.append(f"The runs that were certified under {other} adjacency are converted to {adjacency}.")
    return stated


_CONTRIBUTIONS = {
    "record": (
        "A record's gradient depends on no other record of its batch, and is clipped before it is summed.",
    ),
    "user": (
        "The unit of privacy is a user with all of their records. Each user has one id.",
        "A user's gradient, and which of their records it reads, depend on no other user. It is clipped as "
        "one before it is summed.",
    ),
    "client": (
        "The unit of privacy is a client with all of its records. Each client has one identity.",
        "The server is trusted: it sees who takes part and each update, and clips it before it is summed.",
        "A client's update depends on no other client's data, except through the released models.",
    ),
}
