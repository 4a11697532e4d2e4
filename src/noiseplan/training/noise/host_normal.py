"""Gaussian noise from a 256-bit key, in NumPy. This defines what every device must draw.

Entry i comes from block i // 8 of the key's ChaCha stream, so any part of a vector can be drawn by itself. A
block is four pairs of 64-bit words, and Box and Muller's method turns each pair into two neighbouring values.
The radius takes the low 62 bits of the first word, so tails reach 9.3 deviations. The angle takes the second.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha

ROUNDS, SECURE_ROUNDS = 8, 20
BLOCK = 8
"""The values, and the 64-bit words, in a block of the cipher."""
PIECE = 2**15
"""In entries: few enough to stay in the cache."""


def host_normal(key: int, span: range, dtype: Any, *, secure: bool = False) -> NDArray[np.floating]:
    """Those entries of the key's standard normal vector. A key must serve only one vector."""
    blocks, wanted = covering(span)
    values = np.empty(BLOCK * len(blocks), dtype)
    cipher = cipher_at(key, 4 * blocks.start, SECURE_ROUNDS) if secure else cipher_at(key, blocks.start)
    for start in range(0, len(values), PIECE):
        piece = values[start : start + PIECE]
        if secure:  # As in Opacus's secure mode, a sum of four draws hides the gaps among one draw's values.
            draws = _fill(np.empty(4 * len(piece)), cipher.random_raw(4 * len(piece)))
            piece[:] = np.einsum("bdv->bv", draws.reshape(-1, 4, BLOCK)).ravel() / 2
        else:
            _fill(piece, cipher.random_raw(len(piece)))
    return values[wanted]


def covering(span: range) -> tuple[range, slice]:
    """The blocks that hold the span, and its place among their values."""
    first, skipped = divmod(span.start, BLOCK)
    return range(first, -(-span.stop // BLOCK)), slice(skipped, skipped + len(span))


def key_words(key: int) -> NDArray[np.uint32]:
    return np.frombuffer(key.to_bytes(32, "little"), "<u4")


def cipher_at(key: int, block: int, rounds: int = ROUNDS) -> ChaCha:
    return ChaCha(key=key, counter=2 * BLOCK * block, rounds=rounds)  # randomgen counts 32-bit words.


def _fill(values: NDArray[Any], words: NDArray[np.uint64]) -> NDArray[Any]:
    signed = words.view(np.int64)
    uniform = ((signed[::2] & 2**62 - 1).astype(values.dtype) + 0.5) * 2.0**-62
    radius = np.sqrt(-2 * np.log(uniform))
    angle = signed[1::2].astype(values.dtype) * (math.pi * 2.0**-63)
    if values.dtype == np.float32:
        cosine, sine = np.cos(angle), np.sin(angle)
    else:  # In float64 those two would take nearly as long as the cipher.
        tangent = np.tan(angle / 2)
        factor = 2 / (1 + tangent * tangent)
        cosine, sine = factor - 1, factor * tangent
    np.multiply(radius, cosine, out=values[::2])
    np.multiply(radius, sine, out=values[1::2])
    return values
