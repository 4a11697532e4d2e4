"""Keeps clipping in true float32. TF32 or bfloat16 products would let a record add more than one clip."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """torch has no such switch for one thread. So a reduced precision that the user has set is put aside."""
    settings = (getattr(library, "matmul", None) for library in (torch.backends.cuda, torch.backends.mkldnn))
    newer: list[Any] = [x for x in settings if hasattr(x, "fp32_precision")]
    if all(x.fp32_precision in ("none", "ieee") for x in newer):
        newer = []
    with ExitStack() as restore:
        restore.enter_context(torch.autocast(device.type, enabled=False))
        for each in newer:
            restore.callback(_put_back, each, each.fp32_precision)
        with suppress(RuntimeError):  # torch fails to read its older setting if the newer one disagrees.
            if (before := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        for each in newer:
            each.fp32_precision = "ieee"
        yield


def _put_back(setting: Any, value: str) -> None:
    """A value that was only inherited must go on following its parent."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value
