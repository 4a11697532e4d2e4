"""The training loop that `fit` and `tune` share. It gives the loss one record at a time."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from noiseplan.advice.running.losses import forgiving
from noiseplan.descriptions.length import scheduler_period
from noiseplan.descriptions.recipe import Recipe
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.plan import Plan
from noiseplan.simulate.batch_forms import Split
from noiseplan.simulate.network.copying import start_training
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.rehearsal import on_device
from noiseplan.training.make_private import make_private
from noiseplan.training.module import PlanModule
from noiseplan.training.optimizer import PlanOptimizer


class Loop:
    """Sets up the recipe's own model and optimizer to train. `training` is passed to `make_private`."""

    def __init__(
        self, recipe: Recipe, plan: Plan, dataset: Any, split: Split, training: dict[str, Any]
    ) -> None:
        self._recipe, self._split, self._loss = recipe, split, forgiving(recipe.loss)
        self._device, self._call = trained_by(recipe.optimizer)[0].device, ModelCall(recipe.model)
        training = {"collate_fn": recipe.collate_fn} | training
        start_training(recipe.model)
        self.model, self.optimizer, self.loader = make_private(
            plan, recipe.model, recipe.optimizer, dataset, **training
        )
        self._steps = plan.steps
        self.loss_factor = 1.0
        """It may depend on public facts and on the released weights, and on nothing else."""

    def steps(self) -> Iterator[int]:
        """Takes the steps that remain, and yields the count after each."""
        recipe, optimizer = self._recipe, self.optimizer
        period = scheduler_period(recipe.scheduler_interval, recipe.sampling)
        while optimizer.steps_taken < self._steps:
            taken = optimizer.steps_taken
            try:
                for batch in self.loader:
                    take_step(self.model, optimizer, self._own_loss, batch)
                    if not optimizer.updated:
                        continue
                    taken = optimizer.steps_taken
                    if recipe.scheduler and taken % period == 0 and taken < self._steps:
                        with warnings.catch_warnings(action="ignore"):  # torch cannot see the optimizer step.
                            recipe.scheduler.step()
                    yield taken
            except torch.OutOfMemoryError:
                # Until a step is released it can start again, on the same records.
                if optimizer.steps_taken != taken or not self.loader._start_step_in_halves():
                    raise

    def outputs_and_targets(self, batch: Any) -> tuple[Any, Any]:
        inputs, targets = self._split(on_device(batch, self._device))
        return self._call(inputs), targets

    def _own_loss(self, record: Any) -> Tensor:
        return self._loss(*self.outputs_and_targets(record)) * self.loss_factor


def take_step(model: PlanModule, optimizer: PlanOptimizer, loss: Callable[[Any], Tensor], batch: Any) -> None:
    if model.recorder.ticket and model.recorder.ticket.rows:
        model.recorder.apart(loss, (batch,), {}, "loss").backward()
    optimizer.step()
