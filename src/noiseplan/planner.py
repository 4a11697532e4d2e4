"""`design`: from a model and a budget to a certified plan."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from noiseplan.allocate.methods import METHODS, SIMULATING, Designer
from noiseplan.allocate.model import Model
from noiseplan.allocate.spending import Spending
from noiseplan.allocate.verdicts import Choice
from noiseplan.dynamics import linear
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy import checks
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Sampling
from noiseplan.progress import Meter, meter

if TYPE_CHECKING:
    from noiseplan.dynamics.recipe import Recipe

OBJECTIVES = ("loss", "tracking")
# Default floors, as shares of the uniform charge. A simulated run must stay near where it was measured.
RECIPE_FLOOR, EXACT_FLOOR = 1e-3, 1e-12


def design(
    model: Recipe | linear.Linear,
    budget: Budget,
    method: str = "auto",
    objective: str = "loss",
    floor: float | None = None,
    seed: int = 0,
    *,
    options: Options | None = None,
    progress: bool = False,
) -> Plan:
    """A certified plan that spends `budget` on training like `model`. It reads public data only.

    `objective` is held-out "loss", or "tracking" of the noiseless run. `floor` is the least charge of a
    step. `seed` repeats the design, and never enters training. `plan.notes.verdict` says whether the plan
    is known to help.

    >>> design(linear.Linear([0, 1 / 3]), Budget(rho=1)).charges.round(6).tolist()
    [0.25, 0.75]
    """
    request = _Request(budget, method, objective, floor, seed, Options() if options is None else options)
    with meter(progress) as bar:
        if isinstance(model, linear.Linear):
            exact = model._as_model()
            spending = request.spending(linear.SAMPLING, exact.steps, EXACT_FLOOR, most_bands=1)
            choice = request.designer(exact, spending, 1, bar).choose(method)
            return request.plan(choice, spending, "exact", clip=1.0)
        return _design_recipe(model, request, bar)


def _design_recipe(recipe: Recipe, request: _Request, bar: Meter) -> Plan:
    from noiseplan.dynamics import recipe as recipes  # Linear models need no torch.

    if not isinstance(recipe, recipes.Recipe):
        raise NoiseplanError(f"design takes a Recipe or a Linear, and was given a {type(recipe).__name__}.")
    method, groups = request.method, recipes.checked_groups(recipe)
    trained_bytes = sum(
        max(4, tensor.element_size()) * tensor.numel() for group in groups for tensor in group.parameters
    )
    most_bands = request.options.noise_memory // trained_bytes + 1
    spending = request.spending(recipe.sampling, recipe.steps, RECIPE_FLOOR, most_bands)
    training = {"clip": recipe.clip, "smooth_clip": bool(recipe.smooth_clip)}

    if recipe.public_data is None or method not in SIMULATING:
        reduction = recipes.loss_reduction(recipe)
        choice = request.designer(recipes.optimizer_alone(groups), spending, most_bands, bar).choose(method)
        evidence = "none" if method == "uniform" else "optimizer-only"
        return request.plan(choice, spending, evidence, loss_reduction=reduction, **training)

    with recipes.simulated(
        recipe, groups, request.objective, request.seed, request.options, bar.advance
    ) as simulation:
        designer = request.designer(simulation, spending, most_bands, bar)
        runs = designer.most_runs(method)
        if bar.shown:
            bar.expect(runs, runs * simulation.seconds_a_run() / simulation.team.size)
        simulation.check_convergence(designer.first_compared(method))
        choice = simulation.team.leaders(designer.choose(method))
        reduction = "mean" if simulation.training.gradients.loss_is_mean else "sum"
    return request.plan(choice, spending, "public-data", loss_reduction=reduction, **training)


@dataclass(frozen=True)
class _Request:
    budget: Budget
    method: str
    objective: str
    floor: float | None
    seed: int
    options: Options

    def __post_init__(self) -> None:
        for name, known in (("method", METHODS), ("objective", OBJECTIVES)):
            if getattr(self, name) not in known:
                raise NoiseplanError(
                    f"There is no {name} {getattr(self, name)!r}. Choose from: {', '.join(known)}."
                )
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise NoiseplanError(f"seed must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")
        if not isinstance(self.options, Options):
            raise NoiseplanError(f"options must be a noiseplan.Options, not {self.options!r}.")
        if (self.options.bands or 1) > 1 and self.method not in ("auto", "correlated"):
            raise NoiseplanError(
                f'The method {self.method!r} adds independent noise. For bands, use "correlated".'
            )

    def spending(self, sampling: Sampling, steps: int, default_floor: float, most_bands: int) -> Spending:
        """The budget for this run, with everything that can be refused before a simulation checked."""
        floor = 0.0 if self.floor is None else checks.positive("floor", self.floor, or_zero=True)
        spending = Spending(sampling, self.budget, steps, floor)
        uniform_charge = spending.charges(spending.uniform)[0]
        bands = self.options.bands or (2 if self.method == "correlated" else 1)
        sampling.period(bands)
        if self.method == "correlated" and bands < 2:
            raise NoiseplanError('Correlated noise has at least 2 bands. For one, use method "linearized".')
        if bands > steps:
            raise NoiseplanError(f"{bands} bands need a run of at least as many steps, and this has {steps}.")
        if bands > most_bands:
            raise NoiseplanError(
                f"{bands} bands do not fit in noise_memory={self.options.noise_memory:,} bytes, which holds "
                f"{most_bands}. Raise Options(noise_memory=), or use fewer bands."
            )
        if bands > 1:
            _ = spending.revised(floor, bands).uniform  # These bands may leave too little for the floor.
        share = default_floor if self.floor is None else EXACT_FLOOR  # No step may get infinite noise.
        return spending.revised(floor or share * uniform_charge, bands=1)

    def designer(self, model: Model, spending: Spending, most_bands: int, bar: Meter) -> Designer:
        return Designer(model, spending, self.options, self.objective, int(self.seed), most_bands, bar.stage)

    def plan(self, choice: Choice, spending: Spending, evidence: Any, **training: Any) -> Plan:
        notes = DesignNotes(
            method=choice.method,
            requested=self.method,
            objective=self.objective,
            floor=spending.floor,
            seed=int(self.seed),
            evidence=evidence,
            verdict=choice.verdict,
            gain=choice.gain,
        )
        noise = choice.noise
        return Plan(
            noise.multipliers,
            sampling=spending.sampling,
            budget=self.budget,
            notes=notes,
            correlation=noise.correlation,
            lr_scale=noise.lr_scale,
            **training,
        )
