"""The random streams of one training run."""

import hashlib
import secrets
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha

from noiseplan.errors import NoiseplanError


@dataclass(frozen=True)
class Randomness:
    """Independent NumPy streams under one 256-bit key (torch's CPU generator keeps only 32 bits of a seed).

    The key is never saved: a resumed run that repeated its noise on other gradients would expose them.
    """

    key: bytes = field(repr=False)
    secure: bool

    @classmethod
    def create(cls, *, secure: bool, insecure_seed: int | None) -> "Randomness":
        if insecure_seed is None:
            return cls(secrets.token_bytes(32), secure)
        if secure:
            raise NoiseplanError("secure=True and insecure_seed contradict each other. Pass only one.")
        if isinstance(insecure_seed, bool) or not isinstance(insecure_seed, Integral):
            raise NoiseplanError(f"insecure_seed must be an integer or None, not {insecure_seed!r}.")
        return cls(hashlib.sha256(str(insecure_seed).encode()).digest(), secure=False)

    def seed(self, purpose: str, step: int = 0) -> int:
        """256 bits that tell nothing of the key, or of any other purpose's or step's."""
        return int.from_bytes(hashlib.blake2s(f"{purpose} {step}".encode(), key=self.key).digest())

    def stream(self, purpose: str, step: int = 0) -> np.random.Generator:
        seed = self.seed(purpose, step)
        if self.secure:
            return np.random.Generator(ChaCha(key=seed, rounds=20))
        return np.random.Generator(np.random.PCG64DXSM(seed))

    def normal(self, step: int, size: int, dtype: Any, purpose: str = "noise") -> NDArray[np.floating]:
        """The standard normal vector z of one step."""
        stream = self.stream(purpose, step)
        if not self.secure:
            return stream.standard_normal(size, dtype=dtype)
        # As in Opacus's secure mode, a sum of four draws hides the gaps among one draw's possible values.
        total = stream.standard_normal(size)
        for _ in range(3):
            total += stream.standard_normal(size)
        return (total / 2).astype(dtype)
