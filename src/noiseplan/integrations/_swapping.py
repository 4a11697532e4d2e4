"""Changes a framework's objects for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def swapped(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Each change is a dict, such as an object's `vars`, a key, and the value that it holds meanwhile."""
    with ExitStack() as stack:
        for held, name, value in changes:
            if name in held:
                stack.callback(held.update, {name: held[name]})
            else:
                stack.callback(held.pop, name)
            held[name] = value
        yield
