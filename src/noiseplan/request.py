"""What `design` is asked for, and everything about it that can be refused before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from noiseplan.allocate.base import SELECTING
from noiseplan.allocate.methods import METHODS
from noiseplan.allocate.robust.designer import ROBUST_METHODS, blame
from noiseplan.allocate.spending import Spending
from noiseplan.arguments import Must
from noiseplan.descriptions.problem import EXACT_FLOOR, Problem, problem_of
from noiseplan.errors import NoiseplanError
from noiseplan.geometry.rule import Whitenable
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget, check_unit

Method = Annotated[str, Field(pattern=f"^({'|'.join(METHODS)})$"), Must(f"one of {', '.join(METHODS)}")]
Objective = Annotated[str, Field(pattern="^(loss|tracking)$"), Must('"loss" or "tracking"')]
Seed = Annotated[int, Field(ge=0, lt=2**63), Must("an integer from 0 to 2**63 - 1")]
MAX_DESCRIPTIONS = 100


@dataclass(frozen=True)
class Request:
    budget: Budget
    method: str
    objective: str
    floor: float | None
    seed: int
    options: Options

    def __post_init__(self) -> None:
        if (self.options.bands or 1) > 1 and self.method not in SELECTING:
            raise NoiseplanError(
                f'The method {self.method!r} adds independent noise. For bands, use "correlated".'
            )

    def for_optimizers(self, problems: list[Problem]) -> tuple["Request", str | None]:
        """As far as every optimizer is modelled, with a verdict if that leaves only uniform noise."""
        reason = next(filter(None, (problem.why_unmodelled for problem in problems)), None)
        if reason is None or self.method == "uniform":
            return self, None
        if self.method != "auto" or (self.options.bands or 1) > 1:
            raise NoiseplanError(
                f"Timed or correlated noise is fitted to the optimizer, but {reason}. "
                'Use one of those, or method="uniform".'
            )
        return replace(self, method="uniform"), f"Uniform noise is kept: {reason}."

    @property
    def may_simulate_less(self) -> bool:
        """A limit that the user set is theirs to raise. The default is no reason to give them no plan."""
        return self.options.memory == Options.memory

    def spending(self, problems: list[Problem]) -> Spending:
        """The budget under the first problem's sampling, if the method and its bands suit every problem."""
        if problems[1:] and self.method not in ROBUST_METHODS:
            raise NoiseplanError(
                f"The method {self.method!r} follows one model's optimizer or paths. For a list of models, "
                f"choose from: {', '.join(ROBUST_METHODS)}."
            )
        bands, steps = self.options.bands or (2 if self.method == "correlated" else 1), problems[0].steps
        for index, problem in enumerate(problems):
            with blame(index, problems):
                problem.sampling.period(bands)
        # The largest fills the noise memory first. Only if all are Linear is its floor a Linear's.
        largest = max(problems, key=lambda problem: problem.trained_bytes)
        if self.method == "correlated" and bands < 2:
            raise NoiseplanError('Correlated noise has at least 2 bands. For one, use method "linearized".')
        if bands > steps:
            raise NoiseplanError(f"{bands} bands need a run of at least as many steps, and this has {steps}.")
        if bands > (most := largest.most_bands(self.options)):
            raise NoiseplanError(
                f"{bands} bands do not fit in noise_memory={self.options.noise_memory:,} bytes, which holds "
                f"{most}. Raise Options(noise_memory=), or use fewer bands."
            )
        share = largest.default_floor if self.floor is None else EXACT_FLOOR  # No step gets infinite noise.
        spending = Spending(problems[0].sampling, self.budget, steps, self.floor or 0.0, floor_share=share)
        _ = spending.uniform  # Refuses a bad budget, or a floor that it cannot pay for.
        check_unit(self.budget, problems[0].privacy_unit)
        if bands > 1:
            _ = replace(spending, bands=bands).uniform
        return spending

    def whitenable(self, problems: list[Problem]) -> list[Whitenable]:
        """A geometry leaves the recipe's own path, so it cannot serve tracking, and it fits one model."""
        is_wanted = self.options.geometry and (self.method, self.objective) == ("auto", "loss")
        return problems[0].whitenable(self.seed, self.options) if is_wanted and not problems[1:] else []

    def most_bands(self, problems: list[Problem]) -> int:
        return min(
            min(problem.most_bands(self.options), problem.sampling.max_separation) for problem in problems
        )


def problems_of(described: Any) -> list[Problem]:
    """Of one description, or of a list that can share a plan."""
    descriptions = described if isinstance(described, list | tuple) else [described]
    if not 0 < len(descriptions) <= MAX_DESCRIPTIONS:
        raise NoiseplanError(
            f"A list needs from 1 to {MAX_DESCRIPTIONS} models, and this has {len(descriptions):,}."
        )
    problems = []
    for index, description in enumerate(descriptions):
        with blame(index, descriptions):
            problems.append(problem_of(description))
    for name in ("steps", "clip", "clip_quantile", "smooth_clip", "privacy_unit"):
        agreed(name, [getattr(problem, name) for problem in problems])
    return problems


def agreed(name: str, values: Sequence[Any]) -> Any:
    """The value that every description of a list must have."""
    for number, value in enumerate(values, 1):
        if value != values[0]:
            raise NoiseplanError(
                f"The models of one plan must agree on {name}: model 1 has {values[0]!r}, and model {number} "
                f"has {value!r}. Make them equal, or design a plan for each."
            )
    return values[0]
