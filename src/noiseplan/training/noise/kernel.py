"""The Triton code of `FusedPass`. Importing this needs Triton.

Every number arrives in a tensor. Triton would compile again for an integer argument that is 1, is divisible
by 16 or needs 64 bits, and a key's words are each of these at some step.
"""

import math

import triton
import triton.language as tl

from noiseplan.training.noise import host_normal

DOUBLE_ROUNDS = tl.constexpr(host_normal.ROUNDS // 2)
RADIANS = tl.constexpr(math.pi * 2.0**-63)


@triton.jit
def add_noise(
    total: tl.tensor,
    history: tl.tensor,
    order: tl.tensor,
    factors: tl.tensor,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program takes `BLOCKS` blocks of one span. `FusedPass` lays out `order` and `factors`."""
    program = tl.program_id(0).to(tl.int64)
    rows, slot, size = tl.load(order + 1), tl.load(order + 2), tl.load(order + 3) * WIDTH
    key, spans = order + 5, order + 13
    low, high = program * 0, tl.load(order + 4)
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(spans + 4 * middle) <= program
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    span = spans + 4 * low
    # Multiplying here shows the compiler that it may read `WIDTH` entries at once.
    start, stop, local = tl.load(span + 1) * WIDTH, tl.load(span + 2) * WIDTH, tl.load(span + 3) * WIDTH
    first = start // 8 + (program - tl.load(span)) * BLOCKS
    entries = first * 8 + tl.arange(0, 8 * BLOCKS)
    inside, places = (entries >= start) & (entries < stop), entries + (local - start)

    a, b, c, d, e, f, g, h = _block(key, first + tl.arange(0, BLOCKS))
    # Each join adds a last axis, so the four pairs are joined in the order 0, 2, 1, 3.
    radii, angles = tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h))
    uniform = (((radii << 2) >> 2).to(tl.float32) + 0.5) * 2.0**-62
    radius = tl.sqrt_rn(-2 * tl.log(uniform))
    angle = angles.to(tl.int64, bitcast=True).to(tl.float32) * RADIANS
    noise = tl.reshape(tl.join(radius * tl.cos(angle), radius * tl.sin(angle)), (8 * BLOCKS,))

    row = program * 0
    while row < rows:
        noise -= tl.load(history + row * size + places, inside) * tl.load(factors + 2 + row)
        row += 1
    noise, scale = tl.div_rn(noise, tl.load(factors + 1)), tl.load(factors)
    if rows > 0:
        tl.store(history + slot * size + places, noise, inside)
    if scale != 0:
        tl.store(total + places, tl.load(total + places, inside) + noise * scale, inside)
    if program == 0:
        tl.store(order, 1)


@triton.jit
def write_words(words: tl.tensor, key: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Shows the integers that `add_noise` draws from."""
    index = tl.arange(0, BLOCKS)
    a, b, c, d, e, f, g, h = _block(key, tl.load(blocks + index))
    joined = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    tl.store(words + tl.arange(0, 8 * BLOCKS), tl.reshape(joined, (8 * BLOCKS,)).to(tl.int64, bitcast=True))


@triton.jit
def _block(key: tl.tensor, counter: tl.tensor) -> tuple:
    """ChaCha's block for each counter, as eight 64-bit words."""
    s12, s13 = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    zero = s12 * 0
    s0, s1, s2, s3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    s4, s5, s6, s7 = _four(key, zero)
    s8, s9, s10, s11 = _four(key + 4, zero)
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, s12, s13, zero, zero
    for _round in tl.static_range(DOUBLE_ROUNDS):
        x0, x4, x8, x12 = _quarter(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter(x3, x4, x9, x14)
    a, b = _long(x0 + s0, x1 + s1), _long(x2 + s2, x3 + s3)
    c, d = _long(x4 + s4, x5 + s5), _long(x6 + s6, x7 + s7)
    e, f = _long(x8 + s8, x9 + s9), _long(x10 + s10, x11 + s11)
    return a, b, c, d, e, f, _long(x12 + s12, x13 + s13), _long(x14, x15)


@triton.jit
def _four(words: tl.tensor, zero: tl.tensor) -> tuple:
    a, b = zero + tl.load(words).to(tl.uint32), zero + tl.load(words + 1).to(tl.uint32)
    return a, b, zero + tl.load(words + 2).to(tl.uint32), zero + tl.load(words + 3).to(tl.uint32)


@triton.jit
def _quarter(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple:
    for half in tl.static_range(2):  # It rotates by 16 and 12 bits, then by 8 and 7.
        a += b
        d ^= a
        d = (d << (16 - 8 * half)) | (d >> (16 + 8 * half))
        c += d
        b ^= c
        b = (b << (12 - 5 * half)) | (b >> (20 + 5 * half))
    return a, b, c, d


@triton.jit
def _long(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (high.to(tl.uint64) << 32) | low.to(tl.uint64)
