"""Trains one trial and releases its noisy score. Both read private records through `make_private` alone."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.integrations.opacus import make_private
from noiseplan.models.batch_forms import own_loss, splits
from noiseplan.models.length import scheduler_period
from noiseplan.models.recipe import Recipe
from noiseplan.privacy.plan import Plan
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.tuning.plans import SCORE_CLIP

_SCORING_OPTIONS = ("collate_fn", "secure", "insecure_seed")

Score = Callable[[Any, Any], Tensor | float]
"""From one record's outputs and targets, as a batch of one, to a number from 0 to 1. Higher is better."""


def default_score(loss: Callable[..., Tensor] | None) -> Score:
    def score(outputs: Any, targets: Any) -> Tensor:
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not targets.is_floating_point():
            return (outputs.argmax(1) == targets).sum() / (targets != loss.ignore_index).sum()
        return 1 / (1 + (loss or own_loss)(outputs, targets))

    return score


class Trial:
    """A copy of the recipe's model, set up to train. Nothing is spent until `run`."""

    def __init__(self, recipe: Recipe, plan: Plan, dataset: Any, training: dict[str, Any]) -> None:
        self._recipe, self._dataset = recipe, dataset
        self._training: dict[str, Any] = {"collate_fn": recipe.collate_fn} | training
        self._model, optimizer, self._scheduler = copy_of((recipe.model, recipe.optimizer, recipe.scheduler))
        self._device = trained_by(optimizer)[0].device
        start_training(self._model)
        _, self._optimizer, self._loader = make_private(
            plan, self._model, optimizer, dataset, scale_lr="advised", **self._training
        )

    def run(self, plan: Plan, score: Score) -> float:
        """The trained model's mean score, released under `plan`."""
        recipe, optimizer = self._recipe, self._optimizer
        period = scheduler_period(recipe.scheduler_interval, recipe.sampling)
        for batch in self._loader:
            (recipe.loss or own_loss)(*self._outputs_and_targets(batch)).backward()
            optimizer.step()
            is_due = optimizer.steps_taken % period == 0 and optimizer.steps_taken < recipe.steps
            if self._scheduler and optimizer.updated and is_due:
                with warnings.catch_warnings(action="ignore"):  # torch cannot see a copied optimizer step.
                    self._scheduler.step()
        self._model.eval()
        return self._noisy_mean(plan, score)

    def _noisy_mean(self, plan: Plan, score: Score) -> float:
        """The gradient of `weight * value` is the value, so one private step of that releases their mean.

        Records are scored one at a time, so that none can change another's score, even by rounding.
        """
        tally = nn.Linear(1, 1, bias=False, device="cpu")
        shared = {name: self._training[name] for name in _SCORING_OPTIONS if name in self._training}
        if shared.get("insecure_seed") is not None:
            shared["insecure_seed"] = ~shared["insecure_seed"]  # The trial's own noise must not come again.
        private, optimizer, loader = make_private(
            plan,
            tally,
            torch.optim.SGD(tally.parameters(), 0),
            self._dataset,
            max_physical_batch_size=1,
            **shared,
        )
        for record in loader:
            with torch.no_grad():
                value = torch.as_tensor(score(*self._outputs_and_targets(record)))
            if value.numel() != 1:
                raise NoiseplanError("score must give one number for a batch of one record. Take its mean.")
            centred = value.to(tally.weight).nan_to_num(0).clamp(0, 1).view(1, 1) - SCORE_CLIP
            ticket = private.recorder.ticket  # A unit of several rows has one score, and each row carries it.
            private(centred.expand(max(1, ticket.rows if ticket else 1), 1)).mean().backward()
            optimizer.step()
        return float(tally.weight.grad) + SCORE_CLIP  # type: ignore[arg-type]

    def _outputs_and_targets(self, batch: Any) -> tuple[Any, Any]:
        batch = tree_map(lambda part: part.to(self._device) if hasattr(part, "to") else part, batch)
        inputs, targets = splits(batch, self._model, self._recipe.loss is None)[0](batch)
        return ModelCall(self._model)(inputs), targets
