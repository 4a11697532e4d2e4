"""What a certificate takes for granted, in words."""

from typing import Literal

from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson, Sampling

PrivacyUnit = Literal["record", "client"]


def assumptions(sampling: Sampling, bands: int, selection_rho: float, unit: PrivacyUnit) -> tuple[str, ...]:
    batch, step = ("batch", "step") if unit == "record" else ("cohort", "round")
    if isinstance(sampling, AnyBatches):
        batches = "Batches" if unit == "record" else "Cohorts"
        drawing = f"{batches} are chosen without looking at the data, and hold a {unit} at most once."
    elif isinstance(sampling, FixedOrder):
        period = f"{sampling.max_bands:,} {step}s"
        drawing = f"The order is fixed without looking at the data, and repeats every {period}."
    elif bands == 1:
        drawing = (
            f"Each {unit} joins each {batch} independently and in secret, "
            f"with probability {sampling.rate:.6g}."
        )
    else:
        drawing = (
            f"Each {unit} is put independently in one of {bands:,} groups. {step.title()}s visit the groups "
            f"in turn, and take each {unit} of the group independently and in secret, "
            f"with probability {bands * sampling.rate:.6g}."
        )
    selection = "No earlier choice, such as tuning, read the private data."
    if selection_rho:
        selection = (
            f"Earlier choices that read the private data were {selection_rho:g}-zCDP in all, "
            f"under {sampling.adjacency} adjacency."
        )
        if isinstance(sampling, Poisson):
            selection += " They did not choose the multipliers, the bands or the sampling."
    return (
        drawing,
        *_CONTRIBUTIONS[unit],
        "The noise is ideal Gaussian, fresh and secret; floating-point arithmetic is not modelled.",
        "Only the noisy sums, and what is computed from them, are released. The plan is run once.",
        f"The {batch} size, the stated number of {unit}s and the design data are public.",
        selection,
    )


_CONTRIBUTIONS = {
    "record": (
        "A record's gradient depends on no other record of its batch, and is clipped before it is summed.",
    ),
    "client": (
        "The unit of privacy is a client with all of its records. Each client has one identity.",
        "The server is trusted: it sees who takes part and each update, and clips it before it is summed.",
        "A client's update depends on no other client's data, except through the released models.",
    ),
}
