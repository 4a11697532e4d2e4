"""Groups of flags: those that `design` and `compare` share, and those that describe a run to `certify`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from noiseplan.arguments import Positive, checked
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import SAMPLINGS, AnyBatches, Poisson, Sampling

SamplingName = StrEnum("SamplingName", list(SAMPLINGS))  # type: ignore[misc]
Epsilon = Annotated[float | None, Option(help="The budget, with --delta.")]
Delta = Annotated[float | None, Option(help="The delta of (epsilon, delta).")]
Rho = Annotated[float | None, Option(help="The budget in zCDP, instead of --epsilon.")]
_SELECTION = "The zCDP charge of earlier choices that read the private data."


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of the dataclass that the command takes as `flags`, and gathers them again."""
    own = list(inspect.signature(command).parameters.values())
    place = [each.name for each in own].index("flags")
    group = own[place].annotation
    members = inspect.signature(group).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        flags = group(**{name: given.pop(name) for name in members})
        command(flags=flags, **given)

    own[place : place + 1] = members.values()
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in own])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in own}
    return run


@dataclass(frozen=True)
class DesignFlags:
    epsilon: Epsilon = None
    delta: Delta = None
    rho: Rho = None
    selection_rho: Annotated[float, Option(help=_SELECTION)] = 0.0
    spent: Annotated[
        list[Path] | None,
        Option(help="A plan already run on these records, which comes out of the budget. Repeatable."),
    ] = None
    objective: Annotated[str, Option(help="loss or tracking.")] = "loss"
    floor: Annotated[float | None, Option(help="The least zCDP charge of a step.")] = None
    seed: Annotated[int, Option(help="Seeds the design, never the training noise.")] = 0
    bands: Annotated[int | None, Option(help="Bands of correlated noise; chosen for you by default.")] = None
    paths: Annotated[int | None, Option(help="Simulated runs for each estimate of a design.")] = None
    fresh_paths: Annotated[bool, Option("--fresh-paths", help="New paths at each pb-amd update.")] = False
    design_batch_size: Annotated[int | None, Option(help="Public records in each simulated batch.")] = None
    memory_gib: Annotated[float | None, Option(help="Memory for the simulations.")] = None
    noise_memory_gib: Annotated[float | None, Option(help="Memory for correlated noise in training.")] = None
    geometry: Annotated[
        bool, Option(help="Let auto clip and add noise in a geometry that suits each layer.")
    ] = True

    def arguments(self) -> dict[str, Any]:
        """Those that `design` and `compare` both take."""
        spent = [Plan.load(path) for path in self.spent or []]
        budget = Budget(
            epsilon=self.epsilon,
            delta=self.delta,
            rho=self.rho,
            selection_rho=self.selection_rho,
            spent=spent,
        )
        options = Options(
            paths=self.paths,
            fresh_paths=self.fresh_paths,
            batch_size=self.design_batch_size,
            bands=self.bands,
            geometry=self.geometry,
            memory=_in_bytes("--memory-gib", self.memory_gib, Options.memory),
            noise_memory=_in_bytes("--noise-memory-gib", self.noise_memory_gib, Options.noise_memory),
        )
        plain = {name: getattr(self, name) for name in ("objective", "floor", "seed")}
        return {"budget": budget, "options": options, **plain}


def _in_bytes(flag: str, gib: float | None, default: int) -> int:
    return default if gib is None else math.ceil(min(checked(flag, gib, Positive), 2**30) * 2**30)


@dataclass(frozen=True)
class RunFlags:
    """Turned into a sampling, or checked against a plan. Each is None where the flag was not given."""

    sampling: Annotated[SamplingName | None, Option(help="How the batches are drawn.")] = None
    sample_rate: Annotated[float | None, Option(help="The Poisson rate: batch size / records.")] = None
    batch_size: Annotated[int | None, Option(help="Records in a batch, with --sampling.")] = None
    records: Annotated[int | None, Option(help="Records in the data set, with --sampling.")] = None
    bands: Annotated[int | None, Option(help="Bands of correlated noise.")] = None
    selection_rho: Annotated[float | None, Option(help=_SELECTION)] = None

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
