"""Decides which columns of a recipe's records can be standardised, and pays for measuring them."""

import math
import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch

from noiseplan.advice.learning_rate import UNIT_TARGETS, reworded
from noiseplan.advice.running.checks import check_agreement
from noiseplan.advice.running.folder import COLUMNS, Folder
from noiseplan.advice.running.losses import behaves_as_regression
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.budget import Budget, budget_json
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.certificate import certify_runs
from noiseplan.privacy.ledger import all_runs
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.runs import Run
from noiseplan.privacy.sampling.base import FromRecords
from noiseplan.tables.ends import ends_of
from noiseplan.tables.folding import Ends, Scales
from noiseplan.tables.measuring import measured
from noiseplan.tables.records import Table, first_pair
from noiseplan.tables.releases import HISTOGRAMS, Releases, priced
from noiseplan.training.noise.draws import drawing_from
from noiseplan.training.noise.randomness import Randomness

Missing = Literal["refuse", "mean"]

LEAST_SHARE, MOST_SHARE = 0.01, 0.2
"""Of the budget, in units of rho."""
SHARE_OF_NOISE = 28.0
"""The share is this many times the noise that the whole budget would leave in each column's mean."""
MOST_NOISE = 0.025
"""With more of that noise, the histograms would show too few columns."""
UNTRAINED_OUTPUT = 4.0
"""No usual initialiser gives a layer larger outputs, on inputs of size 1."""


class Measured(Record):
    """What was released, and its price."""

    format: Literal["noiseplan columns"] = "noiseplan columns"
    version: Literal[1] = 1
    request: dict[str, Any]
    label: str
    multiplier: float
    means: list[float]
    spreads: list[float]


class Columns:
    """Those of a recipe's records that can be standardised. Nothing is spent until `standardised`."""

    measured: Measured

    def __init__(self, recipe: Recipe, budget: Budget, dataset: Any, missing: Missing) -> None:
        if not isinstance(recipe.sampling, FromRecords):
            raise NoiseplanError("Standardising needs a count of the records. Use Poisson or FixedOrder.")
        check_agreement(recipe, budget, dataset)
        self._recipe, self._budget, self._is_folded = recipe, budget, False
        self._everyone = replace(recipe.sampling, batch_size=recipe.sampling.records)
        self._weight = trained_by(recipe.optimizer)[0]
        # Of one mean, if its release spent all that is left.
        self._noise = float(calibrate([1.0], self._everyone, budget)[0]) / self._everyone.records
        pair = None if recipe.collate_fn else first_pair(dataset)
        self.is_regression = pair is not None and behaves_as_regression(recipe.loss, pair[1].shape)
        self.ends, self.obstacle = self._ends(*pair) if pair else (Ends(), None)
        self.fills_missing = missing == "mean" and bool(self.ends.readers)
        self.table = Table(dataset, self.ends.widths)

    def _ends(self, inputs: torch.Tensor, target: torch.Tensor) -> tuple[Ends, str | None]:
        """What can be standardised, and why the rest of a table cannot."""
        is_row, targets = inputs.ndim == 1, target.numel() * self.is_regression
        if self._weight.itemsize < 4 and (targets or (is_row and inputs.is_floating_point())):
            return Ends(), f"Weights in {self._weight.dtype} have too few digits to take up a standardising."
        ends, like = Ends(), inputs.to(self._weight.device)
        if is_row:  # Whole numbers may be counts or tokens, and only the model can tell.
            ends = ends_of(self._recipe.model, like.to(self._weight), inputs=True, targets=targets)
        if targets and not any(ends.widths):
            like = like.to(self._weight) if like.is_floating_point() else like
            ends = ends_of(self._recipe.model, like, inputs=False, targets=targets)
        if self._noise * math.sqrt(sum(ends.widths)) > MOST_NOISE:
            ends = Ends((), ends.writer if self._noise * math.sqrt(targets) <= MOST_NOISE else None)
            return ends, "The records are too few to standardise so many columns at this budget."
        if is_row and inputs.is_floating_point() and not ends.readers:
            return ends, "The inputs cannot be standardised, as more than trained Linear layers read them."
        if targets and not ends.writer:
            return ends, "The targets cannot be standardised, as no trained Linear layer gives the outputs."
        return ends, None

    @property
    def noise(self) -> float:
        """The norm of what the whole budget would leave in the columns' means. It is public."""
        return self._noise * math.sqrt(sum(self.ends.widths))

    def check_whole(self) -> None:
        if self.obstacle:
            raise NoiseplanError(self.obstacle)
        if not any(self.table.widths):
            raise NoiseplanError(
                "There is nothing to standardise. It takes pairs of a row of numbers and a target, with no "
                "collate_fn."
            )

    def standardised(self, folder: Folder, randomness: Randomness) -> Any:
        """The dataset, by the folder's measurements or else by new ones."""
        arguments = {
            "budget": budget_json(self._budget),
            "list of earlier runs": sorted(run.identity for run in all_runs(self._budget.spent)),
            "sampling": self._everyone.as_json(),
            "unit of privacy": self._recipe.privacy_unit,
            "number of columns": list(self.table.widths),
            "insecure_seed": randomness.is_seeded,
        }
        with drawing_from(randomness.seed("reading columns")):  # A dataset may draw at random.
            self.measured = folder.record(COLUMNS, Measured, lambda: self._measure(arguments, randomness))
        folder.check_same(self.measured.request, arguments)
        return self.table.standardised(self._scales, self._weight.dtype)

    def _measure(self, arguments: dict[str, Any], randomness: Randomness) -> Measured:
        records, widths = self._everyone.records, self.table.widths
        share = min(MOST_SHARE, max(LEAST_SHARE, SHARE_OF_NOISE * self.noise))
        multiplier = self._noise * records * math.sqrt((HISTOGRAMS + 2) / share)
        run = priced(multiplier, self._everyone, self._recipe.privacy_unit)
        means, spreads = measured(Releases(self.table.unit_rows, run, randomness), *widths, records)
        label = f"standardising {secrets.token_hex(8)}"
        return Measured(
            request=arguments,
            label=label,
            multiplier=multiplier,
            means=means.tolist(),
            spreads=spreads.tolist(),
        )

    @property
    def _run(self) -> Run:
        run = priced(self.measured.multiplier, self._everyone, self._recipe.privacy_unit)
        return replace(run, label=self.measured.label)

    @property
    def _scales(self) -> tuple[Scales, Scales]:
        both = torch.tensor([self.measured.means, self.measured.spreads], dtype=torch.float64, device="cpu")
        return self.ends.scales(*both)

    def designed(self, design: Callable[[Budget], Plan]) -> Plan:
        """A plan for the budget that the measuring leaves, with the measuring in its certificate."""
        spent = [*self._budget.spent, certify_runs([self._run], self._budget.delta)]
        plan = design(replace(self._budget, spent=spent))
        inputs, targets = self.table.widths
        named = {f"{inputs:,} input column{'s' * (inputs > 1)}": inputs, "the targets": targets}
        parts = [name for name, count in named.items() if count]
        said = f"The certificate includes the standardising of {' and of '.join(parts)}."
        plan = replace(plan, earlier=(self._run, *plan.earlier), budget=self._budget)
        return reworded(plan, said, UNIT_TARGETS)

    def check_carried(self, plan: Plan) -> None:
        if (self._run.label, self._run.identity) not in {(run.label, run.identity) for run in plan.earlier}:
            raise NoiseplanError(
                f"The folder's plan does not cover its {COLUMNS}. Restore what was written there."
            )

    def adopt_start(self, *, looks_trained: bool) -> None:
        """A model that knows raw values, as after an earlier fit, must go on giving what it gave."""
        before, restore = self.ends.largest_output(), self.ends.snapshot()
        self.ends.unfold(*self._scales)
        after = self.ends.largest_output()
        is_raw = before > max(UNTRAINED_OUTPUT, 2 * after)
        if is_raw or (looks_trained and after <= UNTRAINED_OUTPUT):
            warnings.warn(
                "The model looks trained on raw values, and goes on from there. If these records trained it, "
                "add up the two plans with noiseplan.compose.",
                stacklevel=4,
            )
        else:
            restore()

    def fold(self) -> None:
        if self._is_folded:
            raise NoiseplanError("The model takes raw values already. Call fold once, after training.")
        self._is_folded, (inputs, targets) = True, self._scales
        self.ends.fold(inputs, targets)
        if self.fills_missing:
            self.ends.fill_missing(inputs.means)
