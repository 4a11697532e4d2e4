"""Finds a run's mistakes on one record, before any budget is spent on them. Nothing of it is kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import default_collate

from noiseplan.advice.running.losses import forgiving, labels_of
from noiseplan.descriptions.batch_forms import Split, splits
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.trials import MODEL_FAILURES, saved_bytes
from noiseplan.training.batches.units import records_in

Score = Callable[[Any, Any], Tensor | float]
"""From one record's outputs and targets, as a batch of one, to a number from 0 to 1. Higher is better."""
HOST_MEMORY = 2**31
"""What a physical batch may take, where the device cannot say what is free."""
MEMORY_OF_SAVED = 4
"""A record takes about this many times what its backward pass keeps."""


def on_device(batch: Any, device: torch.device) -> Any:
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)


class Rehearsal(NamedTuple):
    split: Split
    """How a batch parts into inputs and targets. It is chosen on zeros, so no private value decides it."""
    fitting_rows: int
    """A guess at the physical batch that fits, of records like the first."""
    labels: list[int] | None


def rehearse(recipe: Recipe, dataset: Any, collate_fn: Any, score: Score | None = None) -> Rehearsal:
    """`score` is for a trial, which trains a copy of the model."""
    model, loss = copy_of((recipe.model, recipe.loss))
    loss = forgiving(loss)
    try:
        record = records_in(dataset)[0]
        device = trained_by(recipe.optimizer)[0].device
        pair, single = (on_device((collate_fn or default_collate)([record] * n), device) for n in (2, 1))
        ways = splits(pair, model, recipe.loss is None)
        blank = tree_map_only(Tensor, torch.zeros_like, pair)
        split = next((way for way in ways if _runs(model.eval(), loss, way, blank)), ways[0])
        point = torch.zeros((), device=device, requires_grad=True)
        sizes = [saved_bytes(partial(_applied, loss, model, split, each), point) for each in (single, pair)]
        labels = _applied(partial(labels_of, recipe.loss), model, split, single)
        if score:
            _check_own_parameters(recipe, _applied(loss, model, split, pair))
    except MODEL_FAILURES as error:
        hint = (
            "" if recipe.loss else " With no loss given, the model gets all of it, and must return its loss."
        )
        raise NoiseplanError(
            f"The model and its loss fail on the dataset's first record: {error}.{hint}"
        ) from error
    try:
        if score:
            torch.as_tensor(_applied(score, model, split, single)).item()
    except MODEL_FAILURES as error:
        raise NoiseplanError(
            f"Scoring fails: {error}. The model must take a batch of one record, and score(outputs, targets) "
            "must give one number for it."
        ) from error
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_MEMORY
    return Rehearsal(split, max(1, free // (MEMORY_OF_SAVED * max(1, sizes[1] - sizes[0]))), labels)


def _applied(measure: Callable[[Any, Any], Any], model: nn.Module, split: Split, batch: Any) -> Any:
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
