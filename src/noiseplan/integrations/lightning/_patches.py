"""Wraps the methods of Lightning's objects, in a way that no copy of them keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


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
