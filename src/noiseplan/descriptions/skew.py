"""Label-skewed clients from one labelled dataset."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from noiseplan.arguments import Count, Must, Positive, shown, validated
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import Indices
from noiseplan.simulate.batches import is_indexable


@validated()
def split_by_label(
    dataset: Any,
    clients: Count,
    *,
    concentration: Positive = 0.5,
    seed: Annotated[int, Field(ge=0, lt=2**64), Must("an integer from 0 to 2**64 - 1")] = 0,
) -> list[Subset[Any]]:
    """Deal `(inputs, label)` records out to clients of equal size, give or take one. Each is dealt once.

    Args:
        concentration: A client's mix of labels is drawn from a Dirichlet distribution around the dataset's,
            with this mean parameter. 0.1 leaves a client two or three labels of ten, and 100 hardly any skew.

    Raises:
        NoiseplanError: If a label is not a whole number, or there are fewer records than clients.

    >>> [len(client) for client in split_by_label([(0.5, n % 3) for n in range(10)], 3)]
    [3, 3, 4]
    """
    if not is_indexable(dataset):
        raise NoiseplanError(
            f"dataset is a {type(dataset).__name__}. Pass a Dataset that has a length and can be indexed."
        )
    if clients > len(dataset):
        raise NoiseplanError(f"A dataset of {len(dataset):,} records cannot fill {shown(clients)} clients.")
    generator = np.random.default_rng(seed)
    _, labels, left = np.unique(_labels(dataset), return_inverse=True, return_counts=True)
    shuffled = generator.permutation(len(labels))
    by_label, ends = shuffled[np.argsort(labels[shuffled], kind="stable")], left.cumsum()
    shares = []
    for client in range(clients):
        counts = _draw(left, left.sum() // (clients - client), concentration, generator)
        rows = [by_label[ends[label] - left[label] :][: counts[label]] for label in np.flatnonzero(counts)]
        shares.append(Subset(dataset, generator.permutation(np.concatenate(rows)).tolist()))
        left = left - counts
    return shares


def _draw(left: Indices, size: int, concentration: float, generator: np.random.Generator) -> Indices:
    """A client's count of each label. Drawing around what is left keeps labels from running out early."""
    counts = np.zeros_like(left)
    while missing := size - counts.sum():
        free = np.flatnonzero(counts < left)
        spare = (left - counts)[free]
        mix = generator.dirichlet(np.clip(concentration * len(left) * spare / spare.sum(), 1e-12, 1e12))
        counts[free] += np.minimum(generator.multinomial(missing, mix), spare)
    return counts


def _labels(dataset: Any) -> Indices:
    try:
        whole = type(dataset) is TensorDataset
        records = [dataset.tensors] if whole else (dataset[row] for row in range(len(dataset)))
        targets = [target.tolist() if isinstance(target, Tensor) else target for _, target in records]
        labels = np.array(targets).reshape(len(dataset))
        if labels.dtype.kind in "biuf" and np.all(np.isfinite(labels) & (labels == labels.round())):
            return labels.astype(np.int64)
    except (TypeError, ValueError, LookupError):
        pass
    raise NoiseplanError(
        "split_by_label needs a dataset of (inputs, label) with one whole number as the label. For other "
        "targets, make each client's Dataset yourself."
    )
