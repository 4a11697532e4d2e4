"""Tells whether evaluation records are the private ones, however they were selected or copied."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping, Sized
from typing import Any, Literal

import numpy as np
from scipy.stats import binom
from torch.utils.data import IterableDataset, Subset

from noiseplan.training.batches.signature import arrays_in
from noiseplan.training.batches.units import records_in
from noiseplan.training.noise.draws import repeating_draws

MOST_PRIVATE, MOST_EVALUATED = 50_000, 2_000
"""Records to read of each. Larger datasets are sampled."""
CERTAIN, LIKELY = 0.5, 0.1
"""Shares of the evaluated records that must match, beyond those that would by chance."""
LEAST_MATCHES, CHANCE = 3, 1e-6
_NO_CONTENT = {"label", "labels", "attention_mask", "token_type_ids"}


class Overlap:
    def __init__(self, private: Any) -> None:
        self._private = records_in(private)
        self._digests: dict[tuple[str, ...], Counter[bytes]] = {}

    def warn_of(self, evaluated: Any) -> bool:
        """Returns whether it is certain that the records are private."""
        if found := self.of(evaluated):
            warnings.warn(
                "This evaluates on the private training records, with no noise, so the certificate does not "
                "cover its metrics or any choice made from them. Evaluate on public records.",
                stacklevel=3,
            )
        return found == "certain"

    def of(self, evaluated: Any) -> Literal["certain", "likely"] | None:
        private, evaluated = self._private, records_in(evaluated)
        (source, rows), (private_source, private_rows) = _unwrapped(evaluated), _unwrapped(private)
        if source is private_source and len(rows):  # Augmentations would hide this from the digests.
            return _verdict(np.isin(rows, private_rows).mean())
        is_indexed = hasattr(evaluated, "__getitem__") and not isinstance(
            evaluated, IterableDataset | Mapping
        )
        if not (is_indexed and isinstance(evaluated, Sized) and len(evaluated)):
            return None
        with repeating_draws():
            firsts = private[0], evaluated[0]  # type: ignore[index]
            are_dicts = all(isinstance(record, Mapping) for record in firsts)
            shared = tuple(sorted(firsts[0].keys() & firsts[1].keys())) if are_dicts else ()
            if are_dicts and not set(shared) - _NO_CONTENT:
                return None
            if shared not in self._digests:
                self._digests[shared] = _digests(private, shared, MOST_PRIVATE)
            known, own = self._digests[shared], _digests(evaluated, shared, MOST_EVALUATED)
        if not (known and own):
            return None
        # An independent record matches about as often as a private one has a twin.
        count, by_chance = own.total(), sum(n for n in known.values() if n > 1) / known.total()
        matches = sum(n for digest, n in own.items() if digest in known)
        if matches < min(count, LEAST_MATCHES) or binom.sf(matches - 1, count, by_chance) > CHANCE:
            return None
        return _verdict((matches / count - by_chance) / (1 - by_chance) * len(private) / known.total())


def _verdict(share: float) -> Literal["certain", "likely"] | None:
    return "certain" if share >= CERTAIN else "likely" if share >= LIKELY else None


def _unwrapped(dataset: Any) -> tuple[Any, np.ndarray]:
    """The dataset under any Subsets, and which of its records they pick."""
    rows = np.arange(
        len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else 0
    )
    while isinstance(dataset, Subset):
        rows, dataset = np.asarray(dataset.indices, dtype=int)[rows], dataset.dataset
    return dataset, rows


def _digests(dataset: Any, keys: tuple[str, ...], most: int) -> Counter[bytes]:
    """Of the first records, which people select most often, and more spread over the rest."""
    spread = np.linspace(0, len(dataset) - 1, min(len(dataset), most), dtype=int).tolist()
    found = Counter[bytes]()
    for index in {*range(min(len(dataset), most // 10)), *spread}:
        record = dataset[index]
        if arrays := list(arrays_in([record.get(key) for key in keys] if keys else record)):
            parts = (x.astype(float) if x.dtype.kind in "fiub" else x for x in arrays)
            found[hashlib.blake2s(b"".join(x.tobytes() for x in parts)).digest()] += 1
    return found
