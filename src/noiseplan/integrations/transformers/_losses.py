"""Keeps the other records of a batch out of a record's loss."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import widened
from noiseplan.integrations.opacus._divisors import HALF
from noiseplan.integrations.opacus._draws import drawing_from

TRIAL_RECORDS, MOST_RECORDS = 32, 512
TOLERANCE, HALF_PRECISION_TOLERANCE = 5e-3, 0.15
FAINT = 1e-4
"""A gradient this small is mostly round-off."""


@dataclass
class SmoothedLoss:
    """Stands in for Trainer's LabelSmoother, whose divisor cannot be split by record. torch's can."""

    epsilon: float

    def __call__(self, outputs: Any, labels: Tensor, shift_labels: bool = False, **_: Any) -> Tensor:
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
        if shift_labels:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return cross_entropy(widened(logits).flatten(0, -2), labels.flatten(), label_smoothing=self.epsilon)


def check_padding(dataset: Any, collate: Callable[[list[Any]], Any], model: nn.Module, loss: Any) -> None:
    """Refuses a record whose gradient changes when a longer record pads it. No clip would bound that.

    The loss itself says too little: under a new head it is nearly the same for any input.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters or not (records := _short_and_long(dataset, collate)):
        return
    pair = _collated(collate, records, 0)
    have_rows = [values.shape[:1] == (2,) for values in pair.values() if isinstance(values, Tensor)]
    if not any(have_rows):
        raise NoiseplanError(
            "data_collator packs several records into a row, where they cannot be clipped apart. Use one "
            "that pads each record to a row of its own, such as DataCollatorForSeq2Seq."
        )
    if not all(have_rows) or _draws(collate, records):
        return  # The short record cannot be cut out, or its two maskings cannot be compared.
    batches = _collated(collate, records[:1], 0), tree_map_only(Tensor, lambda values: values[:1], pair)
    with torch.enable_grad():
        alone, padded = (grad(loss(batch), parameters, materialize_grads=True) for batch in batches)
    # Accelerate leaves its autocast on a model that an earlier train() prepared.
    is_half = hasattr(model, "_original_forward") or any(p.dtype in HALF for p in model.parameters())
    change = _norm(widened(one) - widened(other) for one, other in zip(alone, padded, strict=True))
    if change > (HALF_PRECISION_TOLERANCE if is_half else TOLERANCE) * (_norm(alone) + FAINT):
        raise NoiseplanError(
            "A record's gradient changes when a longer record pads it, so one record would change the "
            "others'. Pad on the right, with an attention_mask and labels of -100. Or pad every record "
            'to one length, with padding="max_length".'
        )


def _short_and_long(dataset: Any, collate: Callable[[list[Any]], Any]) -> list[Any]:
    """From all over the dataset, which may be sorted by length. None if all that are read have one size."""
    by_size: dict[int, Any] = {}
    indices = np.random.default_rng(0).choice(len(dataset), min(len(dataset), MOST_RECORDS), replace=False)
    for count, index in enumerate(indices.tolist(), 1):
        with drawing_from(0):
            record = dataset[index]
        batch = _collated(collate, [record], 0)
        if _is_scored(batch):
            by_size[sum(values.numel() for values in batch.values() if isinstance(values, Tensor))] = record
        if count >= TRIAL_RECORDS and len(by_size) > 1:
            break
    return [by_size[min(by_size)], by_size[max(by_size)]] if len(by_size) > 1 else []


def _is_scored(batch: dict[str, Any]) -> bool:
    """A record with no label has no gradient to compare. A causal model never scores the first token."""
    if not isinstance(labels := batch.get("labels"), Tensor):
        return True
    is_by_token = labels.ndim == 2 and labels.shape == getattr(batch.get("input_ids"), "shape", None)
    return bool(((labels[:, 1:] if is_by_token else labels) != -100).any())


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(widened(tensor).norm()) for tensor in tensors))


def _collated(collate: Callable[[list[Any]], Any], records: list[Any], seed: int) -> dict[str, Any]:
    with drawing_from(seed):
        # Some collators pop from their records.
        batch = collate([dict(record) if isinstance(record, Mapping) else record for record in records])
    if not isinstance(batch, Mapping):
        raise NoiseplanError(
            f"data_collator returned a {type(batch).__name__}. Let it return a dict of the model's arguments."
        )
    return dict(batch)


def _draws(collate: Callable[[list[Any]], Any], records: list[Any]) -> bool:
    first, *others = (_collated(collate, records, seed) for seed in range(TRIAL_RECORDS))
    tensors = {key: values for key, values in first.items() if isinstance(values, Tensor)}
    return not all(torch.equal(values, other[key]) for key, values in tensors.items() for other in others)
