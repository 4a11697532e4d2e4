"""Public clients held as tensors, and their split into design, objective and selection parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import Indices
from noiseplan.simulate.batches import (
    HELD_OUT_SHARE,
    MAX_HELD_OUT,
    MIN_RECORDS,
    PublicData,
    collate,
    first_non_finite,
    is_indexable,
    most_records,
    take,
)
from noiseplan.simulate.objectives.kinds import FOLDS

MIN_WHOLE_CLIENTS = 10
"""With fewer clients, one or two held out would stand for nobody else, so records are held out instead."""


@dataclass(frozen=True)
class Clients:
    """`data.training` holds the records of the simulated clients, one client after another."""

    data: PublicData
    sizes: Indices

    @cached_property
    def starts(self) -> Indices:
        return self.sizes.cumsum() - self.sizes

    @classmethod
    def read(cls, datasets: Any, seed: int, device: torch.device, memory: int) -> "Clients":
        generator, most = np.random.default_rng(seed), most_records(datasets[0], memory)
        chosen = generator.permutation(len(datasets)).tolist()
        sizes = np.array([len(datasets[client]) for client in chosen])
        if sizes.max() > most:
            raise NoiseplanError(
                f"Public client {chosen[sizes.argmax()]} has {sizes.max():,} records, and a design holds "
                f"{most:,} in all (up to 100,000, within a quarter of Options(memory=)). Pass part of it."
            )
        sizes = sizes[sizes.cumsum() <= most]
        if sizes.sum() < MIN_RECORDS:
            raise NoiseplanError(f"Too few public clients fit in {memory:,} bytes. Raise Options(memory=).")
        owners = np.repeat(np.arange(len(sizes)), sizes)
        together: Any = ConcatDataset([datasets[client] for client in chosen[: len(sizes)]])
        records = collate(together, list(range(len(owners))), device)
        if (bad := first_non_finite(records)) is not None:
            raise NoiseplanError(
                f"Record {bad - sizes[: owners[bad]].sum()} of public client {chosen[owners[bad]]} holds NaN "
                "or infinity. Remove or repair it."
            )
        ranks = owners if len(sizes) >= MIN_WHOLE_CLIENTS else generator.permutation(len(owners))
        parts = ranks // round(HELD_OUT_SHARE * (ranks.max() + 1))
        training = np.flatnonzero(parts > 1)
        rows = [training, *(_in_folds(np.flatnonzero(parts == part), generator) for part in (0, 1))]
        data = PublicData(*(take(records, torch.from_numpy(part).to(device)) for part in rows))
        return cls(data, np.unique(owners[training], return_counts=True)[1])


def _in_folds(rows: Indices, generator: np.random.Generator) -> Indices:
    """Ordered so that a fold, which is every tenth record, is a run of clients: intervals then cover them."""
    folds = min(FOLDS, len(rows) // 2)
    kept = generator.choice(rows, min(len(rows), MAX_HELD_OUT) // folds * folds, replace=False)
    return np.sort(kept).reshape(folds, -1).T.flatten()


def check_clients(datasets: Any) -> None:
    if not is_indexable(datasets) or isinstance(datasets, Dataset | dict):
        raise NoiseplanError(
            f"public_clients is a {type(datasets).__name__}. Pass a list with a Dataset for each client "
            "(split_by_label makes one), or None to design from the server optimizer alone."
        )
    for client, dataset in enumerate(datasets):
        if not is_indexable(dataset):
            raise NoiseplanError(
                f"Public client {client} is a {type(dataset).__name__}. Pass a Dataset that has a length and "
                "can be indexed (for a DataLoader, its .dataset)."
            )
        if len(dataset) == 0:
            raise NoiseplanError(f"Public client {client} has no records. Leave it out, and set dropout=.")
    if (records := sum(map(len, datasets))) < MIN_RECORDS:
        raise NoiseplanError(
            f"The public clients have {records} records, and a design needs at least {MIN_RECORDS} so that "
            "some can be held out. Add clients, or pass None to design from the server optimizer alone."
        )
    collate(datasets[0], [0])
