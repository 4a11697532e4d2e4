"""Puts torch's operations under watch, from the moment that a batch is handed out until its step."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import DeviceContext

from noiseplan.gradients import operations
from noiseplan.gradients.isolation.eager import Seeing
from noiseplan.gradients.losses import with_dropped_weight
from noiseplan.training.loop import exits, follower
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import FOREIGN, Call, Mixed, is_public

_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def start(batch: Batch) -> None:
    """The user's loop has no block to put a `with` on, so the modes are stacked by hand."""
    if not (watch := _current()):
        # Under the user's modes, whose blocks each end by popping the top. torch.device's stays lowest.
        stack = overrides._get_current_function_mode_stack()
        stack.insert(sum(isinstance(other, DeviceContext) for other in stack), watch := Watch())
        _restack(stack)
        _restack_dispatch([watch.tripwire, *dispatch._get_current_dispatch_mode_stack()])
    watch.held = [weakref.ref(each) for each in (batch, *watch.batches(batch))]


def stop(batch: Batch | None) -> None:
    """The modes go with the last batch."""
    if watch := _current():
        watch.held = list(map(weakref.ref, watch.batches(batch)))
        if not watch.held:
            _remove_modes()


def drop_closed() -> None:
    """A batch that was only looked at would keep its run watching the next one."""
    for batch in watch.batches() if (watch := _current()) else ():
        if not batch.is_open:
            batch.problem = FOREIGN
            stop(batch)


@contextmanager
def lifted() -> Iterator[None]:
    """For work that is done on each record alone, or that is our own."""
    modes, others = _remove_modes()
    try:
        yield
    finally:
        _restack(modes)
        _restack_dispatch(others)


class Watch(Seeing):
    """One for all of a thread's runs. It holds their batches weakly, since a run may be dropped."""

    def __init__(self) -> None:
        self.held: list[weakref.ref[Batch]] = []
        self.tripwire = Tripwire(self)

    def batches(self, excluded: Batch | None = None) -> list[Batch]:
        return [batch for each in self.held if (batch := each()) and batch is not excluded]

    def claimed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Batch, Call] | None:
        """By the batch that the operation reads, or else by the latest."""
        calls = [(batch, batch.call(func, args, kwargs)) for batch in self.batches()]
        if len(calls) > 1:
            calls.sort(key=lambda pair: (not pair[1].reads_records, not pair[1].marked))
        return calls[0] if calls else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = with_dropped_weight(func, kwargs or {})
        if operations.is_an_exchange(func):  # The tripwire sees which of its tensors it writes into.
            with lifted():
                for batch in self.batches():
                    exits.before_exchange(batch, [*args, *kwargs.values()])
            return func(*args, **kwargs)
        with lifted():
            if torch._C._are_functorch_transforms_active():
                return self._transformed(func, args, kwargs)
            if not (claim := self.claimed(func, args, kwargs)):
                return func(*args, **kwargs)
            batch, call = claim
            return batch.differentiate(call) if func in _DIFFERENTIATING else follower.run(batch, call)

    def _transformed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The loop's own torch.vmap or torch.func.grad, whose wrapped tensors have no marks."""
        result = func(*args, **kwargs)
        tensors = list(map(_bare, operations.tensors(args, *kwargs.values())))
        for batch in self.batches():
            if not all(is_public(batch.marks.of(x)) for x in tensors):
                for output in operations.tensors(result):
                    batch.marks.spoil(_bare(output), Mixed.by("torch.func"))
        return result


class Tripwire(dispatch.TorchDispatchMode):
    """Sees the kernels that run without passing the watch: TorchScript's, an extension's, or `from_numpy`."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = weakref.ref(watch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with operations.unwatched():
            result, watch = func(*args, **kwargs or {}), self._watch()
            is_mapping = torch._C._are_functorch_transforms_active()
            if watch and not is_mapping and (claim := watch.claimed(func, args, kwargs or {})):
                exits.unseen(*claim, result)
            return result


def _remove_modes() -> tuple[list[Any], list[Any]]:
    """Takes ours off torch's two stacks, and returns those as they were."""
    modes, others = overrides._get_current_function_mode_stack(), dispatch._get_current_dispatch_mode_stack()
    _restack([mode for mode in modes if not isinstance(mode, Watch)])
    _restack_dispatch([mode for mode in others if not isinstance(mode, Tripwire)])
    return modes, others


if hasattr(os, "register_at_fork"):  # A DataLoader's worker is no part of the loop.
    os.register_at_fork(after_in_child=_remove_modes)


def _bare(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _current() -> Watch | None:
    return next((x for x in overrides._get_current_function_mode_stack() if isinstance(x, Watch)), None)


def _restack(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def _restack_dispatch(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_dispatch_stack()):
        dispatch._pop_mode()
    for mode in modes:
        dispatch._push_mode(mode)
