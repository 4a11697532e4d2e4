"""Runs the model on an empty batch, which Poisson sampling can draw.

Many models fail on no rows (`view(n, -1)` does), so they get a blank one, which is ignored.
"""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


def with_blank_row(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.new_zeros(1, *t.shape[1:]) if t.shape[:1] == (0,) else t, inputs)


def without_blank_row(output: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t[:0] if t.shape[:1] == (1,) else t, output)
