"""Refuses a dataset or an optimizer that a plan cannot run on."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from opacus.optimizers import DPOptimizer
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader, IterableDataset

from noiseplan.arguments import is_one_value, shown
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import check_covered, check_owned, trained_by


def dataset_length(dataset: object) -> int:
    if isinstance(dataset, DataLoader):
        raise NoiseplanError("make_private draws the batches itself. Pass loader.dataset, not a DataLoader.")
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise NoiseplanError(
            f"This {type(dataset).__name__} has the keys {', '.join(map(repr, list(dataset)[:3]))}, and no "
            'record 0. Pass one split, as in dataset["train"], or join columns with StackDataset(**columns).'
        )
    if is_one_value(dataset):
        raise NoiseplanError(f"The dataset must hold records, and is {shown(dataset)}. Load them first.")
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not indexed or not isinstance(dataset, Sized):
        if isinstance(dataset, Iterable):
            raise NoiseplanError(
                f"{type(dataset).__name__} is a stream, and the certificate needs batches drawn by index "
                "from all the records, which a shuffle buffer does not give. Pass a map-style Dataset. It "
                "need not fit in memory: load_dataset without streaming=True, or "
                "datasets.Dataset.from_generator(lambda: iter(stream)), keeps the records on disk."
            )
        raise NoiseplanError(
            f"Sampling needs len(dataset) and dataset[index], which {type(dataset).__name__} does not offer. "
            "Pass a map-style Dataset."
        )
    if not len(dataset):
        raise NoiseplanError("The dataset has 0 records. Check how it was loaded or filtered.")
    return len(dataset)


def trained_parameters(model: nn.Module, optimizer: Any) -> list[Tensor]:
    check_optimizer(optimizer)
    check_owned(model, parameters := trained_by(optimizer))
    check_covered(model, parameters)
    return parameters


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, DPOptimizer):
        raise NoiseplanError(
            f"{type(optimizer).__name__} clips and adds noise by rules of its own, and adaptive clipping or "
            "a second source of noise is outside the plan. Pass the plain torch optimizer."
        )
    if not isinstance(optimizer, optim.Optimizer) or isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise NoiseplanError(
            "Expected a torch optimizer that takes one dense gradient a step, such as SGD or AdamW, not "
            f"{type(optimizer).__name__}."
        )
