"""Maps a graph that was captured on one record over a whole group, and compiles the result.

The graph runs under an ordinary pass, which the backend traces through. A compiled graph can hold no `Tap`.
So each tapped layer adds zeros to its output, whose gradient is then the layer's backprop, and its input
becomes one more output of the graph.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._C._functorch import is_batchedtensor
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode

from noiseplan.gradients.isolation.eager import Backend
from noiseplan.gradients.isolation.passes import Group, Pass, is_shared_coin
from noiseplan.gradients.isolation.tapping import Trained
from noiseplan.gradients.isolation.taps import Rule, Tap, Use

SHARED, OWN, TRAINED = range(3)
"""An input is the same for all records, or has them as its first dimension, or is a parameter's stand-in."""


class NotCompiled(Exception):
    pass


class TappedLayer(NamedTuple):
    """What a trial run shows of one layer that needs a tap."""

    rules: dict[int, Rule]
    """By the parameter's place among the graph's inputs."""
    shape: torch.Size
    """Of one record's output."""
    dtype: torch.dtype
    device: torch.device
    keeps_inputs: bool


class MappedGraph:
    def __init__(self, graph: fx.GraphModule, backend: Backend) -> None:
        if any(isinstance(node.target, HigherOrderOperator) for node in graph.graph.nodes):
            raise NotCompiled("it holds a checkpoint, or another operation with a function of its own")
        if any(
            getattr(x.target, "__name__", x.target) in ("_get_data_attr", "set_") for x in graph.graph.nodes
        ):
            raise NotCompiled("it uses .data, through which a write would go unseen")
        self._graph, self._backend = graph, backend
        self._programs: dict[tuple[int, ...], _Program] = {}

    def __call__(self, run: Pass, wholes: dict[int, Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        """`wholes` has the group's tensors, by the ids of the inputs that stand for them."""
        if not all(id(x) in wholes or run.is_shared(x) for x in inputs):
            raise NotCompiled("it reads a tensor of the batch, or a parameter, that it does not hold")
        positions = [run.positions.get(id(x)) for x in inputs]
        kinds = tuple(
            TRAINED if position is not None else OWN if id(x) in wholes else SHARED
            for x, position in zip(inputs, positions, strict=True)
        )
        tensors = [wholes.get(id(x), x) for x in inputs]
        if kinds not in self._programs:
            self._programs[kinds] = _Program(self._graph, kinds, tensors, self._backend)
        program, kept = self._programs[kinds], list[Tensor]()
        run.used.update(id(x if i is None else run.trained.parameters[i]) for x, i in zip(inputs, positions))  # noqa: B905
        zeros = [
            torch.zeros((), dtype=layer.dtype, device=layer.device).expand(run.size, *layer.shape)
            for layer in program.layers
        ]
        if zeros:
            record = partial(_record, run, program.layers, positions, kept)
            zeros = Tap.apply(record, run.trained.anchor.clone(), None, *zeros)
        found = program(run.size, tensors, zeros)
        found = _handing_back(kept, found[len(program.is_own) :], found[: len(program.is_own)])
        is_drawn = program.draws or any(map(run.is_tainted, inputs))
        outputs = [run.own(x, is_drawn) if is_own else x for x, is_own in zip(found, program.is_own)]  # noqa: B905
        if run.results is not None:
            run.results += map(weakref.ref, outputs)
        return outputs


class _HandBack(torch.autograd.Function):
    """Saves the layers' inputs as autograd does, so that a checkpoint can drop them."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], inputs: Sequence[Tensor], *outputs: Tensor) -> Any:
        ctx.kept = kept
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *backprops: Tensor | None) -> Any:
        ctx.kept[:] = ctx.saved_tensors
        return None, None, *backprops


def _handing_back(kept: list[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """A backward pass through `outputs` first puts `inputs` in `kept`."""
    tracked = [x for x in outputs if x.requires_grad]
    passed = iter(_HandBack.apply(kept, inputs, *tracked) if tracked else ())
    return [next(passed) if x.requires_grad else x for x in outputs]


def _record(
    run: Pass, layers: list[TappedLayer], positions: list[Any], kept: list[Tensor], _: None, backprops: Any
) -> None:
    waiting, uses = iter(kept), []
    for layer, backprop in zip(layers, backprops, strict=True):
        inputs = next(waiting) if layer.keeps_inputs else None
        if backprop is not None:
            uses.append(Use({positions[i]: x for i, x in layer.rules.items()}, run.records, inputs, backprop))
    kept.clear()
    run.trained.report(uses)


@dataclass
class _Trace:
    outputs: list[Tensor] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    layers: list[TappedLayer] = field(default_factory=list)
    kept: list[tuple[Tensor, int]] = field(default_factory=list)
    """The tapped layers' inputs, each with its version at the time."""
    draws: bool = False


class _Program:
    """A graph, for inputs of given kinds. A first run on tensors with no data finds its tapped layers."""

    def __init__(
        self, graph: fx.GraphModule, kinds: tuple[int, ...], tensors: list[Tensor], backend: Backend
    ) -> None:
        if (size := next((len(x) for x, kind in zip(tensors, kinds, strict=True) if kind), None)) is None:
            raise NotCompiled("it reads neither the batch nor a trained parameter")
        with _modes_restored(tensors[0].device.type), FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = [mode.from_tensor(x.detach()) for x in tensors]
            versions = [(x, x._version) for x in fakes]
            trial = _traced(graph, kinds, size, fakes, None)
        if any(x._version != version for x, version in versions + trial.kept):
            raise NotCompiled("it writes into an input, a buffer or a parameter")
        self._kinds, self._sizes = kinds, set[int]()
        self.layers, self.is_own, self.draws = trial.layers, trial.is_own, trial.draws

        def mapped(records: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
            found = _traced(graph, kinds, records.shape[0], given[: len(kinds)], given[len(kinds) :])
            return *found.outputs, *(x.detach() for x, _ in found.kept)

        torch.compiler.allow_in_graph(mapped)

        def call(*given: Tensor) -> tuple[Tensor, ...]:
            return mapped(*given)

        # torch keeps its graphs for each code object. Only the size of the group varies from call to call.
        fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
        # The CPU's compiled dropout keeps 32 bits of its seed, and these draws must be secret.
        is_on_cpu = trial.draws and all(x.is_cpu for x in tensors)
        self._compiled = torch.compile(
            fresh, backend=partial(_with_torchs_draws, backend) if is_on_cpu else backend
        )

    def __call__(self, size: int, tensors: list[Tensor], zeros: Sequence[Tensor]) -> Any:
        """The first size gets code of its own. Once there is a second, one more graph serves them all."""
        self._sizes.add(size)
        records = torch.empty(size, 0, device="cpu")
        if len(self._sizes) > 1:
            for tensor in (records, *compress(tensors, self._kinds), *zeros):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._compiled(records, *tensors, *zeros)


@contextmanager
def _modes_restored(device: str) -> Iterator[None]:
    """A graph switches gradients and autocast by plain calls, which a failure leaves unmatched."""
    with torch.enable_grad(), torch.autocast(device, enabled=torch.is_autocast_enabled(device)):
        depth = torch.autocast_increment_nesting()
        try:
            yield
        finally:
            while torch.autocast_decrement_nesting() >= depth:
                pass


def _with_torchs_draws(backend: Backend, graph: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor import config

    with config.patch(fallback_random=True):
        return backend(graph, inputs)


def _traced(
    graph: fx.GraphModule,
    kinds: tuple[int, ...],
    size: int,
    tensors: Sequence[Tensor],
    zeros: Sequence[Tensor] | None,
) -> _Trace:
    trained = Trained(nn.Module(), [], lambda _: None)
    trained.parameters = trained.values = [
        x.detach()[0] if kind == TRAINED else x for x, kind in zip(tensors, kinds, strict=True)
    ]
    run = _Tracing(trained, size, zeros)
    with run.entered():
        with torch._C.DisableTorchFunction():
            inputs = [run.own(x) if kind else x for x, kind in zip(tensors, kinds, strict=True)]
            run.positions = {id(x): place for place, x in enumerate(inputs) if kinds[place] == TRAINED}
        outputs = graph(*inputs)
    run.trace.is_own, run.trace.draws = list(map(is_batchedtensor, outputs)), bool(run.tainted)
    run.trace.outputs = [run.whole(x) if is_batchedtensor(x) else x for x in outputs]
    return run.trace


class _Tracing(Pass):
    def __init__(self, trained: Trained, size: int, zeros: Sequence[Tensor] | None) -> None:
        super().__init__(trained, Group(np.arange(2), []))
        self.size, self.results, self.trace, self._zeros = size, None, _Trace(), zeros

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_shared_coin(func, args, kwargs or {}):
            raise NotCompiled("it tosses one coin for all records")
        return super().__torch_function__(func, types, args, kwargs)

    def _tapped(self, found: list[dict[int, Rule]], inputs: Tensor | None, *outputs: Tensor) -> Any:
        [rules], [output], place = found, outputs, len(self.trace.layers)
        self.trace.layers.append(
            TappedLayer(rules, output.shape[1:], output.dtype, output.device, inputs is not None)
        )
        if inputs is not None:
            self.trace.kept.append((inputs, inputs._version))
        return [output if self._zeros is None else output + self._zeros[place]]
