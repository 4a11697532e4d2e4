"""Tells whether evaluation records are the private ones, however they were selected or copied."""

import hashlib
from collections.abc import Mapping, Sized
from typing import Any, Literal

import numpy as np
from torch.utils.data import IterableDataset, Subset

from noiseplan.training.batches.units import records_in
from noiseplan.training.noise.draws import repeating_draws
from noiseplan.training.state.signature import arrays_in

MOST_PRIVATE, MOST_EVALUATED = 50_000, 2_000
"""Records to read of each. Larger datasets are sampled."""
LEAST_MATCHES = 3


class Overlap:
    """It takes half of the records to match, so a few that are in both datasets by chance change nothing."""

    def __init__(self, private: Any) -> None:
        self._private = records_in(private)
        self._digests: dict[tuple[str, ...], set[bytes]] = {}

    def of(self, evaluated: Any) -> Literal["certain", "likely"] | None:
        private, evaluated = self._private, records_in(evaluated)
        if evaluated is private or (isinstance(evaluated, Subset) and evaluated.dataset is private):
            return "certain"
        if (
            isinstance(evaluated, IterableDataset | Mapping)
            or not isinstance(evaluated, Sized)
            or not evaluated
        ):
            return None
        with repeating_draws():
            firsts = private[0], evaluated[0]  # type: ignore[index]
            are_dicts = all(isinstance(record, Mapping) for record in firsts)
            shared = tuple(sorted(firsts[0].keys() & firsts[1].keys())) if are_dicts else ()
            if not set(shared) - {"label", "labels", "attention_mask", "token_type_ids"} and are_dicts:
                return None
            if shared not in self._digests:
                self._digests[shared] = _digests(private, shared, MOST_PRIVATE)
            own = _digests(evaluated, shared, MOST_EVALUATED)
        matches, read_share = len(own & self._digests[shared]), min(1, MOST_PRIVATE / len(private))
        if not own or matches < max(len(own) * read_share / 2, min(len(own), LEAST_MATCHES)):
            return None
        return "certain" if matches >= len(own) / 2 else "likely"


def _digests(dataset: Any, keys: tuple[str, ...], most: int) -> set[bytes]:
    """Of the first records, which people select most often, and as many spread over the rest."""
    spread = np.linspace(0, len(dataset) - 1, min(len(dataset), most), dtype=int).tolist()
    found = set()
    for index in {*range(min(len(dataset), most // 10)), *spread}:
        record = dataset[index]
        if arrays := list(arrays_in([record.get(key) for key in keys] if keys else record)):
            found.add(hashlib.blake2s(b"".join(x.astype(float).tobytes() for x in arrays)).digest())
    return found
