"""Gaussian noise made on an accelerator, from a 256-bit key.

torch's own generators will not do. They keep 64 bits of a seed at most, and on CUDA a seed's values depend on
the model of GPU, so the ranks of one run could release the same sum under different noise. This is ChaCha8 in
plain tensor operations, whose bits are the same on every device.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from noiseplan.training.noise.randomness import ROUNDS

BLOCK_WORDS = 16


def device_normal(key: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Independent standard normal values, by Box and Muller's method. A key must be used only once."""
    pairs = -(-size // 2)
    words = chacha_words(key, -(-3 * pairs // BLOCK_WORDS), device).flatten()
    return _from_words(words[: 3 * pairs].view(3, pairs), dtype)[:size]


@cache
def works_on(device: torch.device) -> bool:
    """Whether the device computes what the CPU does. The cipher needs its integers to wrap around."""
    trial = 3**161, 4096, torch.float32
    try:
        found = device_normal(*trial, device).cpu()
    except NotImplementedError:
        return False
    return torch.allclose(found, device_normal(*trial, torch.device("cpu")), rtol=0, atol=1e-3)


def chacha_words(key: int, blocks: int, device: torch.device) -> Tensor:
    """The start of the key's stream, as int32 with a column for each block."""
    fixed = np.frombuffer(b"expand 32-byte k" + key.to_bytes(32, "little") + bytes(16), "<i4")
    start = torch.from_numpy(fixed.astype(np.int32)).to(device)[:, None]
    counter = torch.arange(blocks, dtype=torch.int32, device=device)
    state = start.repeat(1, blocks)
    state[12] = counter
    a, b, c, d = state.split(4)
    for number in range(ROUNDS):
        for first, second in ((16, 12), (8, 7)):
            d = _rotated(d.bitwise_xor_(a.add_(b)), first)
            b = _rotated(b.bitwise_xor_(c.add_(d)), second)
        turn = 1 if number % 2 else -1  # Rounds mix the columns and the diagonals in turn.
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    d[0] += counter
    return torch.cat([a, b, c, d]).add_(start)


def _rotated(words: Tensor, bits: int) -> Tensor:
    return (words >> 32 - bits).bitwise_and_(2**bits - 1).add_(words, alpha=2**bits)


def _from_words(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Two values from each column of three words. The radius takes 62 bits, so tails reach 9.3 deviations."""
    high, low = (words[:2] & 2**31 - 1).to(dtype)
    uniform = high.add_(low.add_(0.5), alpha=2.0**-31).mul_(2.0**-31)
    radius = uniform.log_().mul_(-2).clamp_(min=0).sqrt_()
    angle = words[2].to(dtype).mul_(math.pi * 2.0**-31)
    return torch.stack([angle.cos(), angle.sin()]).mul_(radius).flatten()
