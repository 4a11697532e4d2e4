"""The random streams of one training run."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha

from noiseplan.errors import NoiseplanError
from noiseplan.training.noise.host_normal import ROUNDS, SECURE_ROUNDS, host_normal


@dataclass(frozen=True)
class Randomness:
    """Independent ChaCha streams under one 256-bit key. torch's own generators are not cryptographic.

    The key is never saved: a resumed run that repeated its noise on other gradients would expose them.
    """

    key: bytes = field(repr=False)
    secure: bool
    is_seeded: bool = False
    attempt: str = field(default_factory=lambda: secrets.token_hex(12), compare=False)
    """Names this start of the run. It is new under a seed too, and travels between ranks with the key."""

    @classmethod
    def create(cls, *, secure: bool, insecure_seed: int | None) -> "Randomness":
        if insecure_seed is None:
            return cls(secrets.token_bytes(32), secure)
        if secure:
            raise NoiseplanError("secure=True and insecure_seed contradict each other. Pass only one.")
        return cls(hashlib.sha256(str(insecure_seed).encode()).digest(), secure=False, is_seeded=True)

    def seed(self, purpose: str, step: int = 0) -> int:
        """256 bits that tell nothing of the key, or of any other purpose's or step's."""
        return int.from_bytes(hashlib.blake2s(f"{purpose} {step}".encode(), key=self.key).digest())

    def stream(self, purpose: str, step: int = 0) -> np.random.Generator:
        rounds = SECURE_ROUNDS if self.secure else ROUNDS
        return np.random.Generator(ChaCha(key=self.seed(purpose, step), rounds=rounds))

    def normal(
        self, step: int, size: int, dtype: Any, purpose: str = "noise", start: int = 0
    ) -> NDArray[np.floating]:
        """The standard normal vector z of one step, from entry `start` on."""
        return host_normal(self.seed(purpose, step), range(start, start + size), dtype, secure=self.secure)
