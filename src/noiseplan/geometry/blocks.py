"""A layer's weight and bias as one matrix, with a row for each output unit and a column for each input."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.gradients.factors import Dense, Gradients, Outer

_WHITENABLE = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


@dataclass(frozen=True)
class Block:
    name: str
    weight: int
    bias: int | None
    """Positions among the trained parameters. The bias is the last column, as if its input were 1."""
    outputs: int
    width: int

    @property
    def positions(self) -> list[int]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def joined(self, gradients: Mapping[int, Gradients]) -> Dense | Outer:
        """The layer's own gradients, as those of its one matrix."""
        weight = gradients[self.weight]
        if isinstance(weight, Outer):  # The bias has the same backprops.
            return Outer(weight.backprops, self.with_bias_input(weight.activations))
        if self.bias is None:
            return Dense(weight.dense())
        rows, column = weight.dense().unflatten(2, (self.outputs, -1)), gradients[self.bias].dense()
        return Dense(torch.cat([rows, column.unsqueeze(3)], 3).flatten(2))

    def with_bias_input(self, inputs: Tensor) -> Tensor:
        return inputs if self.bias is None else functional.pad(inputs, (0, 1), value=1)


def blocks_of(model: nn.Module, trained: Sequence[Tensor]) -> list[Block]:
    """The layers that can be whitened, in the model's order. One that shares a parameter cannot."""
    position = {id(parameter): index for index, parameter in enumerate(trained)}
    holders = Counter(id(parameter) for layer in model.modules() for parameter in layer._parameters.values())
    blocks = []
    for name, layer in model.named_modules():
        own = {key: p for key, p in layer._parameters.items() if p is not None and id(p) in position}
        if (
            isinstance(layer, _WHITENABLE)
            and "weight" in own
            and all(holders[id(p)] == 1 for p in own.values())
        ):
            weight, bias = own["weight"], position[id(own["bias"])] if "bias" in own else None
            width = weight.shape[1:].numel() + (bias is not None)
            blocks.append(Block(name, position[id(weight)], bias, len(weight), width))
    return blocks
