"""The node in the autograd graph at which a layer's call is recorded."""

from typing import Any

import torch
from torch import Tensor


class Tap(torch.autograd.Function):
    """Passes a layer's outputs through, and hands its inputs and backprops to `record` on the way back."""

    @staticmethod
    def forward(ctx: Any, record: Any, inputs: list[Any], anchor: Tensor, *outputs: Tensor) -> Any:
        ctx.record, ctx.others = record, [None if isinstance(leaf, Tensor) else leaf for leaf in inputs]
        ctx.save_for_backward(*(leaf.detach() if isinstance(leaf, Tensor) else None for leaf in inputs))
        ctx.set_materialize_grads(False)
        # Not the outputs themselves, which would become views that an in-place ReLU may not touch.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *backprops: Tensor | None) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        # A pass that wants only the inputs' gradients, as for an adversarial example, skips the anchor.
        trains = torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        ctx.record(
            [other if tensor is None else tensor for tensor, other in pairs],
            backprops if trains else [None] * len(backprops),
        )
        return None, None, None, *backprops
