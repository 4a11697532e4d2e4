"""What `fit`, `tune` and `standardise` refuse before anything is spent."""

import inspect
from typing import Any

from noiseplan.arguments import checked
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.budget import Budget, check_budget
from noiseplan.training.batches.sampler import check_length
from noiseplan.training.batches.units import unit_of
from noiseplan.training.checks.arguments import check_unit
from noiseplan.training.checks.validation import dataset_length
from noiseplan.training.make_private import make_private
from noiseplan.training.ranks import is_one_of_several


def check_agreement(recipe: Recipe, budget: Budget, dataset: Any) -> None:
    """The budget and the dataset must suit the recipe's sampling and its unit of privacy."""
    check_budget(budget, recipe.sampling)
    check_unit(recipe.privacy_unit, unit_of(dataset)[0])
    check_length(recipe.sampling, dataset_length(dataset), recipe.privacy_unit)


def check_options(caller: str, training: dict[str, Any]) -> None:
    known = inspect.signature(make_private).parameters
    for name in training:
        if name == "scale_lr" or name not in known or known[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            raise NoiseplanError(
                f"{caller} takes no {name}=. Its other options are make_private's, less scale_lr."
            )
        checked(name, training[name], known[name].annotation)


def check_one_process(caller: str) -> None:
    if is_one_of_several():
        raise NoiseplanError(
            f"{caller} runs in one process, since each of several would spend the whole budget. For several "
            "devices, use design and make_private."
        )
