"""Asks training itself whether it will take a recipe, so that a design and a run cannot disagree."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import check_covered, check_layers, describe, trained_by
from noiseplan.models.feeding import batches_of
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.network.trials import MODEL_FAILURES, TRIAL_RECORDS

if TYPE_CHECKING:
    from noiseplan.models.recipe import Recipe


def training_refusal(recipe: "Recipe") -> str | None:
    """Why `make_private` would refuse the recipe. Without public data, only its structure can tell."""
    batches = None if recipe.public_data is None else batches_of(recipe)
    try:
        check_layers(recipe.model)
        check_covered(recipe.model, trained_by(recipe.optimizer))
        # A replaced forward may close over the user's own layers, which a copy would then train.
        is_patched = any("forward" in vars(layer) for layer in recipe.model.modules())
        if batches and not is_patched:
            _take_one_step(recipe, *batches)
        else:
            _check_attention(recipe.model)
    except NoiseplanError as error:
        return f"make_private will refuse this recipe. {error}"
    except MODEL_FAILURES:  # The design's own checks name a model that fails on these records.
        pass
    return None


def _check_attention(model: nn.Module) -> None:
    """Training finds this at its first step, and a design may have no records to take one on."""
    for name, layer in model.named_modules():
        is_time_first = isinstance(layer, nn.MultiheadAttention) and not layer.batch_first
        if is_time_first and any(p.requires_grad for p in layer.parameters()):
            raise NoiseplanError(f"{describe(name, layer)} needs the batch first. Pass batch_first=True.")


def _take_one_step(recipe: "Recipe", read: Callable[[list[int]], Any], loss: Callable[..., Tensor]) -> None:
    from noiseplan.training.make_private import make_private  # Opacus is slow to import.
    from noiseplan.training.ranks import Rehearsed

    notes = DesignNotes(
        method="uniform",
        requested="uniform",
        objective="loss",
        floor=0.0,
        seed=0,
        evidence="none",
        verdict="",
    )
    plan = Plan(
        [2.0], sampling=AnyBatches(batch_size=TRIAL_RECORDS), budget=Budget(rho=1), clip=1.0, notes=notes
    )
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        model = copy_of(recipe.model)
        start_training(model)
        optimizer = torch.optim.SGD(model.parameters())
        rows: Any = range(TRIAL_RECORDS)
        _, private, loader = make_private(
            plan, Rehearsed(model), optimizer, rows, clipping="ghost", collate_fn=read, insecure_seed=0
        )
        for inputs, targets in loader:
            loss(ModelCall(model)(inputs), targets).backward()
            private.step()
