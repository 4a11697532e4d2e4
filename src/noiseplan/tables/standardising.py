"""`standardise`: a plan and a table whose columns all have a size of 1, under one certificate."""

from dataclasses import dataclass, field
from typing import Any

from noiseplan.advice.running.checks import check_one_process
from noiseplan.advice.running.folder import run_folder
from noiseplan.arguments import UserPath, validated
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.tables.checks import check_records
from noiseplan.tables.columns import Columns, Missing
from noiseplan.tables.records import as_dataset
from noiseplan.training.noise.randomness import Randomness


@dataclass
class Standardised:
    """What `standardise` returns."""

    plan: Plan
    """Its certificate includes the standardising."""
    dataset: Any
    """The standardised records, for `make_private`. They are as private as the raw ones."""
    means: list[float]
    spreads: list[float]
    """Of the input columns, and then of a regression's targets. The certificate covers them."""
    _columns: Columns = field(repr=False)

    def fold(self) -> None:
        """After training, makes the recipe's model take raw inputs, and predict in the targets' own units.

        Raises:
            NoiseplanError: On a second call.
        """
        self._columns.fold()


@validated("budget", "dataset")
def standardise(
    recipe: Recipe,
    budget: Budget,
    dataset: Any,
    *,
    missing: Missing = "refuse",
    folder: UserPath | None = None,
    options: Options | None = None,
) -> Standardised:
    """Measures a table's columns with a part of the budget, and designs a plan with the rest.

    Train the plan on the result's `dataset`, and then call its `fold`. docs/fit.md has an example.

    Args:
        recipe: Its model reads the inputs with a Linear layer. For a regression, it also ends in one.
        budget: The total, for the measuring and the plan.
        dataset: The private (inputs, target) pairs, or a tuple of two arrays with a row for each record.
        missing: What to do about a NaN or infinite input: "refuse" it, or use its column's private "mean".
        folder: Keeps the result. Called again with it, as when a run resumes, this spends nothing.
        options: As in `design`.

    Raises:
        NoiseplanError: If the model, the table or the budget does not allow it. Nothing is then spent.
    """
    check_one_process("standardise")
    if recipe.public_data is not None or recipe.public_inputs is not None:
        raise NoiseplanError(
            "The recipe has public records. Standardise by their statistics, which costs nothing, or leave "
            "them out: a design may not depend on what was measured on private ones."
        )
    columns = Columns(recipe, budget, dataset := as_dataset(dataset), missing)
    columns.check_whole()
    check_records(dataset, fills_missing=columns.fills_missing)
    with run_folder(folder, dataset) as kept:
        scaled = columns.standardised(kept, Randomness.create(secure=False, insecure_seed=None))
        plan = kept.plan(lambda: columns.designed(lambda rest: design(recipe, rest, options=options)))
    columns.check_carried(plan)
    kept.check_same(_extent(plan), _extent(recipe))
    columns.adopt_start(looks_trained=False)
    return Standardised(plan, scaled, columns.measured.means, columns.measured.spreads, columns)


def _extent(run: Plan | Recipe) -> dict[str, Any]:
    return {"number of steps": run.steps, "sampling": run.sampling, "clip": run.clip}
