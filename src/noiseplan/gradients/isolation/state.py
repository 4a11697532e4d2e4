"""Keeps records out of the model: whatever a pass leaves in it is taken out again, or refused."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.operations import memory_of

DEEPEST = 3
"""How far below a module's attributes its containers and objects are followed."""
LARGEST = 10_000
"""A longer container, such as a vocabulary, is only compared by its length."""
_FOLLOWED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_SKIPPED = set(vars(nn.Module())) - _FOLLOWED | {"_compiled_call_impl", "_trainer"}
_PLAIN = (int, float, str, bool, type(None), ModuleType)
_MISSING = object()
_EMPTY: dict[Any, Any] = {}


class Change(NamedTuple):
    title: str
    holder: Any
    """A dict, or a list, set, deque or array, which has no `key`."""
    key: Any
    before: Any
    after: Any

    def redo(self) -> None:
        self._replace(before=self.after).undo()

    def undo(self) -> None:
        if isinstance(self.holder, np.ndarray):
            self.holder[...] = self.before
        elif not isinstance(self.holder, dict):
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(self.before)
        elif self.before is _MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = self.before


def kept(what: str) -> NoiseplanError:
    return NoiseplanError(
        f"Work on a batch changes {what}, which could keep records without noise. Compute it from public "
        "data before training, and leave it fixed."
    )


class State:
    """All that a model holds at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._holders: dict[int, tuple[str, Any, Any]] = {}
        self._saved: dict[int, tuple[str, nn.Module]] = {}
        """The holders of parameters and buffers, with the word for what they hold."""
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._classes = []
        for path, module in model.named_modules():
            self._classes.append((module, type(module)))
            self._saved[id(module._parameters)] = "parameter", module
            self._saved[id(module._buffers)] = "buffer", module
            attributes = vars(module)
            self._holders[id(attributes)] = path, attributes, attributes.copy()
            for name in sorted(attributes.keys() - _SKIPPED):
                value = attributes[name]
                if name in _FOLLOWED and isinstance(value, dict):  # torch's own, which hold nothing to follow
                    title = path if id(value) in self._saved else _join(path, name)
                    self._holders[id(value)] = title, value, dict(value) if value else _EMPTY
                elif not isinstance(value, _PLAIN):
                    self._hold(_join(path, name), value, DEEPEST)

    def changes(self) -> list[Change]:
        found = [
            Change(f"attribute '{path}'", array, None, before, array.copy())
            for path, array, before in self._arrays
            if array.tobytes() != before.tobytes()
        ]
        for path, holder, before in self._holders.values():
            if (size := len(holder)) == len(before) and (not 0 < size <= LARGEST or _is_same(holder, before)):
                continue
            if not isinstance(holder, dict):
                found.append(Change(f"attribute '{path}'", holder, None, before, list(holder)))
                continue
            for key in before | holder:
                if (old := before.get(key, _MISSING)) is not (new := holder.get(key, _MISSING)):
                    found.append(Change(self._title(path, holder, key), holder, key, old, new))
        return found

    def restore(self) -> list[Change]:
        """Undoes every change, and lists them. A pass that was given up may have stopped anywhere."""
        for module, kind in self._classes:
            if type(module) is not kind:  # as a parametrization makes it
                module.__class__ = kind
        for change in (changes := self.changes()):
            change.undo()
        return changes

    def is_saved(self, change: Change) -> bool:
        """Whether it alters the model's `state_dict`. Anything else is taken for a cache."""
        if id(change.holder) not in self._saved:
            return False
        return change.key not in self._saved[id(change.holder)][1]._non_persistent_buffers_set

    @cached_property
    def tensors(self) -> dict[int, tuple[str, Tensor]]:
        """Each held tensor and its title, by its memory."""
        return {memory: (title, x) for title, x in self._tensors() if (memory := memory_of(x))}

    def guard(self) -> Callable[[], None]:
        """Returns a check for writes that no mode sees, such as a kernel's into its running statistics."""
        copies = [
            (title, x, x.detach().clone()) for title, x in self._tensors() if title.startswith("buffer")
        ]

        def check() -> None:
            if changed := [(title, x, before) for title, x, before in copies if not is_equal(x, before)]:
                for _, tensor, before in changed:
                    tensor.data = before
                raise kept(changed[0][0])

        return check

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        # Parameters come last, so that a view of one is known as that parameter.
        for path, holder, before in sorted(self._holders.values(), key=lambda x: id(x[1]) in self._saved):
            for key, value in before.items() if isinstance(before, dict) else enumerate(before):
                if isinstance(value, Tensor):
                    yield self._title(path, holder, key), value

    def _title(self, path: str, holder: Any, key: Any) -> str:
        return f"{self._saved.get(id(holder), ['attribute'])[0]} '{_join(path, key)}'"

    def _hold(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((path, value, value.copy()))
        if not depth or isinstance(value, (*_PLAIN, Tensor, nn.Module, Optimizer)) or callable(value):
            return
        if type(value).__module__.startswith(("noiseplan.", "torch.distributed.")):  # its own run, or FSDP's
            return
        holder = (
            value if isinstance(value, dict | list | set | deque | tuple) else getattr(value, "__dict__", ())
        )
        if id(holder) in self._holders:
            return
        if not isinstance(holder, tuple):
            self._holders[id(holder)] = (
                path,
                holder,
                dict(holder) if isinstance(holder, dict) else copy(holder),
            )
        if len(holder) <= LARGEST:
            for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if not isinstance(each, (*_PLAIN, Tensor)):
                    self._hold(_join(path, key), each, depth - 1)


def is_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.shape != other.shape:
        return False
    one, other = (x if x.layout == torch.strided else x.to_dense() for x in (one, other.to(one.device)))
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _is_same(holder: Any, before: Any) -> bool:
    if isinstance(holder, dict):
        return all(map(is_, holder.values(), before.values())) and all(map(is_, holder, before))
    if isinstance(holder, set):
        return bool(holder == before)
    return all(map(is_, holder, before))


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)
