"""Before its first use, each way of drawing on a device must reproduce the host's noise for a trial key."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from noiseplan.training.noise.device_normal import chacha_words, device_normal
from noiseplan.training.noise.fused import FusedPass, fused_words
from noiseplan.training.noise.host_normal import BLOCK, cipher_at, host_normal

KEY = 3**161
BLOCKS = range(2**32 - 64, 2**32 + 64)
"""Where the counter carries into its second word."""
SPAN = range(BLOCK * BLOCKS.start, BLOCK * BLOCKS.stop)


@cache
def tensors_work_on(device: torch.device) -> bool:
    return _passes(_try_tensors, device, "on the CPU and copied over")


@cache
def kernel_works_on(device: torch.device) -> bool:
    return device.type == "cuda" and _passes(_try_kernel, device, "by tensor operations, without Triton")


def _passes(trial: Callable[[torch.device], None], device: torch.device, instead: str) -> bool:
    try:
        trial(device)
    except torch.OutOfMemoryError:
        raise  # This says nothing of the next attempt.
    except Exception as error:  # Triton's import, its compilers and the driver each have their own.
        warnings.warn(
            f"Noise for {device} will be drawn {instead}, which is as private but slower. The cause is "
            f"{type(error).__name__}: {error}",
            stacklevel=2,
        )
        return False
    return True


def _try_tensors(device: torch.device) -> None:
    _check_words(chacha_words(KEY, BLOCKS, device))
    _check_values(device_normal(KEY, SPAN, torch.float32, device), host_normal(KEY, SPAN, np.float32))


def _try_kernel(device: torch.device) -> None:
    _check_words(fused_words(KEY, BLOCKS, device))
    weights, diagonal, scale = np.array([0.5, -0.25]), 0.75, 1.5
    for spans in ([range(4, 2100), SPAN], [range(3, 2100), SPAN[:-2]]):  # compiled apart, for their alignment
        white = np.concatenate([host_normal(KEY, span, np.float32) for span in spans])
        before = host_normal(KEY + 1, range(3 * len(white)), np.float32).reshape(3, -1)
        total, history = torch.tensor(before[0], device=device), torch.tensor(before[1:], device=device)
        fused = FusedPass(KEY, spans, history, 1, (weights, diagonal))
        fused.run(total, scale)
        noise = (white - weights @ before[1:]) / diagonal
        _check_values(torch.cat([total[None], history]), [before[0] + scale * noise, before[1], noise])
        if not fused.has_run():
            raise ArithmeticError("the kernel left no receipt.")


def _check_words(found: Tensor) -> None:
    expected = cipher_at(KEY, BLOCKS.start).random_raw(len(SPAN))
    if not np.array_equal(found.cpu().numpy(), expected.view(np.int64)):
        raise ArithmeticError("the cipher's integers differ from the CPU's.")


def _check_values(found: Tensor, expected: np.ndarray | list[np.ndarray]) -> None:
    if not np.allclose(found.cpu().numpy(), expected, rtol=0, atol=5e-5):
        raise ArithmeticError("the noise differs from the CPU's by more than rounding.")
