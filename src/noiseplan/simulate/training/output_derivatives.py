"""Each record's loss, differentiated twice at the model's outputs, which are (paths, width, records)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map

from noiseplan.gradients.rules import is_patched

Loss = Callable[..., Tensor]
Derivatives = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The gradients, and what multiplies a change of each record's outputs by its Hessian."""


def closed_form(loss: Loss, targets: Any) -> Callable[[Tensor, Tensor], Derivatives] | None:
    """For the stock cross-entropies with no weights, whether they take the mean or the sum."""
    if not isinstance(targets, Tensor):
        return None
    if isinstance(loss, nn.Module) and (is_patched(loss) or loss._forward_hooks or loss._forward_pre_hooks):
        return None
    if type(loss) is nn.CrossEntropyLoss:
        is_plain = loss.weight is None and not loss.label_smoothing and loss.ignore_index < 0
        loss = functional.cross_entropy if is_plain else loss
    if type(loss) is nn.BCEWithLogitsLoss and loss.weight is None and loss.pos_weight is None:
        loss = functional.binary_cross_entropy_with_logits
    if loss is functional.cross_entropy and targets.dim() == 1:
        return _of_classes
    # With more outputs than one, the mean also divides by their number.
    return (
        _of_one_logit
        if loss is functional.binary_cross_entropy_with_logits and targets.shape[1:] == (1,)
        else None
    )


def by_autograd(loss: Loss, is_mean: bool, outputs: Tensor, targets: Any) -> Derivatives:
    """For a loss that takes each row as a record. Each path's records then count as more records."""
    paths, width, count = outputs.shape
    rows = outputs.mT.reshape(-1, width).detach().requires_grad_()
    with torch.enable_grad():
        total = loss(rows.clone(), tree_map(lambda values: torch.cat([values] * paths), targets))
        scale = torch.full_like(total, len(rows) if is_mean else 1)
        [gradient] = torch.autograd.grad(total, rows, scale, create_graph=True)

    def curvature(change: Tensor) -> Tensor:
        if not gradient.requires_grad:  # The loss is linear.
            return torch.zeros_like(change)
        [found] = torch.autograd.grad(gradient, rows, change.mT.reshape(-1, width), materialize_grads=True)
        return found.reshape(paths, count, width).mT.contiguous()

    return gradient.detach().reshape(paths, count, width).mT.contiguous(), curvature


def _of_classes(logits: Tensor, labels: Tensor) -> Derivatives:
    is_label = (labels == torch.arange(logits.shape[1], device=labels.device).unsqueeze(1)).to(logits)
    chances = logits.softmax(1).mul_(labels >= 0)  # An ignored label has no loss.

    def curvature(change: Tensor) -> Tensor:
        weighted = chances * change
        return weighted.addcmul_(chances, weighted.sum(1, keepdim=True), value=-1)

    return chances - is_label, curvature


def _of_one_logit(logits: Tensor, labels: Tensor) -> Derivatives:
    chances = logits.sigmoid()
    return chances - labels.T.to(logits), lambda change: (1 - chances).mul_(chances).mul_(change)
