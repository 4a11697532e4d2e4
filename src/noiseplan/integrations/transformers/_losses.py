"""Keeps the other records of a batch out of a record's loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import widened
from noiseplan.integrations.opacus._draws import drawing_from

TRIAL_RECORDS = 32
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


@dataclass
class SmoothedLoss:
    """Stands in for Trainer's LabelSmoother, whose divisor cannot be split by record. torch's can."""

    epsilon: float

    def __call__(self, outputs: Any, labels: Tensor, shift_labels: bool = False, **_: Any) -> Tensor:
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
        if shift_labels:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return cross_entropy(widened(logits).flatten(0, -2), labels.flatten(), label_smoothing=self.epsilon)


def check_padding(dataset: Any, collate: Callable[[list[Any]], Any], loss: Any, is_half: bool) -> None:
    """Refuses a record whose `loss` changes when a longer record pads it. No clip would bound that."""
    with drawing_from(0):
        records = [dataset[index] for index in range(min(len(dataset), TRIAL_RECORDS))]
    batches = [_collated(collate, [record], 0) for record in records]
    sizes = [
        sum(values.numel() for values in batch.values() if isinstance(values, Tensor)) for batch in batches
    ]
    short, long = sizes.index(min(sizes)), sizes.index(max(sizes))
    if short == long:
        return
    pair = _collated(collate, [records[short], records[long]], 0)
    have_rows = [values.shape[:1] == (2,) for values in pair.values() if isinstance(values, Tensor)]
    if not any(have_rows):
        raise NoiseplanError(
            "data_collator packs several records into a row, where they cannot be clipped apart. Use one "
            "that pads each record to a row of its own, such as DataCollatorForSeq2Seq."
        )
    if not all(have_rows) or _draws(collate, [records[short], records[long]]):
        return  # The short record cannot be cut out, or its two maskings cannot be compared.
    with torch.no_grad():
        alone, padded = loss(batches[short]), loss(tree_map_only(Tensor, lambda values: values[:1], pair))
    tolerance = HALF_PRECISION_TOLERANCE if is_half else TOLERANCE
    if (alone - padded).abs().max() > tolerance * (alone.abs().max() + tolerance):
        raise NoiseplanError(
            "A record's loss changes when a longer record pads it, so one record would change the gradients "
            "of the others. Pad on the right, with an attention_mask and labels of -100. Or pad every record "
            'to one length, with padding="max_length".'
        )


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
