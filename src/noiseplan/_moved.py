"""Opens the objects that release 90e40fb pickled, whose classes have since moved to other modules."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_HOMES: dict[str, dict[str, str]] = {
    "models": {},
    "models.federated": {"Federated": "descriptions.federated"},
    "models.length": {"Length": "descriptions.length"},
    "models.linear": {"Linear": "descriptions.linear"},
    "models.recipe": {"Recipe": "descriptions.recipe"},
    "tuning": {},
    "tuning.survey": {"Row": "advice.survey", "Survey": "advice.survey"},
    "tuning.tuner": {"Tuning": "advice.tuning.tuner"},
}
"""For each released module, where its classes are now."""


def answer_to_released_names() -> None:
    for name, homes in _HOMES.items():
        sys.modules[f"noiseplan.{name}"] = module = ModuleType(f"noiseplan.{name}")
        module.__getattr__ = partial(_moved_class, homes)  # type: ignore[method-assign]


def _moved_class(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"noiseplan.{homes[name]}"), name)
