"""torch's fused layers, written out in operations that can be mapped and differentiated twice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Hidden = tuple[Tensor, ...]
Gates = Callable[[Tensor, Tensor, Hidden], Hidden]
"""From the linear parts of the input and of the hidden state, and the state, to the next state."""


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    rows = functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counted = input != (-1 if padding_idx is None else padding_idx % len(weight))
    if offsets is not None:  # As a table with a row for each bag.
        bounds = offsets if include_last_offset else torch.cat([offsets, offsets.new_tensor([len(input)])])
        places = bounds[:-1, None] + torch.arange(max(1, int(bounds.diff().max())), device=input.device)
        is_inside = places < bounds[1:, None]
        places = places.where(is_inside, len(input))
        rows = functional.pad(rows, (0, 0, 0, 1))[places]
        counted = functional.pad(counted, (0, 1))[places]
    counted = counted.unsqueeze(-1)
    if mode == "max":
        return rows.where(counted, -torch.inf).amax(-2).where(counted.any(-2), 0)
    total = rows.where(counted, 0).sum(-2)
    return total if mode == "sum" else total / counted.sum(-2).clamp(min=1)


def _lstm(new: Tensor, old: Tensor, state: Hidden) -> Hidden:
    enter, forget, candidate, leave = (new + old).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(new: Tensor, old: Tensor, state: Hidden) -> Hidden:
    news, olds = new.chunk(3, -1), old.chunk(3, -1)
    candidate = (news[2] + (news[0] + olds[0]).sigmoid() * olds[2]).tanh()
    return (candidate + (news[1] + olds[1]).sigmoid() * (state[0] - candidate),)


def _tanh(new: Tensor, old: Tensor, state: Hidden) -> Hidden:
    return ((new + old).tanh(),)


def _relu(new: Tensor, old: Tensor, state: Hidden) -> Hidden:
    return ((new + old).relu(),)


def _cell(
    gates: Gates, input: Tensor, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = gates(functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _recurrent(gates: Gates, input: Tensor, hx: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
    """The arguments are those that `nn.RNNBase` passes. A packed sequence has others, and is left to it."""
    if isinstance(weights, Tensor) or not isinstance(settings[0], bool):
        return None
    has_biases, layers, dropout, training, is_bidirectional, batch_first = settings
    starts, ends = list(zip(*([hx] if isinstance(hx, Tensor) else hx), strict=True)), list[Hidden]()
    steps, count = input.transpose(0, 1) if batch_first else input, len(weights) // len(starts)
    for layer in range(layers):
        steps, sides = functional.dropout(steps, dropout, training) if layer else steps, []
        for order in (1, -1)[: 1 + is_bidirectional]:
            state, (w_ih, w_hh, *rest) = starts[len(ends)], weights[count * len(ends) :][:count]
            (b_ih, b_hh), outputs = rest[:2] if has_biases else (None, None), []
            for new in functional.linear(steps, w_ih, b_ih).unbind()[::order]:
                state = gates(new, functional.linear(state[0], w_hh, b_hh), state)
                state = (
                    (functional.linear(state[0], rest[-1]), *state[1:]) if count % 2 else state
                )  # proj_size
                outputs.append(state[0])
            ends.append(state)
            sides.append(torch.stack(outputs[::order]))
        steps = torch.cat(sides, 2)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.stack, zip(*ends, strict=True))


_GATES = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
UNFUSED: dict[Any, Callable[..., Any]] = {
    functional.embedding_bag: embedding_bag,
    **{getattr(torch, name): partial(_recurrent, gates) for name, gates in _GATES.items()},
    **{getattr(torch, f"{name}_cell"): partial(_cell, gates) for name, gates in _GATES.items()},
}
"""Each returns None for a call that it does not cover."""
