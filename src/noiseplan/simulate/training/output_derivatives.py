"""Each record's loss, differentiated twice at the model's outputs, which are (paths, width, records)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map

from noiseplan.simulate.network.functional import Loss
from noiseplan.simulate.training.chain import is_stock

Derivatives = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The gradients, and what multiplies a change of each record's outputs by its Hessian."""


def closed_form(loss: Loss, targets: Any) -> Callable[[Tensor, Tensor], Derivatives] | None:
    """For the stock cross-entropies with no weights, whether they take the mean or the sum."""
    if not isinstance(targets, Tensor) or (isinstance(loss, nn.Module) and not is_stock(loss)):
        return None
    if type(loss) is nn.CrossEntropyLoss:
        is_plain = loss.weight is None and not loss.label_smoothing and loss.ignore_index < 0
        loss = functional.cross_entropy if is_plain else loss
    if type(loss) is nn.BCEWithLogitsLoss and loss.weight is None and loss.pos_weight is None:
        loss = functional.binary_cross_entropy_with_logits
    if loss is functional.cross_entropy and targets.dim() == 1:
        return _of_classes
    # With more outputs than one, the mean also divides by their number.
    is_binary = loss is functional.binary_cross_entropy_with_logits and targets.shape[1:] == (1,)
    return _of_one_logit if is_binary else None


def is_entrywise(loss: Loss) -> bool:
    """Whether it is one of torch's own that scores each output by its own target."""
    if isinstance(loss, nn.Module):
        return type(loss) in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss) and is_stock(loss)
    return loss in (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


def by_autograd(total_loss: Loss, outputs: Tensor, targets: Any) -> Derivatives:
    """From the sum of each row's own loss. Each path's records count as more records."""
    paths, width, count = outputs.shape
    rows = outputs.mT.reshape(-1, width).detach().requires_grad_()
    with torch.enable_grad():
        total = total_loss(rows.clone(), tree_map(lambda values: torch.cat([values] * paths), targets))
        [gradient] = torch.autograd.grad(total, rows, create_graph=True)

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
