"""Finds the logits inside the user's own loss, to count right answers or to change their temperature."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Marking(TorchFunctionMode):
    """Counts the right answers in any classification loss that the user's model or loss computes."""

    right = asked = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in (functional.cross_entropy, functional.nll_loss):
            scores, targets = arguments[:2]
            classes = min(1, scores.dim() - 1)
            labels = targets.argmax(classes) if targets.is_floating_point() else targets
            self._count((scores.argmax(classes) == labels)[labels != keywords.get("ignore_index", -100)])
        elif function in (functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy):
            threshold = 0.5 if function is functional.binary_cross_entropy else 0.0
            self._count((arguments[0] > threshold) == (arguments[1] > 0.5))
        return function(*arguments, **keywords)

    def _count(self, is_right: Tensor) -> None:
        self.right += int(is_right.sum())
        self.asked += is_right.numel()


class Sharpened(TorchFunctionMode):
    """Multiplies the logits of any cross-entropy that the user's loss computes."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor, self.found_logits = factor, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        if function in (functional.cross_entropy, functional.binary_cross_entropy_with_logits):
            self.found_logits, arguments = True, (arguments[0] * self.factor, *arguments[1:])
        return function(*arguments, **(keywords or {}))
