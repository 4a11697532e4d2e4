"""What can be told of a loss by calling it on made-up numbers, and a loss that forgives a table's targets."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.descriptions import advisable
from noiseplan.errors import MODEL_FAILURES, NoiseplanError
from noiseplan.simulate.batch_forms import own_loss

Loss = Callable[..., Tensor]
_BINARY = (
    nn.BCEWithLogitsLoss | nn.BCELoss,
    functional.binary_cross_entropy_with_logits,
    functional.binary_cross_entropy,
)
_ON_CLASSES = nn.CrossEntropyLoss | nn.NLLLoss, functional.cross_entropy, functional.nll_loss


def behaves_as_regression(loss: Loss | None, shape: torch.Size) -> bool:
    """Whether it depends on the outputs less the targets alone. `shape` is that of one record's target."""
    if loss is None or advisable.is_regression(loss):
        return loss is not None
    zeros = torch.zeros(1, *shape, device="cpu")
    for outputs in (zeros.view(1, -1), zeros):
        try:
            with warnings.catch_warnings(action="ignore"):
                near, moved, far = (loss(outputs + a, zeros + b) for a, b in ((0, 1), (3, 4), (3, 1)))
            return bool(near.allclose(moved) and not near.allclose(far))
        except (NoiseplanError, *MODEL_FAILURES):
            continue
    return False


def labels_of(loss: Loss | None, outputs: Any, targets: Any) -> list[int] | None:
    """Those that the loss takes, if it is one of torch's on classes, and this batch has one for each row."""
    if advisable.is_among(loss, *_ON_CLASSES) and _has_one_label(outputs, targets):
        return [*range(outputs.shape[1]), getattr(loss, "ignore_index", -100)]
    return None


def _has_one_label(outputs: Any, targets: Any) -> bool:
    are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    return are_tensors and outputs.ndim == 2 and targets.numel() == len(outputs)


def forgiving(loss: Loss | None) -> Loss:
    """torch's own losses get targets of the type and shape that they need. A table's seldom are."""
    return own_loss if loss is None else partial(_matched, loss)  # A copy of a partial copies the loss too.


def _matched(loss: Loss, outputs: Any, targets: Any) -> Tensor:
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
        is_entrywise = advisable.is_regression(loss) or advisable.is_among(loss, *_BINARY)
        if is_entrywise and outputs.numel() == targets.numel():
            targets = targets.to(outputs.dtype).reshape(outputs.shape)
        elif advisable.is_among(loss, *_ON_CLASSES) and _has_one_label(outputs, targets):
            targets = targets.long().flatten()
    return loss(outputs, targets)
