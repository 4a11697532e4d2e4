"""Writes down the operations of one isolated pass, and repeats them at every step.

On a small model, the isolator's bookkeeping takes longer than the arithmetic. If Python reads nothing of a
record, every step does the same operations, so they can run without it, and for several paths at once.
"""

import random
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Gradients
from noiseplan.gradients.trees import tensors_in, with_tensors
from noiseplan.simulate.batches import Batch, records_in
from noiseplan.simulate.network.isolated import Isolated, refilled
from noiseplan.simulate.network.kernels import Replacing, full_precision
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.rehearsal import is_close

aten = torch.ops.aten
_WRITTEN_OUT: Any = get_decompositions(
    [aten.native_group_norm_backward, aten.silu_backward, aten.mish_backward]
)
"""These kernels have no derivative."""
_REWRITTEN = {
    aten.detach.default: aten.alias.default,  # The isolator's own would hide the derivative.
    aten.view.default: aten.reshape.default,  # Several paths may lie otherwise in memory than one.
    aten._unsafe_view.default: aten.reshape.default,
}


class _Trace(NamedTuple):
    graph: fx.GraphModule
    """From a point and a batch's tensors to the tensors of their gradients."""
    example: list[Gradients]
    draws: bool


@dataclass
class Traced:
    network: Isolated
    _traces: dict[int, _Trace] = field(default_factory=dict)
    """By the number of records."""

    @classmethod
    def of(cls, network: Isolated, point: Tensor, batch: Batch) -> "Traced | None":
        """If a trace gives the isolator's clipped sum and its derivative, at another point than its own."""
        traced, direction = cls(network), torch.randn_like(point)
        points = (point + 0.01 * direction).repeat(2, 1).requires_grad_()

        def step(way: Traced | Isolated, paths: int) -> tuple[Tensor, Tensor]:
            with seeded(point.device, 0):
                total = way.clipped_sum(points[:paths], batch, 1.0, True)
            return total.detach(), torch.autograd.grad(total.mv(direction).sum(), points)[0]

        with suppress(Exception), full_precision(point.device):  # Tracing can fail in any way.
            traced._traces[records_in(batch)] = _trace(network, point, batch)
            step(traced, 2)
            # Under vmap, dropout would draw other masks than the isolator does.
            alone = cls(network, {count: x._replace(draws=False) for count, x in traced._traces.items()})
            if all(map(is_close, step(alone, 1), step(network, 1))) and not network.changes_weights:
                return cls(network)  # The simulation traces again, with the user's own precision.
        return None

    def record_gradients(self, points: Tensor, batch: Batch) -> list[list[Gradients]]:
        """Each parameter's, as one cohort."""
        if (count := records_in(batch)) == 1:  # The isolator would not map it, and would read its values.
            twice = self.record_gradients(points, with_tensors(lambda x: torch.cat([x, x]), batch))
            return with_tensors(lambda values: values[:, :1], twice)
        if count not in self._traces:
            self._traces[count] = _trace(self.network, points[0], batch)
        graph, example, draws = self._traces[count]

        def gradients(point: Tensor) -> list[Tensor]:
            return graph.forward(point, *tensors_in(batch))

        if len(points) == 1 and not draws:
            return [refilled(example, gradients(points[0]))]
        # Paths differ in their noise alone, so they share dropout masks, whatever their company.
        found = torch.vmap(gradients, randomness="same")(points)
        return [refilled(example, (values.squeeze(1) for values in found))]

    def clipped_sum(self, points: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        return clipped_sum(self.record_gradients(points, batch)[0], clip, smooth)


def _trace(network: Isolated, point: Tensor, batch: Batch) -> _Trace:
    """Fails if another step could do something else. torch itself refuses to trace `item` and `bool`."""
    watched, states, example = copy(network), list[object](), list[Gradients]()

    def call_once(inputs: Any) -> Any:
        if states:  # The records did not pass together.
            _refuse()
        states.append(_python_states())
        return network.call(inputs)

    def gradients(point: Tensor, *tensors: Tensor) -> list[Tensor]:
        with Replacing({Tensor.tolist: _refuse, Tensor.numpy: _refuse}):
            [example[:]] = watched.record_gradients(point[None], refilled(batch, tensors))
        return list(tensors_in(example))

    watched.call = call_once
    with seeded(point.device, 0):
        graph = make_fx(gradients, _WRITTEN_OUT)(point.detach(), *tensors_in(batch))
        if states != [_python_states()]:
            _refuse()
    for node in graph.graph.nodes:
        node.target = _REWRITTEN.get(node.target, node.target)
    graph.recompile()
    tags = {tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ())}
    return _Trace(graph, example, torch.Tag.nondeterministic_seeded in tags)


def _python_states() -> object:
    """To compare. A trace would repeat a draw from these."""
    _, keys, *place = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(keys).tobytes(), place


def _refuse(*_: object) -> NoReturn:
    raise NoiseplanError("The model's operations depend on its records, or on a draw outside torch.")
