"""The flags of `certify` that describe a run: turned into a sampling, or checked against a plan."""

import math
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import SAMPLINGS, AnyBatches, Poisson, Sampling

SamplingName = StrEnum("SamplingName", list(SAMPLINGS))  # type: ignore[misc]


@dataclass(frozen=True)
class RunFlags:
    """None where the flag was not given."""

    sampling: SamplingName | None
    sample_rate: float | None
    batch_size: int | None
    records: int | None
    bands: int | None
    selection_rho: float | None

    def to_sampling(self) -> Sampling:
        if self.sample_rate is not None and self.sampling not in (None, Poisson.kind):
            raise NoiseplanError(f"--sample-rate is for Poisson sampling. Leave it out with {self.sampling}.")
        if self.sampling == AnyBatches.kind:
            return AnyBatches(batch_size=1 if self.batch_size is None else self.batch_size)
        if self.sample_rate is not None:
            if self.batch_size is not None or self.records is not None:
                raise NoiseplanError("Give either --sample-rate, or --batch-size and --records.")
            if not 1e-15 <= self.sample_rate <= 1:
                raise NoiseplanError(
                    f"--sample-rate is batch size / records, from 1e-15 to 1, not {self.sample_rate:g}."
                )
            rate = Fraction(repr(self.sample_rate))
            return Poisson(batch_size=rate.numerator, records=rate.denominator)
        if self.sampling is None or self.batch_size is None or self.records is None:
            raise NoiseplanError(
                "Say how the batches were drawn: --sample-rate P for Poisson sampling; --sampling poisson or "
                "--sampling fixed-order, with --batch-size and --records; or --sampling any-batches."
            )
        sizes = {"batch_size": self.batch_size, "records": self.records}
        return SAMPLINGS[self.sampling](**sizes)

    def check_agree(self, plan: Plan) -> None:
        sampling = plan.sampling
        rate = sampling.group_rate() if sampling.is_amplified else None
        typed_rate = self.sample_rate
        if rate and typed_rate and math.isclose(typed_rate, rate, rel_tol=1e-3):  # 0.00833 for 1 / 120
            typed_rate = rate
        for flag, given, planned in (
            ("--sampling", self.sampling, sampling.kind),
            ("--sample-rate", typed_rate, rate),
            ("--batch-size", self.batch_size, sampling.batch_size),
            ("--records", self.records, sampling.as_json().get("records")),
            ("--bands", self.bands, plan.bands),
            ("--selection-rho", self.selection_rho, plan.budget.selection_rho),
        ):
            if given is not None and given != planned:
                has = f"{sampling.kind} sampling" if planned is None else planned
                raise NoiseplanError(
                    f"{flag} {given} contradicts the plan, which has {has}. A plan is certified only for "
                    "the run it was designed for: leave the flag out, or design again."
                )
