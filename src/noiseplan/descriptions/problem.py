"""What planning needs to know of a Recipe, a Linear or a Federated, so that it can treat them alike."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from noiseplan.advice.optimizer.closed_form import KnownSensitivities, Unmodelled
from noiseplan.advice.optimizer.drift import USUAL_WIDTH, Drift
from noiseplan.errors import NoiseplanError
from noiseplan.geometry.rule import GeometryRule, Whitenable
from noiseplan.options import Options
from noiseplan.privacy.runs import PrivacyUnit
from noiseplan.privacy.sampling import Sampling

if TYPE_CHECKING:
    from noiseplan.advice.pretrained.tolerances import Tolerances
    from noiseplan.simulate.simulation import Simulation

Simulate = Callable[[str, int, Options, Callable[[float], None]], AbstractContextManager["Simulation"]]
"""From the objective, the seed, the options, and a listener for work done, in forward runs."""

# Default floors, as shares of the uniform charge. A simulated run must stay near where it was measured.
SIMULATED_FLOOR, EXACT_FLOOR = 1e-3, 1e-12


class Extent(NamedTuple):
    steps: int
    sampling: Sampling


class Grounds(NamedTuple):
    """For advice on the learning rate."""

    refusal: str | None
    """The end of a sentence that starts "No learning rate is advised, since"."""
    tolerances: Tolerances | None = None
    """For a pretrained model. Without them, the rule for shallow networks applies."""
    has_hidden_layers: bool = False
    """For federated rounds."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    sampling: Sampling
    steps: int
    unsimulated: KnownSensitivities
    """The exact model, or the optimizer's closed form."""
    simulate: Simulate | None = None
    """None without public data."""
    resized: Callable[[Extent], Problem] | None = None
    """The same training, with its schedule stretched to other steps and batches. None for a Linear."""
    clip: float = 1.0
    clip_quantile: float | None = None
    smooth_clip: bool = False
    privacy_unit: PrivacyUnit = "record"
    trained_bytes: int = 0
    """The size of one remembered noise vector."""
    is_small: bool = False
    """Whether a few records pass through the model too quickly for threads to help."""
    loss_reduction: Callable[[], Literal["mean", "sum"]] = lambda: "mean"
    training_refusal: Callable[[], str | None] = lambda: None
    whitenable: Callable[[int, Options], list[Whitenable]] = lambda seed, options: []
    """The layers that a geometry can whiten."""
    geometry_rule: GeometryRule = GeometryRule()  # noqa: RUF009
    scheduler_interval: Literal["step", "epoch"] = "step"
    starting_rate: float = 0.0
    """Of the optimizer's first group."""
    input_width: Callable[[], int] = lambda: USUAL_WIDTH
    is_regression: bool = False
    grounds: Callable[[], Grounds] = lambda: Grounds("it has no optimizer")

    @property
    def default_floor(self) -> float:
        return EXACT_FLOOR if self.unsimulated.evidence == "exact" else SIMULATED_FLOOR

    @property
    def drift(self) -> Drift | None:
        """None for a Linear, which has no learning rate."""
        groups = self.unsimulated.groups
        return Drift(groups, self.clip, self.sampling.batch_size) if groups else None

    @property
    def why_unmodelled(self) -> str | None:
        return self.unsimulated.reason if isinstance(self.unsimulated, Unmodelled) else None

    def most_bands(self, options: Options) -> int:
        return options.noise_memory // self.trained_bytes + 1 if self.trained_bytes else 1


def problem_of(model: Any) -> Problem:
    """The model as it is now. Asked of the model, so that a Linear needs no torch."""
    if not hasattr(type(model), "_problem"):
        if hasattr(model, "named_parameters"):
            raise NoiseplanError(
                "This is a bare model. Describe its training with "
                "Recipe(model, loss, optimizer, epochs=..., clip=..., sampling=...), and pass that."
            )
        raise NoiseplanError(
            f"model must be a Recipe, a Linear or a Federated, and this is a {type(model).__name__}."
        )
    problem: Problem = model._problem()
    return problem
