"""Finds the logits inside the user's own loss, to count right answers or to change their temperature."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Marking(TorchFunctionMode):
    """Counts the right answers in any classification loss that the user's model or loss computes."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: list[Tensor] = []

    def counts(self, device: torch.device) -> Tensor:
        """The right answers, and all that were asked for."""
        return sum(self._counts, torch.zeros(2, device=device))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss):
            scores, targets = args[:2]
            classes = min(1, scores.dim() - 1)
            labels = targets.argmax(classes) if targets.is_floating_point() else targets
            self._count(scores.argmax(classes) == labels, labels != kwargs.get("ignore_index", -100))
        elif func in (functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy):
            threshold = 0.5 if func is functional.binary_cross_entropy else 0.0
            is_right = (args[0] > threshold) == (args[1] > 0.5)
            self._count(is_right, torch.ones_like(is_right))
        return func(*args, **kwargs)

    def _count(self, is_right: Tensor, is_asked: Tensor) -> None:
        self._counts.append(torch.stack([(is_right & is_asked).sum(), is_asked.sum()]))


class Sharpened(TorchFunctionMode):
    """Multiplies the logits of any cross-entropy that the user's loss computes."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor, self.found_logits = factor, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.binary_cross_entropy_with_logits):
            self.found_logits, args = True, (args[0] * self.factor, *args[1:])
        return func(*args, **(kwargs or {}))
