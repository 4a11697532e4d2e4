"""Adds up what reaches torch's dispatcher, as if the model were on a GPU."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tag, Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._ops import OpOverload
from torch.overrides import has_torch_function_unary
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.speed.large_models import roofline
from benchmarks.speed.large_models.hollow import Real, reading_line
from benchmarks.speed.large_models.roofline import by_name, targets, tensors_in

ALIASES = {"_unsafe_view", "lift_fresh", "set_", "unsafe_split", "unsafe_split_with_sizes"}


class Tally(TorchDispatchMode):
    """Every tensor is really on the CPU. One counts as on the device if it was placed there, was computed
    from one that is, or came from a factory and is no scalar. So AdamW's step counters stay on the host."""

    def __init__(self, runner: Real, most_bytes: float = math.inf) -> None:
        super().__init__()
        self.runner, self.memory, self._most_bytes = runner, runner.memory, most_bytes
        self.reset()

    def reset(self) -> None:
        self.seconds, self.calls, self.waits = Counter[str](), Counter[str](), Counter[str]()
        self.memory.peak = self.memory.live

    def charge(self, name: str, seconds: float) -> None:
        self.seconds[name] += seconds
        self.calls[name] += 1

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._counted(func, args, kwargs or {})

    def _counted(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view or Tag.inplace_view in func.tags or name in ALIASES or func.namespace == "profiler":
            return func(*args, **kwargs)
        given = by_name(func, args, kwargs)
        inputs = tensors_in(list(given.values()))
        if any(x.is_meta for x in inputs) or str(given.get("device")) == "meta":
            return func(*args, **kwargs)
        is_on_device = any(self.memory[x].is_on_device for x in inputs)
        if read := values_read(func, name, inputs):
            self._read(read)
        result = func(*args, **kwargs) if read else self.runner.run(func, args, kwargs)
        outputs = targets(func, given) or tensors_in(result)
        if not outputs or not (is_on_device or (not inputs and outputs[0].ndim)):
            return result
        for tensor in outputs:
            self.memory.place(tensor)
        for tensor in inputs:
            if tensor.ndim and not self.memory[tensor].is_on_device:  # It must have been sent there.
                self._wait()
                self.memory.place(tensor)
        if self.memory.live > self._most_bytes:
            raise torch.OutOfMemoryError
        if "empty" not in name:
            types = dict.fromkeys(str(x.dtype).removeprefix("torch.") for x in (*inputs[:1], outputs[0]))
            self.charge(f"{name} {' to '.join(types)}", roofline.seconds(func, given, result))
        return result

    def _read(self, tensors: list[Tensor]) -> None:
        if on_device := [x for x in tensors if self.memory[x].is_on_device]:
            self._wait()
        for tensor in on_device:
            self.runner.before_reading(tensor)

    def _wait(self) -> None:
        file, line = reading_line()
        self.waits[f"{Path(file).name}:{line}"] += 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also sees the copies between host and device that, on a CPU, never reach the dispatcher."""
        crossings = {"cpu": self._fetched, "tolist": self._fetched, "new_tensor": self._sent}
        methods = {name: self._crossing(getattr(Tensor, name), how) for name, how in crossings.items()}
        with patch.multiple(Tensor, **methods), self:
            yield

    def _crossing(self, method: Callable, how: Callable) -> Callable:
        @wraps(method)
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            # A function mode calls this again.
            is_plain = not (has_torch_function_unary(tensor) or is_functorch_wrapped_tensor(tensor))
            if is_plain and self.memory[tensor].is_on_device:
                return how(tensor, lambda x: method(x, *args, **kwargs))
            return method(tensor, *args, **kwargs)

        return call

    def _fetched(self, tensor: Tensor, method: Callable) -> Any:
        if tensor.numel():
            self._read([tensor])
        with _disable_current_modes():
            return method(tensor.clone())

    def _sent(self, like: Tensor, method: Callable) -> Tensor:
        self._wait()
        self.memory.place(tensor := method(like))
        return tensor


def values_read(func: OpOverload, name: str, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose values the host needs before it can go on."""
    if name == "index":
        return [x for x in inputs[1:] if x.dtype == torch.bool]
    is_read = {Tag.data_dependent_output, Tag.dynamic_output_shape} & set(func.tags)
    return inputs if is_read or name == "_linalg_check_errors" else []
