"""From `fit`'s arguments to a recipe, a plan and a rate. A folder keeps them, for a run that resumes."""

import secrets
import warnings
from dataclasses import replace
from functools import cached_property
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
from noiseplan.advice.running.losses import forgiving, is_regression, labels_of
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
        self._given, self._folder = given, folder
        recipe = given.recipe(dataset, is_deep=False)
        request = given.request(recipe) if folder.path else {}
        self.chosen = folder.record(CHOSEN, Chosen, lambda: _chosen(recipe, request))
        folder.check_same(self.chosen.request, request)
        clip = 1.0 if given.has_a_rate else self.chosen.fine_tuning_clip or 1.0
        self.recipe = (
            recipe if self.chosen.is_shallow else given.recipe(dataset, is_deep=True, usual_clip=clip)
        )
        self._pair = None if self.recipe.collate_fn else first_pair(dataset)
        self.columns, warning = self._columns(dataset)
        examples, loss = self._examples(dataset), forgiving(self.recipe.loss)
        self.rehearsal = rehearse(self.recipe.model, loss, examples, self.recipe.collate_fn)
        if warning:  # Only now, since a model that fails has a clearer message.
            warnings.warn(warning, stacklevel=4)
        if not self.recipe.collate_fn:
            fills_missing = bool(self.columns and self.columns.fills_missing)
            labels = labels_of(self.recipe.loss, self.rehearsal.outputs, self.rehearsal.targets)
            check_records(dataset, fills_missing=fills_missing, labels=labels)
        self._raw = dataset

    def spend(self) -> None:
        """Standardises, and designs or tunes the plan."""
        given, folder, dataset = self._given, self._folder, self._raw
        if self.columns:
            secure, seed = given.training.get("secure", False), given.training.get("insecure_seed")
            dataset = self.columns.standardised(folder, Randomness.create(secure=secure, insecure_seed=seed))
            if not folder.first_after(DESIGN):
                self.columns.adopt_start(looks_trained=self.chosen.looks_trained)
        self.dataset = in_type_of(given.model, dataset)
        self.plan = folder.plan(lambda: given.plan or self._designed())
        if self.columns:
            self.columns.check_carried(self.plan)
            if self._has_table_rate and (rate := self.plan.learning_rate):
                self.recipe = defaults.for_a_table(
                    self.recipe, rate, self.columns.noise, is_classifier=not self._is_regression
                )

    def loop(self) -> Loop:
        plan, scale_lr = self.plan, True if self._given.has_a_rate else "advised"
        if self._has_table_rate:
            # The optimizer has the rate. At the advised one, a run would rescale these inputs once more.
            plan, scale_lr = replace(plan, learning_rate=None), False
        training = self._training | {"scale_lr": scale_lr}
        return Loop(self.recipe, plan, self.dataset, self.rehearsal.split, training)

    def surprise(self) -> Surprise | None:
        """Trials do without it, so a tuned run must too."""
        if (
            self._given.clip
            or self._is_tuned
            or not (self.columns and self._pair and self.columns.ends.readers)
        ):
            return None
        return Surprise(self.recipe, *self._pair, defaults.surprising_error(self.columns.noise))

    def summary(self, plan: Plan) -> str:
        kind, rate = type(self.recipe.optimizer).__name__, plan.learning_rate
        if self._given.has_a_rate:
            advice = f", where {rate:g} is advised" if rate and not self._has_standard_inputs else ""
            pace = f"{plan.lr_scale:g} times the given rate{advice}"
        else:
            pace = advised_rates(plan) if rate else "the advised rate"
        return (
            f"It trains for {plan.steps:,} steps on {plan.sampling.summary(plan.privacy_unit)}, with a clip "
            f"of {plan.clip:g}, and {kind} at {pace}."
        )

    @property
    def _options(self) -> Options:
        """On a table, a geometry slows the learning of each class's rate, and gains a classifier nothing."""
        return self._given.options or Options(geometry=self._is_regression or not self._has_standard_inputs)

    @property
    def _training(self) -> dict[str, Any]:
        return {"max_physical_batch_size": self.rehearsal.fitting_rows} | self._given.training

    @cached_property
    def _is_regression(self) -> bool:
        return bool(self._pair and is_regression(self.recipe.loss, self._pair[1].shape))

    @property
    def _is_tuned(self) -> bool:
        is_advised = self.chosen.is_shallow or self.chosen.fine_tuning_clip
        return not (self._given.has_a_rate or is_advised or self._given.plan)

    @property
    def _has_standard_inputs(self) -> bool:
        return bool(self.columns and self.columns.ends.readers)

    @property
    def _has_table_rate(self) -> bool:
        is_ours = self._given.optimizer is None and not self._given.has_a_rate
        return is_ours and self._has_standard_inputs and self.chosen.is_shallow

    def _columns(self, dataset: Any) -> tuple[Columns | None, str | None]:
        """Those to standardise, and a warning about any others."""
        given = self._given
        if given.standardise is False or given.plan:
            return None, None
        columns = Columns(self.recipe, given.budget, dataset, given.missing)
        if given.standardise:
            columns.check_whole()
        warning = columns.obstacle and (
            f"{columns.obstacle} If the columns differ much in size, scale them by public figures. To "
            "silence this, pass standardise=False."
        )
        return columns if any(columns.table.widths) else None, warning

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

    def _designed(self) -> Plan:
        given, recipe = self._given, self.recipe
        budget = self.columns.rest if self.columns else given.budget
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The recipe's learning rate")
            plan = self._tuned(budget) if self._is_tuned else design(recipe, budget, options=self._options)
        rate = plan.learning_rate
        if self._has_table_rate:
            rate = defaults.table_rate(recipe, plan, is_classifier=not self._is_regression)
        elif rate and not (self._is_tuned or plan.layer_rates):
            rate = defaults.rate_for_layers(recipe, rate)
        plan = replace(plan, learning_rate=rate, count_is_public=given.sampling is None)
        plan = self.columns.carried(plan) if self.columns else plan
        return reworded(plan, self.summary(plan), rate_is_set=True)

    def _tuned(self, budget: Budget) -> Plan:
        with TemporaryDirectory() as scratch:
            folder = Path(self._folder.path or scratch, TUNING)
            options: dict[str, Any] = {"folder": folder, "options": self._options} | self._training
            return tune(self.recipe, budget, self.dataset, **options).plan


def _chosen(recipe: Recipe, request: dict[str, Any]) -> Chosen:
    first = next((each for each in recipe.model.parameters() if each.requires_grad and each.ndim == 2), None)
    problem = problem_of(recipe)
    is_advised = not (problem.why_unmodelled or problem.grounds().refusal)
    tolerances = problem.grounds().tolerances if is_advised else None
    return Chosen(
        name=secrets.token_hex(8),
        request=request,
        is_shallow=is_advised and not tolerances,
        fine_tuning_clip=tolerances.clip if tolerances else None,
        looks_trained=first is not None and looks_trained(first),
    )
