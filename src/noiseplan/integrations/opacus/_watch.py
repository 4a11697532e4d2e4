"""Puts torch's operations on a batch under watch, from the loader to the step."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from noiseplan.integrations.opacus._divisors import HALF, Divisors
from noiseplan.privacy.plan import Plan

unwatched = torch._C.DisableTorchFunction
"""For our own work in the user's passes, which the watch would only slow down."""


class Watch:
    """Hands operations to `Divisors`, and keeps the batch's size out of a half-precision backward pass.

    A mean loss gives each record a gradient of 1 / rows. In half precision the number of rows would then
    decide how every record is rounded, and which overflow. So the pass runs at 1 / `steady_rows` instead.
    """

    def __init__(self, plan: Plan, divisors: Divisors, usual_rows: int, anchor: Tensor) -> None:
        self.divisors = divisors
        self.saw_half = False
        self._plan, self._rows, self._anchor = plan, divisors.lineages.rows, anchor
        self._steady_rows = 1 << usual_rows.bit_length()  # a power of two, so that dividing by it is exact
        self.backprop_scale: float = self.divisor_of([])
        """What turns the running pass's backprops into those of the records' own losses."""
        self.before_operation: Callable[[Any, Any, dict[str, Any]], None] = lambda *_: None
        self.before_backward: Callable[[list[Any]], None] = lambda _: None

    def start(self) -> None:
        """The user's loop has no block to put a `with` on, so the mode is stacked by hand."""
        if not (mode := _current_mode()):
            # Under the user's modes, whose blocks each end by popping the top. torch.device's stays lowest.
            stack = _get_current_function_mode_stack()
            stack.insert(sum(isinstance(other, DeviceContext) for other in stack), mode := _Mode())
            _restack(stack)
        mode.watches = [weakref.ref(self), *map(weakref.ref, mode.others(self))]

    def stop(self) -> None:
        if mode := _current_mode():
            mode.watches = list(map(weakref.ref, mode.others(self)))
            if not mode.watches:
                _restack([other for other in _get_current_function_mode_stack() if other is not mode])
                mode.stance.__exit__(None, None, None)

    def divisor_of(self, losses: list[Any]) -> int:
        """What the records' own losses were divided by."""
        return self._rows if self._is_mean(losses) else 1

    def _is_mean(self, losses: list[Any]) -> bool:
        lineage = self.divisors.lineages.of(losses[0]) if len(losses) == 1 else None
        are_rows_secret = self._plan.sampling.size_is_secret or self._plan.privacy_unit == "user"
        if lineage and lineage.reduction and are_rows_secret:
            # The plan's word for the loss may be a guess, and a wrong one would scale by the private size.
            return lineage.reduction == "mean"
        return self._plan.loss_reduction == "mean"

    def gain_for(self, losses: list[Any], leaves: list[Tensor]) -> float:
        """The factor on the losses that makes their divisor steady."""
        applies = self.saw_half and self._is_mean(losses) and any(leaf is self._anchor for leaf in leaves)
        return self._rows / self._steady_rows if applies else 1


class _Mode(TorchFunctionMode):
    """One for all of a thread's runs. It holds them weakly, since a run may be dropped before its step."""

    def __init__(self) -> None:
        self.watches: Sequence[weakref.ref[Watch]] = ()
        # Compiled code would hide its operations, and torch.compile fails on ours.
        self.stance = torch.compiler.set_stance("force_eager")

    def others(self, excluded: Watch | None = None) -> list[Watch]:
        return [watch for held in self.watches if (watch := held()) and watch is not excluded]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watches, kwargs = self.others(), kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            return _backward(watches, func, args, kwargs)
        if func is functional.l1_loss and "weight" not in kwargs:
            kwargs = kwargs | _dropped_weight()
        for watch in watches:
            if traced := watch.divisors.traced((*args, *kwargs.values())):
                watch.before_operation(func, args, kwargs)
                result = watch.divisors.run(func, args, kwargs, traced)
                break
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in HALF:
            for watch in watches:
                watch.saw_half = True
        return result


def _restack(modes: list[TorchFunctionMode]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def _current_mode() -> _Mode | None:
    return next((mode for mode in _get_current_function_mode_stack() if isinstance(mode, _Mode)), None)


def _backward(watches: list[Watch], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    losses, leaves = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]], []
    for watch in watches:
        watch.before_backward(losses)
    if any(watch.saw_half for watch in watches) and all(isinstance(loss, Tensor) for loss in losses):
        leaves = [leaf for node in graph_of(losses) if (leaf := getattr(node, "variable", None)) is not None]
    gain, hooks = math.prod(watch.gain_for(losses, leaves) for watch in watches), []
    for watch in watches:
        watch.backprop_scale = watch.divisor_of(losses) / gain
    if gain != 1:
        args = args[0] * gain if func is Tensor.backward else [loss * gain for loss in losses], *args[1:]
        # Whatever else the loss reaches, such as the inputs, gets the gradient that was asked for.
        hooks = [leaf.register_hook(lambda g: g if g is None else g / gain) for leaf in leaves]
    try:
        return func(*args, **kwargs)
    finally:
        for watch in watches:
            watch.backprop_scale = watch.divisor_of([])
        for hook in hooks:
            hook.remove()


def graph_of(tensors: list[Tensor]) -> Iterator[Node]:
    """Every node that a backward pass from `tensors` could reach."""
    waiting = list(seen := {tensor.grad_fn for tensor in tensors if tensor.grad_fn})
    while waiting:
        yield (node := waiting.pop())
        following = {other for other, _ in node.next_functions if other} - seen
        seen |= following
        waiting += following


def _dropped_weight() -> dict[str, Any]:
    """torch's l1_loss leaves its weight out when it hands itself to a mode, so it is read from the call."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not functional.l1_loss.__code__:
        frame = frame.f_back
    return {"weight": frame.f_locals["weight"]} if frame and "weight" in frame.f_locals else {}
