"""Lends the global generators of torch, NumPy and `random` a state that comes from the run's secret.

Dropout and augmentations draw from these. If their draws were known, one more record would shift everyone
else's in a known way, and so move the clipped sum by far more than a clip.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

# The state of torch's CPU generator: a header that starts with the seed, then a Mersenne Twister's words.
_HEADER_WORDS, _TWISTER_WORDS = 3, 624
_FRESH_STATE = torch.Generator("cpu").manual_seed(0).get_state().numpy()


def _remembered(devices: Iterable[torch.device]) -> Callable[[], None]:
    """What puts every generator back as it is now."""
    cpu, numpy, python = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()  # noqa: NPY002
    on_devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore() -> None:
        torch.set_rng_state(cpu)
        for device, state in on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        np.random.set_state(numpy)  # noqa: NPY002
        random.setstate(python)

    return restore


class _Loan:
    """The user's states come back when the last borrower is done. Several runs may share a process."""

    def __init__(self) -> None:
        self._borrowers: set[object] = set()
        self._restore_users: Callable[[], None] | None = None
        self._lent_seed = 0

    def take(self, borrower: object, seed: int, devices: Iterable[torch.device] = ()) -> None:
        """Seeds every generator from the 256 bits of `seed`, until `give_back`."""
        accelerators = [device for device in devices if device.type != "cpu"]
        if self._restore_users is None or self._user_has_seeded:
            self._restore_users = _remembered(accelerators)
        self._borrowers.add(borrower)
        self._lent_seed = _seed_all(seed, accelerators)

    def give_back(self, borrower: object) -> None:
        self._borrowers.discard(borrower)
        if self._restore_users and not self._borrowers:
            if not self._user_has_seeded:  # a seed that was set in the meantime stands
                self._restore_users()
            self._restore_users = None

    @property
    def _user_has_seeded(self) -> bool:
        return torch.initial_seed() != self._lent_seed


GENERATORS = _Loan()


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """For reading records, which may happen on any device that is in use, or in a worker."""
    GENERATORS.take(borrower := object(), seed, _in_use())
    try:
        yield
    finally:
        GENERATORS.give_back(borrower)


@contextmanager
def repeating_draws() -> Iterator[None]:
    """The same known draws at each use. A batch that is in use gets its secret ones back afterwards."""
    restore = _remembered(_in_use())
    _seed_all(0, _in_use())
    try:
        yield
    finally:
        restore()


def _in_use() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.device("cuda", index) for index in range(count)]


def _seed_all(seed: int, accelerators: list[torch.device]) -> int:
    """Returns what torch.initial_seed() will. manual_seed is no use on the CPU, where it keeps 32 bits."""
    digest = hashlib.shake_128(seed.to_bytes(32)).digest(4 * (_TWISTER_WORDS + 20) + 8 * len(accelerators))
    words = np.frombuffer(digest, np.uint32)
    twister, for_numpy, for_python, rest = np.split(words, _TWISTER_WORDS + np.array([0, 8, 16]))
    cpu_seed, _, *device_seeds = rest.view(np.uint64).tolist()
    state = _FRESH_STATE.copy()
    state.view(np.uint64)[0] = cpu_seed
    state.view(np.uint64)[_HEADER_WORDS : _HEADER_WORDS + _TWISTER_WORDS] = twister
    torch.set_rng_state(torch.from_numpy(state))
    for device, device_seed in zip(accelerators, device_seeds, strict=True):
        fresh = torch.Generator(device).manual_seed(device_seed).get_state()
        torch.get_device_module(device).set_rng_state(fresh, device)
    np.random.seed(for_numpy)  # noqa: NPY002
    random.seed(for_python.tobytes())
    return int(cpu_seed)
