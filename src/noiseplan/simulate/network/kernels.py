"""Switches off the fast kernels that a design cannot use, and puts each switch back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import backends
from torch.utils import checkpoint

from noiseplan.gradients.isolation.checkpoints import HELPERS


@contextmanager
def unfused() -> Iterator[None]:
    """Fused recurrent kernels have no second derivative, and cuDNN's have no first in eval mode."""
    with _switched(backends.mkldnn, "enabled", False), _switched(backends.cudnn, "enabled", False):
        yield


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """A checkpointed block runs once. By its second run, the model would hold another step's parameters."""

    def unrecorded(block: Any, *_: Any, **__: Any) -> Iterator[None]:
        yield

    direct = SimpleNamespace(apply=lambda block, _, *arguments: block(*arguments))
    with (
        _switched(checkpoint, HELPERS[0], unrecorded),
        _switched(checkpoint, HELPERS[1], direct),
    ):
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """For checks that compare gradients: TF32 rounds by about as much as they tolerate."""
    with ExitStack() as stack:
        stack.enter_context(_switched(backends.cudnn, "enabled", False))  # It convolves in TF32 by default.
        if hasattr(backends, "fp32_precision"):  # From torch 2.9. Once it is set, the older getter raises.
            for products in (backends.cuda.matmul, backends.mkldnn.matmul):  # type: ignore[attr-defined]
                if products.fp32_precision != "none":
                    stack.enter_context(_switched(products, "fp32_precision", "ieee"))
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _switched(backend: Any, name: str, value: object) -> Iterator[None]:
    """One switch alone. torch's own `flags` resets all of them, and its arguments differ by release."""
    before = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, before)
