"""The noise of `host_normal`, in tensor operations that run on any device.

torch's own generators will not do. They keep 64 bits of a seed at most, and on CUDA a seed's values depend on
the model of GPU, so the ranks of one run could release the same sum under different noise.
"""

import math

import numpy as np
import torch
from torch import Tensor

from noiseplan.training.noise.host_normal import ROUNDS, covering


def device_normal(key: int, span: range, dtype: torch.dtype, device: torch.device) -> Tensor:
    blocks, wanted = covering(span)
    return _from_words(chacha_words(key, blocks, device), dtype)[wanted]


def chacha_words(key: int, blocks: range, device: torch.device) -> Tensor:
    """Those blocks of the key's stream, as int64."""
    fixed = np.frombuffer(b"expand 32-byte k" + key.to_bytes(32, "little") + bytes(16), "<i4")
    start = send(fixed.astype(np.int32), device)[:, None]
    counter = torch.arange(blocks.start, blocks.stop, device=device).view(torch.int32).view(-1, 2).T
    state = start.repeat(1, len(blocks))
    state[12:14] = counter
    a, b, c, d = state.split(4)
    for number in range(ROUNDS):
        for first, second in ((16, 12), (8, 7)):
            d = _rotated(d.bitwise_xor_(a.add_(b)), first)
            b = _rotated(b.bitwise_xor_(c.add_(d)), second)
        turn = 1 if number % 2 else -1  # Rounds mix the columns and the diagonals in turn.
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    d[:2] += counter
    return torch.cat([a, b, c, d]).add_(start).T.flatten().view(torch.int64)


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, because any other copy makes the host wait for a GPU's whole queue."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _rotated(words: Tensor, bits: int) -> Tensor:
    return (words >> 32 - bits).bitwise_and_(2**bits - 1).add_(words, alpha=2**bits)


def _from_words(words: Tensor, dtype: torch.dtype) -> Tensor:
    uniform = (words[::2] & 2**62 - 1).to(dtype).add_(0.5).mul_(2.0**-62)
    radius = uniform.log_().mul_(-2).clamp_(min=0).sqrt_()
    angle = words[1::2].to(dtype).mul_(math.pi * 2.0**-63)
    return torch.stack([angle.cos(), angle.sin()], 1).mul_(radius[:, None]).flatten()
