"""Opens the private models that releases 6564859 and 90e40fb pickled, whose classes lived in this package."""

import sys
from types import ModuleType
from typing import Any

from noiseplan.training.module import PlanModule
from noiseplan.training.recorder import Recorder

_MODULES = ("_module", "_recorder", "_calls", "_origins", "_probe", "_spectral")


class Retired:
    """Any part of such a release's recorder. Its methods were the model's hooks, and now do nothing."""

    def __setstate__(self, state: object) -> None:
        """It keeps nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ignore


class ReleasedModule(PlanModule):
    """Becomes a copy of a private model as they are now, which is an ordinary model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = PlanModule
        self.__setstate__(state | {"recorder": Recorder.__new__(Recorder), "_is_built": True})
        while self.autograd_grad_sample_hooks:
            self.autograd_grad_sample_hooks.pop().remove()


def _ignore(*_: Any, **__: Any) -> None:
    return None


def _released_class(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return ReleasedModule if name == "PlanModule" else Retired


def answer_to_released_names() -> None:
    for name in _MODULES:
        sys.modules[f"{__package__}.{name}"] = module = ModuleType(f"{__package__}.{name}")
        module.__getattr__ = _released_class  # type: ignore[method-assign]
