"""Losses in which each record is divided by its own count, and never by its batch's."""

from typing import Any, Literal

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError


def token_loss(
    outputs: Any,
    labels: Tensor,
    *,
    shift: bool = False,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Cross-entropy, averaged over each record's own labelled tokens and then over the records.

    A record with no labelled token has a loss of zero, and still counts as a record.

    Args:
        outputs: Logits of shape (records, ..., classes), or a model's output that has them as `.logits`.
        labels: Class indices, of the logits' shape without its last dimension.
        shift: Position t predicts label t + 1, as in a causal language model.
        ignore_index: The label of padding, and of any other token that is not scored.
        reduction: Over the records. "none" returns each record's loss.

    Raises:
        NoiseplanError: If the shapes do not fit, or `reduction` is unknown.

    >>> labels = torch.tensor([[1, 0, 1], [1, -100, -100]])
    >>> token_loss(torch.zeros(2, 3, 2), labels, reduction="none")
    tensor([0.6931, 0.6931])
    """
    logits = getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor):
        raise NoiseplanError("token_loss takes logits, or an output with .logits, and a tensor of labels.")
    if logits.shape[:-1] != labels.shape or labels.ndim < 1 + shift:
        raise NoiseplanError(
            f"token_loss needs logits of shape (records, tokens, classes) and labels of shape (records, "
            f"tokens), and got {tuple(logits.shape)} and {tuple(labels.shape)}. Do not flatten or transpose."
        )
    if reduction not in ("mean", "sum", "none"):
        raise NoiseplanError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    shape = len(labels), labels.shape[1:].numel()
    losses = torch.nn.functional.cross_entropy(
        widened(logits).flatten(0, -2), labels.flatten(), ignore_index=ignore_index, reduction="none"
    )
    own = losses.view(shape).sum(1) / (labels != ignore_index).reshape(shape).sum(1).clamp(min=1)
    return own if reduction == "none" else own.mean() if reduction == "mean" else own.sum()


def widened(values: Tensor) -> Tensor:
    """In at least single precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
