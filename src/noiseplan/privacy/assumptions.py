"""What a certificate takes for granted, in words."""

from typing import Literal

from noiseplan.privacy.sampling import Sampling

PrivacyUnit = Literal["record", "client"]


def assumptions(
    sampling: Sampling, separation: int, selection_rho: float, unit: PrivacyUnit
) -> tuple[str, ...]:
    batch, step = ("batch", "step") if unit == "record" else ("cohort", "round")
    selection = "No earlier choice, such as tuning, read the private data."
    if selection_rho:
        selection = (
            f"Earlier choices that read the private data were {selection_rho:g}-zCDP in all, "
            f"under {sampling.adjacency} adjacency."
        )
        if sampling.is_amplified:
            selection += " They did not choose the multipliers, the bands or the sampling."
    return (
        sampling.assumption(separation, unit, batch, step),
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
