"""Runs a full-size step on a CPU without its arithmetic.

A hollow tensor has memory that is never touched, and so costs none. Large tensors are hollow, as is whatever
is computed from one. When Python reads one, it gets what the same line read in a tiny model's real step.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from benchmarks.speed.large_models.roofline import by_name, targets, tensors_in

LARGE = 2**16
"""In entries."""
Answers = dict[tuple[str, int], list[np.ndarray]]
"""What each line read, in order."""


@dataclass
class Block:
    """What is known of a storage."""

    size: int
    is_hollow: bool = False
    is_on_device: bool = False


class Memory:
    """Follows each storage until it is freed."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self.live = self.peak = 0

    def __getitem__(self, tensor: Tensor) -> Block:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._blocks:
            self._blocks[key] = Block(storage.nbytes())
            weakref.finalize(storage, self._free, key)
        return self._blocks[key]

    def place(self, tensor: Tensor) -> None:
        """On the device."""
        if not (block := self[tensor]).is_on_device:
            block.is_on_device = True
            self.live += block.size
            self.peak = max(self.peak, self.live)

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key)
        self.live -= block.size * block.is_on_device


class Real:
    """Computes in full, and notes what each line reads."""

    def __init__(self) -> None:
        self.memory, self.answers = Memory(), Answers()

    def run(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        given = by_name(func, args, kwargs)
        if "mm" not in func.__name__ or not (dtype := given.pop("out_dtype", None)):
            return func(*args, **kwargs)
        # Only CUDA has these products.
        out = given.pop("out", None)
        operands = [value.to(dtype) for value in given.values() if isinstance(value, Tensor)]
        result = func.overloadpacket(*operands, **{k: given[k] for k in ("alpha", "beta") if k in given})
        return result if out is None else out.copy_(result)

    def before_reading(self, tensor: Tensor) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self.answers.setdefault(reading_line(), []).append(tensor.detach().double().numpy().copy())


class Hollow(Real):
    def __init__(self, answers: Answers) -> None:
        self.memory, self.answers = Memory(), answers
        self._layouts: dict[str, Any] = {}

    def run(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        given = by_name(func, args, kwargs)
        inputs, written = tensors_in(list(given.values())), targets(func, given)
        # The CPU has no kernels for CUDA's attention.
        is_hollow = any(self.memory[x].is_hollow for x in inputs) or "attention" in func.__name__
        if written:
            result = (
                written[0] if len(func._schema.returns) == 1 else tuple(written[: len(func._schema.returns)])
            )
            outputs = written
        else:
            outputs = tensors_in(result := tree_map_only(Tensor, untouched, self._layout(func, args, kwargs)))
        if not (is_hollow or any(x.is_floating_point() and x.numel() > LARGE for x in outputs)):
            return super().run(func, args, kwargs)
        for tensor in outputs:
            self.memory[tensor].is_hollow = True
        return result if func._schema.returns else None

    def before_reading(self, tensor: Tensor) -> None:
        """A line's last answer repeats. One that the tiny model never reached reads zeros, so that no
        record is taken for an exception."""
        left = self.answers.get(reading_line(), [np.zeros(1)])
        answer = left.pop(0) if left[1:] else left[0]
        if self.memory[tensor].is_hollow:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                tensor.data.copy_(torch.from_numpy(np.resize(answer, tensor.shape)))

    def _layout(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        """The result on the meta device, which is slow enough to be worth remembering."""
        key = repr((func, mapped(lambda x: (x.shape, x.stride(), x.dtype), (args, list(kwargs.items())))))
        if key not in self._layouts:
            options = {k: None if k == "generator" else mapped(on_meta, value) for k, value in kwargs.items()}
            if any(argument.name == "device" for argument in func._schema.arguments):
                options["device"] = "meta"
            self._layouts[key] = func(*mapped(on_meta, args), **options)
        return self._layouts[key]


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return [mapped(change, each) for each in value]
    return change(value) if isinstance(value, Tensor) else value


def on_meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def untouched(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


def reading_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith(("torch.", __package__)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
