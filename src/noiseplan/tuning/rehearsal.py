"""Finds a tuning's mistakes on one record, before a trial is spent on them. Nothing of it is kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.models.batch_forms import Split, own_loss, splits
from noiseplan.models.recipe import Recipe
from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.trials import MODEL_FAILURES
from noiseplan.training.batches.units import records_in

Score = Callable[[Any, Any], Tensor | float]
"""From one record's outputs and targets, as a batch of one, to a number from 0 to 1. Higher is better."""


def on_device(batch: Any, device: torch.device) -> Any:
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)


def checked_split(recipe: Recipe, dataset: Any, collate_fn: Any, score: Score) -> Split:
    """How a batch parts into inputs and targets. It is chosen on zeros, so no private value decides it."""
    model, loss = copy_of((recipe.model, recipe.loss or own_loss))
    try:
        record = records_in(dataset)[0]
        device = trained_by(recipe.optimizer)[0].device
        pair, single = (on_device((collate_fn or default_collate)([record] * n), device) for n in (2, 1))
        ways = splits(pair, model, recipe.loss is None)
        blank = tree_map_only(Tensor, torch.zeros_like, pair)
        split = next((way for way in ways if _runs(model.eval(), loss, way, blank)), ways[0])
        _check_own_parameters(recipe, _applied(loss, model, split, pair))
    except MODEL_FAILURES as error:
        raise NoiseplanError(f"The model and its loss fail on the dataset's first record: {error}") from error
    try:
        torch.as_tensor(_applied(score, model, split, single)).item()
    except MODEL_FAILURES as error:
        raise NoiseplanError(
            f"Scoring fails: {error}. The model must take a batch of one record, and score(outputs, targets) "
            "must give one number for it."
        ) from error
    return split


def _applied(measure: Score, model: nn.Module, split: Split, batch: Any) -> Any:
    inputs, targets = split(batch)
    return measure(ModelCall(model)(inputs), targets)


def _runs(model: nn.Module, loss: Score, split: Split, batch: Any) -> bool:
    try:
        _applied(loss, model, split, batch)
    except (NoiseplanError, *MODEL_FAILURES):
        return False
    return True


def _check_own_parameters(recipe: Recipe, loss: Tensor) -> None:
    """A trial would leave unclipped gradients in the user's own model."""
    originals = [parameter for parameter in recipe.model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, originals, allow_unused=True) if loss.requires_grad else ()
    if any(gradient is not None for gradient in gradients):
        raise NoiseplanError(
            "The loss or a hook refers to the recipe's own model, and a trial trains a copy. Move what uses "
            "the parameters into the model's forward."
        )
