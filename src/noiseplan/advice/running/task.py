"""What a tuning's scores depend on. A resume with any of it changed would return a rate for another task."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from noiseplan.descriptions.recipe import Recipe
from noiseplan.gradients.validation import starting_rate

_PLAIN = bool | int | float | str | None


def task_of(recipe: Recipe, score: Any) -> dict[str, str]:
    """By the name that an error gives each part. It reads no record."""
    settings = [
        {name: value for name, value in group.items() if name not in ("params", "lr", "initial_lr") and value}
        | {"lr": starting_rate(group)}
        for group in recipe.optimizer.param_groups
    ]
    return {
        "loss": _described(recipe.loss),
        "score": _described(score),
        "optimizer": _described(settings),
        "scheduler": type(recipe.scheduler).__name__,
    }


def _described(value: Any) -> str:
    """The same in any process and any version of Python, so it tells only ordinary changes apart."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, Tensor):
        return str(list(value.shape))  # Class weights, for one, may have been counted on the records.
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_described(value[name])}" for name in sorted(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_described, value)) + "]"
    if isinstance(value, partial):
        return _described(value.func) + _described(value.keywords)
    if code := getattr(value, "__code__", None):
        if value.__module__ and value.__module__.startswith(("torch.", "noiseplan.")):
            return value.__name__
        return value.__name__ + _described([*code.co_names, *(x for x in code.co_consts if type(x) is float)])
    is_torchs = isinstance(value, nn.Module) and type(value).__module__.startswith("torch.")
    own = (
        {name: x for name, x in vars(value).items() if name[0] != "_" and name != "training"}
        if is_torchs
        else {}
    )
    return type(value).__name__ + _described(own)
