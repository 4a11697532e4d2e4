"""Copies a model for a design to run, even one that `copy.deepcopy` refuses."""

import copy
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from noiseplan.errors import NoiseplanError

Held = TypeVar("Held")


def copy_of(original: Held, shared: Iterable[object] = ()) -> Held:
    """A computed tensor, such as a pruned weight, is copied without its graph. A lock or a file is shared."""
    kept = {id(part): part for part in shared}
    try:
        return copy.deepcopy(original, dict(kept))
    except Exception:  # Any class may refuse in a way of its own.
        pass
    try:
        return copy.deepcopy(original, _stand_ins(original) | kept)
    except Exception as error:
        raise NoiseplanError(
            f"A design runs a copy of the model, and this one cannot be copied ({error}). Design on a model "
            "built without that part, or pass public_data=None to design from the optimizer alone."
        ) from error


def start_training(model: nn.Module) -> None:
    """A model in eval mode is trained with its dropout, and with any running statistics still frozen."""
    if not model.training:
        frozen = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
        model.train()
        for layer in frozen:
            layer.eval()


def _stand_ins(root: object) -> dict[int, Any]:
    """For each part that cannot be copied, by its id."""
    found: dict[int, Any] = {}
    seen, waiting = set(), [root]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, type | FunctionType):
            continue
        seen.add(id(part))
        if isinstance(part, Tensor) and not part.is_leaf:
            found[id(part)] = part.detach().clone()
        elif isinstance(part, Tensor | nn.Module) or _can_be_copied(part):
            waiting.extend(_contents(part))
        else:
            found[id(part)] = part
    return found


def _can_be_copied(part: object) -> bool:
    """Apart from what it holds."""
    try:
        copy.copy(part)
    except Exception:
        return False
    return not isinstance(part, ModuleType)


def _contents(part: object) -> list[object]:
    attributes = list(getattr(part, "__dict__", {}).values())
    match part:
        case dict():
            return [*part.values(), *attributes]
        case list() | tuple() | set() | deque():
            return [*part, *attributes]
        case MethodType():
            return [part.__self__]
        case partial():
            return [part.func, part.args, part.keywords]
    return attributes
