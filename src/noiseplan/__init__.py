"""Certified noise plans for differentially private training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from noiseplan import _moved
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.ledger import certify, compose
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson

if TYPE_CHECKING:
    from noiseplan.advice.fitting.fit import fit
    from noiseplan.advice.survey import survey
    from noiseplan.advice.tuning.tuner import tune
    from noiseplan.descriptions.federated import Federated
    from noiseplan.descriptions.linear import Linear
    from noiseplan.descriptions.recipe import Recipe
    from noiseplan.descriptions.skew import split_by_label
    from noiseplan.gradients.losses import token_loss
    from noiseplan.planner import design
    from noiseplan.study.comparison import compare
    from noiseplan.study.result import Study
    from noiseplan.tables.standardising import standardise

__all__ = [
    "AnyBatches",
    "Budget",
    "Federated",
    "FixedOrder",
    "Linear",
    "NoiseplanError",
    "Options",
    "Plan",
    "Poisson",
    "Recipe",
    "Study",
    "certify",
    "compare",
    "compose",
    "design",
    "fit",
    "split_by_label",
    "standardise",
    "survey",
    "token_loss",
    "tune",
]

_moved.answer_to_released_names()

# Imported on first use, so that reading and running a plan loads neither torch nor the designers.
_LAZY = {
    "Federated": "descriptions.federated",
    "Linear": "descriptions.linear",
    "Recipe": "descriptions.recipe",
    "Study": "study.result",
    "compare": "study.comparison",
    "design": "planner",
    "fit": "advice.fitting.fit",
    "split_by_label": "descriptions.skew",
    "standardise": "tables.standardising",
    "survey": "advice.survey",
    "token_loss": "gradients.losses",
    "tune": "advice.tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'noiseplan' has no attribute {name!r}")
    return getattr(import_module(f"noiseplan.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
