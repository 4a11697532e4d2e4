"""Asks training itself whether it will take a recipe, so that a design and a run cannot disagree."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from noiseplan.descriptions.feeding import batches_of
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import check_covered, check_layers, trained_by
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import undesigned
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.trials import MODEL_FAILURES, TRIAL_RECORDS
from noiseplan.simulate.randomness import seeded

if TYPE_CHECKING:
    from noiseplan.descriptions.recipe import Recipe


def training_refusal(recipe: "Recipe") -> str | None:
    """Why training would refuse the recipe. Without public data, only its structure can tell."""
    try:
        check_layers(recipe.model)
        check_covered(recipe.model, trained := trained_by(recipe.optimizer))
    except NoiseplanError as error:
        return f"make_private will refuse this recipe. {error}"
    # A replaced forward may close over the user's own layers, which a copy would then train.
    if recipe.public_data is None or any("forward" in vars(layer) for layer in recipe.model.modules()):
        return None
    batches = batches_of(recipe)
    try:
        with seeded(trained[0].device, 0):
            _take_one_step(recipe, *batches)
    except NoiseplanError as error:
        return (
            f"make_private will refuse this recipe in a hand-written loop. {error} If the cause is in the "
            "loss, PlanTrainer, Lightning and tune still train it: they give the loss one record at a time."
        )
    except MODEL_FAILURES:  # The design's own checks name a model that fails on these records.
        pass
    return None


def _take_one_step(recipe: "Recipe", read: Callable[[list[int]], Any], loss: Callable[..., Tensor]) -> None:
    from noiseplan.training.make_private import make_private  # Opacus is slow to import.
    from noiseplan.training.ranks import Rehearsed

    notes = undesigned("")
    plan = Plan(
        [2.0], sampling=AnyBatches(batch_size=TRIAL_RECORDS), budget=Budget(rho=1), clip=1.0, notes=notes
    )
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        model = copy_of(recipe.model)
        start_training(model)
        optimizer = torch.optim.SGD(model.parameters())
        rows: Any = range(TRIAL_RECORDS)
        _, private, loader = make_private(
            plan, Rehearsed(model), optimizer, rows, collate_fn=read, insecure_seed=0
        )
        for inputs, targets in loader:
            loss(ModelCall(model)(inputs), targets).backward()
            private.step()
