"""Lets `torch.utils.checkpoint` work inside a pass.

A checkpointed block runs again in the backward pass, when the map is long over. torch has no hook for that,
so while a pass runs, the two helpers that `checkpoint` looks up by name are ours.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.utils import checkpoint

_GENERATOR = "_checkpoint_without_reentrant_generator"
_IS_PACKED = hasattr(checkpoint, f"{_GENERATOR}_impl")
"""From torch 2.14, the block's arguments come as a tuple and a dict, and the settings by name."""
HELPERS = (_GENERATOR + "_impl" * _IS_PACKED, "CheckpointFunction")


@contextmanager
def repeating_blocks(resuming: Callable[[], Callable[[], AbstractContextManager[Any]]]) -> Iterator[None]:
    """`resuming` is called for each block, and gives what enters the pass again."""
    generator, function = (getattr(checkpoint, name) for name in HELPERS)
    code = generator.__code__

    def without_reentry(block: Callable[..., Any], /, *values: Any, **named: Any) -> Any:
        settings = values[: code.co_argcount - 1]
        args, kwargs = values if _IS_PACKED else (values[len(settings) :], named)
        resumed = resuming()

        def again(*_: Any) -> None:
            with resumed():
                block(*args, **kwargs)

        # torch reads their devices, for the generators that it must rewind.
        tensors = [get_unwrapped(x) if is_batchedtensor(x) else x for x in args if isinstance(x, Tensor)]
        stages = (
            generator(again, tensors, {}, **named) if _IS_PACKED else generator(again, *settings, *tensors)
        )
        with closing(stages):
            # Older versions of torch start with an operation that cannot be mapped.
            with temporarily_pop_interpreter_stack() if _are_functorch_transforms_active() else nullcontext():
                next(stages)
            yield
            yield from stages

    def with_reentry(block: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(block, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    if code is not without_reentry.__code__:  # Another model's pass may be running this one.
        vars(checkpoint).update(
            zip(HELPERS, (without_reentry, SimpleNamespace(apply=with_reentry)), strict=True)
        )
    try:
        yield
    finally:
        vars(checkpoint).update(zip(HELPERS, (generator, function), strict=True))
