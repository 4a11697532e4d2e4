"""Lightning tells a loader and an optimizer nothing, so they look for it, and wrap some of its methods."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def caller_in(*modules: str, through_hooks: bool = False) -> FrameType | None:
    """The nearest frame of one of these modules of Lightning's, unless a hook of the user's is nearer."""
    frame = inspect.currentframe()
    while frame:
        if (name := frame.f_globals.get("__name__") or "").startswith(_PACKAGES):
            if name.endswith(modules):
                return frame
            if name.endswith("trainer.call") and not through_hooks:
                return None
        frame = frame.f_back
    return None


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes the method call `around(method, ...)`, in place of any earlier patch."""
    own = getattr(owner, name)
    setattr(owner, name, _Patch(owner, name, own.method if isinstance(own, _Patch) else own, around))


def patcher_of(method: Any) -> Any:
    """The object whose method is around this one, if any."""
    return getattr(getattr(method, "around", None), "__self__", None)


@dataclass(frozen=True)
class _Patch:
    owner: Any
    name: str
    method: Callable[..., Any]
    around: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.method, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy or a pickle gets the plain method, and so nothing of the private run."""
        return getattr, (self.owner, self.name)


def metrics_in(task: Any) -> list[Any]:
    return [
        x for x in task.modules() if any(kind.__module__ == "torchmetrics.metric" for kind in type(x).__mro__)
    ]
