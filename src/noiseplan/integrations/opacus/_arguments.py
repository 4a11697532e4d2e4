"""Reads what a script gives Opacus's PrivacyEngine, and refuses what a plan cannot follow."""

import math
from typing import Any

from opacus.data_loader import DPDataLoader
from opacus.utils.uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, default_collate

from noiseplan.arguments import NonNegative, Positive, checked, is_a_list
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.checks import MAX_MULTIPLIER, MIN_MULTIPLIER
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.training.validation import check_optimizer, dataset_length

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)
_DEFAULTS_ONLY = {
    "batch_first": True,
    "clipping": "flat",
    "noise_generator": None,
    "rand_on_empty": False,
    "wrap_model": True,
}
_POISSON_SAMPLERS = UniformWithReplacementSampler, DistributedUniformWithReplacementSampler


def check_options(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _DEFAULTS_ONLY or repr(value) != repr(_DEFAULTS_ONLY[name]):
            raise NoiseplanError(
                f"A plan cannot follow {name}={value!r}. Leave it out, or see docs/from-opacus.md for what "
                "takes its place."
            )


def checked_multiplier(given: object) -> float:
    multiplier = checked("noise_multiplier", given, NonNegative)
    if not MIN_MULTIPLIER <= multiplier <= MAX_MULTIPLIER:
        raise NoiseplanError(
            f"noise_multiplier={multiplier:g} cannot be certified: it must be from {MIN_MULTIPLIER:g} to "
            f"{MAX_MULTIPLIER:g}. To train without noise, and so without privacy, leave out make_private."
        )
    return multiplier


def whole_clip(max_grad_norm: Any, clipping: str, optimizer: Optimizer) -> float:
    """The bound on a record's whole gradient, which is what Opacus scales its noise by."""
    if clipping == "flat":
        return checked("max_grad_norm", max_grad_norm, Positive)
    check_optimizer(optimizer)
    tensors = len(trained_by(optimizer))
    given = max_grad_norm if is_a_list(max_grad_norm) else []
    bounds = [checked("Each of max_grad_norm", bound, Positive) for bound in given]
    if len(bounds) != tensors or len(set(bounds)) != 1:
        raise NoiseplanError(
            f'clipping="per_layer" gives each of the {tensors} trained tensors the same bound. Pass '
            f'max_grad_norm=[bound] * {tensors}, or one number with clipping="flat".'
        )
    return bounds[0] * math.sqrt(tensors)


def sampling_of(loader: object, is_poisson: bool) -> Poisson | FixedOrder:
    if not isinstance(loader, DataLoader):
        raise NoiseplanError(f"data_loader must be a DataLoader, not {type(loader).__name__}.")
    records = dataset_length(loader.dataset)
    if isinstance(loader, DPDataLoader) and type(loader.batch_sampler) in _POISSON_SAMPLERS:
        return Poisson(batch_size=max(1, round(loader.sample_rate * records)), records=records)
    kind = Poisson if is_poisson else FixedOrder
    return kind(batch_size=_batch_size(loader, records), records=records)


def reading_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """For noiseplan's own `make_private`."""
    collate = loader.collate_fn
    if isinstance(loader, DPDataLoader):  # Its wrapper keeps a copy of the first batch.
        collate = getattr(collate, "wrapped_collator_fn", collate)
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return options | {"collate_fn": None if collate is default_collate else collate}


def _batch_size(loader: DataLoader[Any], records: int) -> int:
    """Over all ranks. Opacus drops a sampler without a word, and would train on what it leaves out."""
    sampler = loader.sampler
    if loader.batch_size and type(sampler) is DistributedSampler:
        return loader.batch_size * sampler.num_replicas
    if loader.batch_size and type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == records:  # type: ignore[arg-type]
        return loader.batch_size
    raise NoiseplanError(
        "The plan draws its own batches from the whole dataset, so it cannot follow this loader's sampler. "
        "Build the DataLoader with batch_size and no sampler. For some of the records, use a Subset."
    )
