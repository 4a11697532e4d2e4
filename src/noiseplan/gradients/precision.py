"""Keeps clipping in true float32. TF32 or bfloat16 products would let a record add more than one clip."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_OPERATIONS = ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """torch has two ways to set precision, and fails to read the older one if they disagree."""
    settings = [found for name in _OPERATIONS if hasattr(found := _backend(name), "fp32_precision")]
    with ExitStack() as restore:
        restore.enter_context(torch.autocast(device.type, enabled=False))
        for each in settings:
            restore.callback(_put_back, each, each.fp32_precision)
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        for each in settings:
            each.fp32_precision = "ieee"
        yield


def _put_back(setting: Any, value: str) -> None:
    """A value that was only inherited must go on following its parent."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value


def _backend(name: str) -> Any:
    library, operation = name.split(".")
    return getattr(getattr(torch.backends, library), operation, None)
