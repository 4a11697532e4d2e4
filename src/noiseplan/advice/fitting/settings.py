"""From `fit`'s arguments to a recipe, a plan and a rate. A folder keeps them, for a run that resumes."""

import secrets
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch.utils.data import TensorDataset

from noiseplan.advice.fitting import defaults
from noiseplan.advice.fitting.given import Given
from noiseplan.advice.fitting.surprise import Surprise
from noiseplan.advice.learning_rate import advised_rates, reworded
from noiseplan.advice.running.folder import CHOSEN, DESIGN, TUNING, Folder
from noiseplan.advice.running.loop import Loop
from noiseplan.advice.running.losses import forgiving, labels_of
from noiseplan.advice.tuning.tuner import tune
from noiseplan.descriptions.problem import problem_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.geometry.input_scale import looks_trained
from noiseplan.gradients.validation import trained_by
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import Record
from noiseplan.privacy.plan import Plan
from noiseplan.simulate.rehearsal import rehearse
from noiseplan.tables.checks import check_records
from noiseplan.tables.columns import Columns
from noiseplan.tables.records import first_pair, in_type_of
from noiseplan.training.noise.randomness import Randomness


class Chosen(Record):
    """What the starting weights decided. A run that resumes may be handed others."""

    format: Literal["noiseplan fit"] = "noiseplan fit"
    version: Literal[1] = 1
    name: str
    request: dict[str, Any]
    is_shallow: bool
    """Whether the rule for shallow networks advises its rate."""
    looks_trained: bool
    fine_tuning_clip: float | None = None
    """For a model that gets rates by layer."""


class Settings:
    """Making them refuses what it can. `spend` must follow, and gives them a `plan` and a `dataset`."""

    def __init__(self, given: Given, dataset: Any, folder: Folder) -> None:
        self._given, self._folder, self._raw = given, folder, dataset
        recipe = given.recipe(dataset, is_deep=False)
        arguments = given.arguments(recipe) if folder.path else {}
        self.chosen = folder.record(CHOSEN, Chosen, lambda: _chosen(recipe, arguments))
        folder.check_same(self.chosen.request, arguments)
        if not self.chosen.is_shallow:
            clip = 1.0 if given.has_a_rate else self.chosen.fine_tuning_clip or 1.0
            recipe = given.recipe(dataset, is_deep=True, usual_clip=clip)
        self.recipe, self._pair = recipe, None if recipe.collate_fn else first_pair(dataset)

        columns = None
        if given.standardise is not False and not given.plan:
            columns = Columns(recipe, given.budget, dataset, given.missing)
            if given.standardise:
                columns.check_whole()
        self.columns = columns if columns and any(columns.table.widths) else None
        self._table = columns if columns and columns.ends.readers else None
        """The same columns, if the inputs are among them."""

        self.rehearsal = rehearse(
            recipe.model, forgiving(recipe.loss), self._examples(dataset), recipe.collate_fn
        )
        if columns and columns.obstacle:  # Only now, since a model that fails has a clearer message.
            warnings.warn(
                f"{columns.obstacle} If the columns differ much in size, scale them by public figures. To "
                "silence this, pass standardise=False.",
                stacklevel=4,
            )
        if not recipe.collate_fn:
            labels = labels_of(recipe.loss, self.rehearsal.outputs, self.rehearsal.targets)
            check_records(dataset, fills_missing=bool(columns and columns.fills_missing), labels=labels)
        self._training: dict[str, Any] = {"max_physical_batch_size": self.rehearsal.fitting_rows}
        self._training |= given.training

    def spend(self) -> None:
        """Standardises, and designs or tunes the plan."""
        given, folder, dataset = self._given, self._folder, self._raw
        if self.columns:
            secure, seed = given.training.get("secure", False), given.training.get("insecure_seed")
            dataset = self.columns.standardised(folder, Randomness.create(secure=secure, insecure_seed=seed))
            if not folder.first_after(DESIGN):
                self.columns.adopt_start(looks_trained=self.chosen.looks_trained)
        self.dataset = in_type_of(given.model, dataset)
        self.plan = folder.plan(lambda: given.plan or self._new_plan())
        if self.columns:
            self.columns.check_carried(self.plan)
            if self._rate == "table" and self.plan.learning_rate:
                self.recipe = defaults.for_a_table(self.recipe, self.plan.learning_rate, self.columns)

    def loop(self) -> Loop:
        plan, scale_lr = self.plan, True if self._rate == "given" else "advised"
        if self._rate == "table":
            # The optimizer has the rate. At the advised one, a run would rescale these inputs once more.
            plan, scale_lr = replace(plan, learning_rate=None), False
        return Loop(
            self.recipe, plan, self.dataset, self.rehearsal.split, self._training | {"scale_lr": scale_lr}
        )

    def surprise(self) -> Surprise | None:
        """Trials do without it, so a tuned run must too."""
        if self._table and self._pair and not self._given.clip and self._rate != "tuned":
            return Surprise(self.recipe, *self._pair, self._table)
        return None

    def summary(self, plan: Plan) -> str:
        kind, rate = type(self.recipe.optimizer).__name__, plan.learning_rate
        if self._rate == "given":
            advice = f", where {rate:g} is advised" if rate and not self._table else ""
            pace = f"{plan.lr_scale:g} times the given rate{advice}"
        else:
            pace = advised_rates(plan) if rate else "the advised rate"
        return (
            f"It trains for {plan.steps:,} steps on {plan.sampling.summary(plan.privacy_unit)}, with a clip "
            f"of {plan.clip:g}, and {kind} at {pace}."
        )

    @property
    def _rate(self) -> Literal["given", "table", "advised", "tuned"]:
        """Where the learning rate comes from."""
        given, chosen = self._given, self.chosen
        if given.has_a_rate:
            return "given"
        if chosen.is_shallow and self._table and given.optimizer is None:
            return "table"
        return "advised" if chosen.is_shallow or chosen.fine_tuning_clip or given.plan else "tuned"

    def _examples(self, dataset: Any) -> Any:
        """Records of the types that training will get. A pair is all zeros, which any loss takes."""
        if not self._pair:
            return in_type_of(self._given.model, dataset)
        dtype = trained_by(self.recipe.optimizer)[0].dtype
        parts = [torch.zeros_like(part[None]) for part in self._pair]
        for side, width in enumerate(self.columns.table.widths if self.columns else ()):
            parts[side] = parts[side].to(dtype) if width else parts[side]
        examples = TensorDataset(*parts)
        return in_type_of(self._given.model, examples) if type(dataset) is TensorDataset else examples

    def _new_plan(self) -> Plan:
        plan = self.columns.designed(self._designed) if self.columns else self._designed(self._given.budget)
        return reworded(plan, self.summary(plan), rate_is_set=True)

    def _designed(self, budget: Budget) -> Plan:
        given, recipe, table = self._given, self.recipe, self._table
        # On a table, a geometry slows the learning of each class's rate, and gains a classifier nothing.
        options = given.options or Options(geometry=not table or table.is_regression)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The recipe's learning rate")
            if self._rate == "tuned":
                plan = self._tuned(budget, options)
            else:
                plan = design(recipe, budget, options=options)
        rate = plan.learning_rate
        if table and self._rate == "table":
            rate = defaults.table_rate(recipe, plan, table)
        elif rate and self._rate != "tuned" and not plan.layer_rates:
            rate = defaults.rate_for_layers(recipe, rate)
        return replace(plan, learning_rate=rate, count_is_public=given.sampling is None)

    def _tuned(self, budget: Budget, options: Options) -> Plan:
        with TemporaryDirectory() as scratch:
            folder = Path(self._folder.path or scratch, TUNING)
            tuning = tune(self.recipe, budget, self.dataset, folder=folder, options=options, **self._training)
        return tuning.plan


def _chosen(recipe: Recipe, arguments: dict[str, Any]) -> Chosen:
    first = next((each for each in recipe.model.parameters() if each.requires_grad and each.ndim == 2), None)
    problem = problem_of(recipe)
    is_advised = not (problem.why_unmodelled or problem.grounds().refusal)
    tolerances = problem.grounds().tolerances if is_advised else None
    return Chosen(
        name=secrets.token_hex(8),
        request=arguments,
        is_shallow=is_advised and not tolerances,
        fine_tuning_clip=tolerances.clip if tolerances else None,
        looks_trained=first is not None and looks_trained(first),
    )
