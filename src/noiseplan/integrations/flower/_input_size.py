"""The size of a client's inputs, read as its own train function passes them to the model."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def input_sizes(shape: list[int] | None) -> Iterator[list[float]]:
    """Gains the root mean square of the first training batch at the layer whose weight has this shape."""
    found: list[float] = []
    if not (shape and (torch := sys.modules.get("torch"))):
        yield found
        return
    thread = threading.get_ident()  # The hook is global, and simulated clients may share a process.

    def look(layer: Any, inputs: tuple[Any, ...]) -> None:
        if found or threading.get_ident() != thread or not (inputs and torch.is_grad_enabled()):
            return
        is_plain = isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
        with suppress(RuntimeError):  # Under torch.func the values cannot be read.
            if is_plain and layer.weight.requires_grad and list(layer.weight.shape) == shape:
                found.extend(filter(None, [float(inputs[0].detach().float().square().mean().sqrt())]))

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        yield found
