"""One step's noise in one launch: drawn, correlated, kept in the history and added to the sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.training.noise.device_normal import send
from noiseplan.training.noise.host_normal import covering, key_words

BLOCKS = 128
"""Of the cipher, for each program: one for each thread."""
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "sanitize_overflow": False}
"""Rounding must not vary with the width of the accesses, and the cipher's sums are meant to wrap around."""


class FusedPass:
    """Over contiguous float32 tensors whose last axis is the concatenation of `spans`."""

    def __init__(
        self, key: int, spans: Sequence[range], history: Tensor, slot: int, row: tuple[np.ndarray, float]
    ) -> None:
        self._history, self._row, self._programs = history, row, 0
        self._width = width = 1 if any(span.start % 4 or span.stop % 4 for span in spans) else 4
        table, size = [], 0
        for span in spans:
            table += [self._programs, span.start // width, span.stop // width, size // width]
            self._programs += -(-len(covering(span)[0]) // BLOCKS)
            size += len(span)
        # The kernel sets the first number, as a receipt.
        order = [0, len(history), slot, size // width, len(spans), *key_words(key).tolist(), *table]
        self._order = send(np.array(order, np.int64), history.device)

    def run(self, total: Tensor | None, scale: float) -> None:
        """Adds `scale` times the noise to `total`. With no total and a scale of 0, only the history moves."""
        weights, diagonal = self._row
        factors = send(np.array([scale, diagonal, *weights], np.float32), self._order.device)
        # The kernel touches neither stand-in.
        tensors = (factors if x is None or not x.numel() else x for x in (total, self._history))
        _launch("add_noise", self._programs, *tensors, self._order, factors, BLOCKS, self._width)

    def has_run(self) -> bool:
        """Waits for the device. A launched kernel runs to its end, or the device fails and this raises."""
        if self._order.is_cuda:
            torch.cuda.synchronize(self._order.device)  # The launch may have been on another stream.
        return bool(self._order[0])


def fused_words(key: int, blocks: range, device: torch.device) -> Tensor:
    """The kernel's `chacha_words`, for a power of two of blocks."""
    words = torch.empty(8 * len(blocks), dtype=torch.int64, device=device)
    inputs = (send(np.array(numbers, np.int64), device) for numbers in (key_words(key), blocks))
    _launch("write_words", 1, words, *inputs, len(blocks))
    return words


def _launch(name: str, programs: int, first: Tensor, *others: Any) -> None:
    from noiseplan.training.noise import kernel

    with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors lie.
        getattr(kernel, name)[(programs,)](first, *others, **OPTIONS)
