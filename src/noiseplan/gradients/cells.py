"""The rule for torch's recurrent cells, whose kernels torch.func cannot map.

A cell is two linear layers and some arithmetic. The arithmetic is run again, for the backprops of those two.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.gradients.factors import Dense, Gradients, Outer

CELLS = (nn.LSTMCell, nn.GRUCell, nn.RNNCell)


def cell_gradients(
    cell: nn.RNNCellBase, backprops: dict[int, Tensor], /, input: Tensor, hx: Any = None
) -> dict[str, Gradients]:
    """By the parameter's name. `backprops` are by place in the output, and the cell's arguments follow."""
    zeros = input.new_zeros(len(input), cell.hidden_size)
    hidden, memory = (zeros, zeros) if hx is None else (hx, zeros) if isinstance(hx, Tensor) else hx
    inputs, own = {"ih": input, "hh": hidden}, {name: p.to(input) for name, p in cell.named_parameters()}
    gates = [
        functional.linear(x, own[f"weight_{side}"], own.get(f"bias_{side}")).detach().requires_grad_()
        for side, x in inputs.items()
    ]
    with torch.enable_grad():
        outputs = _after_gates(cell, gates[0], gates[1], hidden, memory)
    pulled = torch.autograd.grad([outputs[place] for place in backprops], gates, list(backprops.values()))
    found: dict[str, Gradients] = {}
    for (side, x), backprop in zip(inputs.items(), pulled, strict=True):
        found[f"weight_{side}"] = Outer(backprop[None, :, None], x[None, :, None])
        found[f"bias_{side}"] = Dense(backprop[None])
    return found


def _after_gates(cell: nn.Module, new: Tensor, old: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    if isinstance(cell, nn.LSTMCell):
        enter, forget, candidate, leave = (new + old).chunk(4, 1)
        memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
        return [leave.sigmoid() * memory.tanh(), memory]
    if isinstance(cell, nn.GRUCell):
        reset, update, _ = (new + old).sigmoid().chunk(3, 1)
        candidate = (new.chunk(3, 1)[2] + reset * old.chunk(3, 1)[2]).tanh()
        return [candidate + update * (hidden - candidate)]
    return [(new + old).relu() if cell.nonlinearity == "relu" else (new + old).tanh()]
