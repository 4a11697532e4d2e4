"""Puts torch's operations under watch, from the moment that a batch is handed out until its step."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, overrides
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import DeviceContext

from noiseplan.gradients import operations
from noiseplan.gradients.isolation.eager import Seeing
from noiseplan.gradients.losses import with_dropped_weight
from noiseplan.training.loop.marks import Mixed, is_public
from noiseplan.training.loop.safe import Call

if TYPE_CHECKING:
    from noiseplan.training.recorder import Recorder

_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def start(recorder: "Recorder") -> None:
    """The user's loop has no block to put a `with` on, so the modes are stacked by hand."""
    if not (watch := _current()):
        # Under the user's modes, whose blocks each end by popping the top. torch.device's stays lowest.
        stack = overrides._get_current_function_mode_stack()
        stack.insert(sum(isinstance(other, DeviceContext) for other in stack), watch := Watch())
        _restack(stack)
        _restack_dispatch([watch.tripwire, *dispatch._get_current_dispatch_mode_stack()])
    watch.runs = [weakref.ref(recorder), *map(weakref.ref, watch.recorders(recorder))]


def stop(recorder: "Recorder") -> None:
    if watch := _current():
        watch.runs = list(map(weakref.ref, watch.recorders(recorder)))
        if not watch.runs:
            _restack([x for x in overrides._get_current_function_mode_stack() if x is not watch])
            _restack_dispatch(
                [x for x in dispatch._get_current_dispatch_mode_stack() if x is not watch.tripwire]
            )


def runs() -> list["Recorder"]:
    return watch.recorders() if (watch := _current()) else []


@contextmanager
def lifted() -> Iterator[None]:
    """For work that is done on each record alone, or that is our own."""
    modes, others = overrides._get_current_function_mode_stack(), dispatch._get_current_dispatch_mode_stack()
    _restack([mode for mode in modes if not isinstance(mode, Watch)])
    _restack_dispatch([mode for mode in others if not isinstance(mode, Tripwire)])
    try:
        yield
    finally:
        _restack(modes)
        _restack_dispatch(others)


class Watch(Seeing):
    """One for all of a thread's runs. It holds them weakly, since a run may be dropped before its step."""

    def __init__(self) -> None:
        self.runs: list[weakref.ref[Recorder]] = []
        self.tripwire = Tripwire(self)

    def recorders(self, excluded: "Recorder | None" = None) -> list["Recorder"]:
        return [run for held in self.runs if (run := held()) and run is not excluded]

    def claimed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> "tuple[Recorder, Call] | None":
        """By the run whose batch the operation reads, or else by the latest."""
        calls = [(run, run.follower.call(func, args, kwargs)) for run in self.recorders() if run.follower]
        if len(calls) > 1:
            calls.sort(
                key=lambda pair: (all(is_public(mark) for _, mark in pair[1].marked), not pair[1].marked)
            )
        return calls[0] if calls else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = with_dropped_weight(func, kwargs or {})
        if operations.is_an_exchange(func):  # The tripwire sees which of its tensors it writes into.
            with lifted():
                for follower in filter(None, (run.follower for run in self.recorders())):
                    follower.before_exchange([*args, *kwargs.values()])
            return func(*args, **kwargs)
        with lifted():
            if torch._C._are_functorch_transforms_active():
                return self._transformed(func, args, kwargs)
            if not (claim := self.claimed(func, args, kwargs)):
                return func(*args, **kwargs)
            run, call = claim
            return run.differentiate(call) if func in _DIFFERENTIATING else run.follower.run(call)  # type: ignore[union-attr]

    def _transformed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The loop's own torch.vmap or torch.func.grad, whose wrapped tensors have no marks."""
        result = func(*args, **kwargs)
        tensors = [_bare(x) for x in operations.operands((*args, *kwargs.values())) if isinstance(x, Tensor)]
        for run in self.recorders():
            if not all(is_public(run.marks.of(x)) for x in tensors):
                for output in operations.operands([result]):
                    if isinstance(output, Tensor):
                        run.marks.spoil(_bare(output), Mixed.by("torch.func"))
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
                claim[0].follower.unseen(claim[1], result)  # type: ignore[union-attr]
            return result


def _stop_all() -> None:
    for recorder in runs():
        stop(recorder)


if hasattr(os, "register_at_fork"):  # A DataLoader's worker is no part of the loop.
    os.register_at_fork(after_in_child=_stop_all)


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
