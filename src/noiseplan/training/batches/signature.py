"""A few numbers that tell whether two datasets hold the same records in the same order."""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from noiseplan.training.noise.draws import repeating_draws

MAX_RECORDS, MAX_BYTES = 10_000, 2**27
"""Reading may be slow, so past either limit the signature is of the records read so far."""
TOLERANCE = 1e-5
"""Features that were computed again, or on another device, differ in their last digits."""
_BLOCK_ENTRIES = 2**22


class Summary(BaseModel):
    """Of some records. A part is None if they have nothing of its kind, or it changes at each reading."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    exact: int | None = None
    """A checksum of integers and text."""
    projections: list[float] | None = None
    """Of all floating-point numbers, on fixed random directions."""
    norm: float = 0.0

    def agrees_with(self, other: "Summary") -> bool:
        if None not in (self.exact, other.exact) and self.exact != other.exact:
            return False
        if self.projections is None or other.projections is None:
            return True
        return bool(np.allclose(self.projections, other.projections, rtol=0, atol=TOLERANCE * self.norm))


class Signature(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    sample: Summary
    whole: Summary
    """Of every record, where they lie in tensors."""

    @classmethod
    def of(cls, dataset: Any) -> "Signature":
        # A dataset may augment with a generator of its own. What differs between two readings is left out.
        first, second = _read_sample(dataset), _read_sample(dataset)
        sample = Summary(
            exact=first.exact if first.exact == second.exact else None,
            projections=first.projections if first.projections == second.projections else None,
            norm=first.norm,
        )
        if sample.exact is None and sample.projections is None:
            warnings.warn(
                "The records change at each reading, or hold no numbers or text, so it cannot be checked "
                "that other ranks or a resumed run have the same ones in the same order. Let augmentations "
                "draw from the global generators of torch, NumPy or random.",
                stacklevel=2,
            )
        return cls(sample=sample, whole=_read_whole(dataset))

    def agrees_with(self, other: "Signature") -> bool:
        return self.sample.agrees_with(other.sample) and self.whole.agrees_with(other.whole)


class _Reader:
    def __init__(self) -> None:
        self.bytes_read = 0
        self._exact: int | None = None
        self._projections: Any = None
        self._square = 0.0
        self._directions = np.random.RandomState(0)  # NumPy never changes this stream.
        self._across = np.empty(0)

    def add(self, values: np.ndarray) -> None:
        """`values` has a row for each of one or more records."""
        self.bytes_read += values.nbytes
        if values.dtype.kind != "f":
            data = values.astype("<i8") if values.dtype.kind in "iub" else values
            self._exact = zlib.crc32(data.tobytes(), self._exact or 0)
            return
        rows = values.reshape(len(values), -1).astype(float)
        rows[~np.isfinite(rows)] = 0
        if len(self._across) < rows.shape[1]:
            self._across = np.random.RandomState(1).standard_normal(rows.shape[1])
        projections = rows @ self._across[: rows.shape[1]] @ self._directions.standard_normal((len(rows), 4))
        self._projections = projections if self._projections is None else self._projections + projections
        self._square += float(np.vdot(rows, rows))

    def summary(self) -> Summary:
        projections = None if self._projections is None else self._projections.tolist()
        return Summary(exact=self._exact, projections=projections, norm=self._square**0.5)


def _read_sample(dataset: Any) -> Summary:
    reader = _Reader()
    with repeating_draws():  # so that augmentations repeat
        for index in np.random.RandomState(0).permutation(len(dataset))[:MAX_RECORDS].tolist():
            for values in arrays_in(dataset[index]):
                reader.add(values[None])
            if reader.bytes_read > MAX_BYTES:
                break
    return reader.summary()


def _read_whole(dataset: Any) -> Summary:
    rows, reader = np.arange(len(dataset)), _Reader()
    while type(dataset) is Subset:
        rows, dataset = np.asarray(dataset.indices)[rows], dataset.dataset
    for field in dataset.tensors if type(dataset) is TensorDataset else ():
        for block in torch.from_numpy(rows).split(max(1, _BLOCK_ENTRIES // max(1, field[0].numel()))):
            reader.add(_as_array(field[block]))
    return reader.summary()


def arrays_in(record: Any) -> Iterator[np.ndarray]:
    if isinstance(record, Tensor):
        yield _as_array(record)
    elif isinstance(record, str | bytes):
        yield np.frombuffer(record.encode(errors="replace") if isinstance(record, str) else record, np.uint8)
    elif isinstance(record, int | float) or hasattr(record, "__array_interface__"):
        if (values := np.asarray(record)).dtype.kind != "O":
            yield values
    elif isinstance(record, list | tuple) and record and {type(x) for x in record} in ({int}, {float}):
        yield from arrays_in(np.asarray(record))
    elif isinstance(record, list | tuple):
        for field in record:
            yield from arrays_in(field)
    elif isinstance(record, Mapping):
        yield from arrays_in([record[key] for key in sorted(record, key=str)])
    elif is_dataclass(record):
        yield from arrays_in([getattr(record, name) for name in record.__dataclass_fields__])


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
