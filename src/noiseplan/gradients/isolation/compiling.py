"""Runs a compiled module inside a pass, in two stages.

First torch.compile captures the module's work on one record, as one graph, and guards the Python values
that it depends on. That graph is never run on the record. `graphs.py` maps it over the whole group, for the
user's backend. What cannot be captured runs uncompiled, and its parts are tried in turn.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C._functorch import is_batchedtensor
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils.checkpoint import _StopRecomputationError

from noiseplan.gradients.isolation.eager import Backend, requested_backend
from noiseplan.gradients.isolation.graphs import MappedGraph, NotCompiled
from noiseplan.gradients.isolation.passes import Pass
from noiseplan.gradients.operations import is_shard
from noiseplan.gradients.trees import tensors_in

_current = threading.local()
"""What the captured graph needs to know of the call that is under way."""
_SWITCHED_OFF = (
    "Some records run uncompiled: torch.compile is switched off, or has reached its limit of recompilations. "
    "Each length of record is compiled by itself, so pad them to a few lengths, as with pad_to_multiple_of."
)


class _SwitchedOff(Exception):
    pass


class Compiler:
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._captures: dict[tuple[type, int], Callable[..., Any]] = {}
        """By the module's class and the backend, so that a model's like blocks share their code."""
        self._refused: set[int] = set()

    def call(self, run: Pass, module: nn.Module, own: Backend | None, args: Any, kwargs: Any) -> Any:
        """`own` is the backend of `module.compile()`."""
        if not (run.is_mapped and torch.is_grad_enabled() and _get_current_function_mode_stack()[-1] is run):
            return module._call_impl(*args, **kwargs)
        # The pass remembers, because a checkpointed block must take the same way when it runs again.
        if module not in run.backends and (backend := own or requested_backend()):
            for part in module.modules():
                is_tried = id(part) not in self._refused and (part is module or part._modules)
                run.backends[part] = backend if is_tried else None
        # A part that is still sharded must be gathered by a call of its own, which a graph would skip.
        if (backend := run.backends.get(module)) and not any(map(is_shard, module.parameters())):
            try:
                return self._captured(run, module, backend, args, kwargs)
            except (torch.OutOfMemoryError, _StopRecomputationError):
                raise
            except (_SwitchedOff, FailOnRecompileLimitHit):
                run.backends |= dict.fromkeys(module.modules())
                self._warn("recompile", _SWITCHED_OFF)
            except Exception as error:  # If it is the model's own fault, it is raised again below.
                run.backends[module] = None
                self._refuse(module, error)
        return module._call_impl(*args, **kwargs)

    def _captured(self, run: Pass, module: nn.Module, backend: Backend, args: Any, kwargs: Any) -> Any:
        if (key := (type(module), id(backend))) not in self._captures:
            self._captures[key] = _capture(backend)
        with _pop_mode_temporarily(), run.outside(), _capture_settings():
            tensors = {id(x): x for x in (*tensors_in((args, kwargs)), *module.parameters())}
            with _as_first_record(run, list(filter(is_batchedtensor, tensors.values()))) as wholes:
                _current.run, _current.wholes = run, wholes
                try:
                    return self._captures[key](module, args, kwargs)
                finally:
                    _current.run = _current.wholes = None

    def _refuse(self, module: nn.Module, error: Exception) -> None:
        self._refused.add(id(module))
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0].rstrip(".")
        self._warn(
            "compile",
            f"{type(module).__name__} cannot be compiled as one graph for private training: {reason}. The "
            "result is the same. Its parts are compiled where they can be, and the rest runs uncompiled.",
        )


def _whole_call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    # Run as it stands, this would give every record the first one's result.
    if not torch.compiler.is_dynamo_compiling():
        raise _SwitchedOff
    return module._call_impl(*args, **kwargs)


def _capture(backend: Backend) -> Callable[..., Any]:
    def mapping(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        mapped = MappedGraph(graph, backend)
        return lambda *inputs: mapped(_current.run, _current.wholes, inputs)

    # torch keeps its graphs, and their limit, for each code object.
    fresh = FunctionType(_whole_call.__code__.replace(), globals())
    return torch.compile(fresh, backend=mapping, fullgraph=True, dynamic=False)


def _capture_settings() -> AbstractContextManager[Any]:
    """A record that runs uncompiled sees a hook that was added late, so the others must see it too.

    A call to a logger would break the graph. The model's first, uncompiled pass still logs.
    """
    config = torch._dynamo.config
    methods = (getattr(logging.Logger, name, None) for name in ("debug", "info", "warning", "warning_once"))
    ignored = config.ignore_logger_methods | set(filter(None, methods))
    return config.patch(skip_nnmodule_hook_guards=False, ignore_logger_methods=ignored)


@contextmanager
def _as_first_record(run: Pass, tensors: list[Tensor]) -> Iterator[dict[int, Tensor]]:
    """Turns each mapped tensor into its first record's, whatever holds it. Gives the wholes by their ids."""
    wholes = {id(x): run.whole(x) for x in tensors}
    firsts = [whole.detach()[0].requires_grad_(whole.requires_grad) for whole in wholes.values()]
    swapped = []
    try:
        for pair in zip(tensors, firsts, strict=True):
            torch._C._swap_tensor_impl(*pair)
            swapped.append(pair)
        yield wholes
        if any(x._backward_hooks for x in tensors):
            raise NotCompiled("it puts a hook on an input, which would reach only the first record")
    finally:
        for pair in swapped:
            torch._C._swap_tensor_impl(*pair)
