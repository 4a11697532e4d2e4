"""How a pass reaches the trained parameters, so that no gradient exists that is summed over records.

A trained parameter reaches the function only as a stand-in, which is either read by a layer of `layers.py` or
else is that record's own copy. Both end in a `Tap`.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._C._functorch import is_batchedtensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import Variable

from noiseplan.gradients import operations, rules
from noiseplan.gradients.isolation.state import State
from noiseplan.gradients.isolation.taps import Records, Report, Rule, Tap, Use


class Trained:
    """A model's trained parameters. `report` is handed their uses, whenever a backward pass reaches some."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], report: Report) -> None:
        self.model, self.parameters, self.report = model, list(parameters), report
        self.positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        self.values: list[Tensor] = []
        """What the layers compute with. A design puts tensors here that it can differentiate by."""
        self.anchor = torch.zeros((), requires_grad=True, device="cpu")
        self.writers: dict[int, Tapping] = {}
        """The pass that has constrained each parameter, by its id. Whoever takes the steps clears it."""
        self._repeated_in = -1
        self._tracked = {id(parameter) for parameter in parameters if parameter.requires_grad}
        self._slots = [
            (module._parameters, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if id(parameter) in self.positions
        ]
        self.refresh()

    def refresh(self) -> None:
        """A parameter may have been moved, or given other memory."""
        self.values = [parameter.detach() for parameter in self.parameters]

    def trains(self, tensor: Any) -> bool:
        """Whether it is one of the parameters, and has not been frozen for this pass."""
        return id(tensor) in self.positions and (tensor.requires_grad or id(tensor) not in self._tracked)

    @contextmanager
    def holding(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Puts other tensors in the parameters' places, so that a kernel that no mode sees gets them too."""
        held = [
            (holder, name, x)
            for holder, name, x in self._slots
            if holder.get(name) is x and self.trains(x) and not operations.is_shard(x)
        ]
        try:
            for holder, name, parameter in held:
                holder[name] = stand_ins[self.positions[id(parameter)]]  # type: ignore[assignment]
            yield
        finally:
            for holder, name, parameter in held:
                if holder.get(name) is stand_ins[self.positions[id(parameter)]]:
                    holder[name] = parameter

    def guard_backward(self) -> None:
        """When checkpointed blocks run again, what they leave in the model goes after the backward pass."""
        if (task := torch._C._current_graph_task_id()) not in (-1, self._repeated_in):
            self._repeated_in, state = task, State(self.model)
            Variable._execution_engine.queue_callback(state.restore)  # type: ignore[arg-type]


class Tapping:
    """The tensors of one group of records: their own, the whole group's, and the parameters' stand-ins."""

    def __init__(self, trained: Trained, records: Records) -> None:
        self.trained, self.records, self.size, self.is_mapped = (
            trained,
            records,
            len(records),
            len(records) > 1,
        )
        self.positions: dict[int, int] = {}
        """Of the trained parameters, by the ids of their stand-ins."""
        self.tainted: dict[int, weakref.ref[Tensor]] = {}
        """Under the map, the tensors that depend on a random draw. Otherwise, those of the record."""
        self.used: set[int] = set()
        """The ids of the weights that a layer has computed with."""
        self._level = 0
        self._stand_ins: dict[int, Tensor] = {}
        self._lent: set[int] = set()
        """The memory of the whole weights that stand for shards."""
        self._latest_cast: tuple[object, Tensor, Tensor] | None = None

    def outside(self) -> AbstractContextManager[None]:
        """For work on whole tensors, which have the group's records as their first dimension."""
        return temporarily_pop_interpreter_stack() if self.is_mapped else nullcontext()

    def whole(self, own: Tensor) -> Tensor:
        """From a tensor as the function sees it, to that of all the group's records."""
        if not is_batchedtensor(own):
            return own.expand(self.size, *own.shape)
        return _functorch.get_unwrapped(own).movedim(_functorch.maybe_get_bdim(own), 0)

    def own(self, whole: Tensor, is_drawn: bool = False) -> Tensor:
        """The reverse of `whole`."""
        own = _functorch._add_batch_dim(whole, 0, self._level) if self.is_mapped else whole.squeeze(0)
        if is_drawn or not self.is_mapped:
            self.tainted[id(own)] = weakref.ref(own)
        return own

    def is_tainted(self, tensor: Tensor) -> bool:
        return any((held := self.tainted.get(id(x))) and held() is x for x in (tensor, tensor._base))

    def _is_private(self, tensor: Tensor) -> bool:
        return is_batchedtensor(tensor) if self.is_mapped else self.is_tainted(tensor)

    def layer(
        self, compute: Callable[..., Tensor], inputs: Tensor, *parts: tuple[Any, Rule], is_cast: bool = False
    ) -> Tensor | None:
        """Runs a layer outside the map and taps it. `parts` are its weight and bias, each with its rule.

        If autocast would narrow its inputs, that is done first, so that the tap keeps the narrow copy alone.
        """
        positions = [self.positions.get(id(part)) for part, _ in parts]
        pairs = list(zip(positions, parts, strict=True))
        self.used.update(id(part if i is None else self.trained.parameters[i]) for i, (part, _) in pairs)
        values = [
            part if position is None else self.trained.values[position] for position, (part, _) in pairs
        ]
        if any(isinstance(x, Tensor) and is_batchedtensor(x) for x in values):
            return None
        found = {position: rule for position, (_, rule) in pairs if position is not None}
        if not found and not is_batchedtensor(inputs):
            return None
        with self.outside():
            whole, device = self.whole(inputs), inputs.device.type
            if is_cast and whole.dtype == torch.float32 and torch.is_autocast_enabled(device):
                whole = self._narrowed(inputs, whole, torch.get_autocast_dtype(device))
            outputs = compute(whole, *values)
            if found:
                [outputs] = self._tapped([found], None if positions[0] is None else whole, outputs)
        return self.own(outputs)

    def _narrowed(self, inputs: Tensor, whole: Tensor, dtype: torch.dtype) -> Tensor:
        """Layers that read the same input in turn, as attention's do, share one copy."""
        key = id(inputs), dtype, torch.is_grad_enabled(), whole.requires_grad
        if not self._latest_cast or self._latest_cast[0] != key:
            self._latest_cast = key, inputs, whole.to(dtype)  # `inputs` is held to keep its id.
        return self._latest_cast[2]

    @contextmanager
    def lending(self, wholes: dict[Tensor, Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Takes the whole values of some sharded parameters, and gives what to put in their places."""
        trained, memories = self.trained, set(map(operations.memory_of, wholes.values()))
        tapped = {
            x: trained.positions[id(x)] for x in wholes if trained.trains(x) and torch.is_grad_enabled()
        }
        before = {i: (trained.values[i], self._stand_ins.pop(i, None)) for i in tapped.values()}
        self._lent |= memories
        try:
            for parameter, position in tapped.items():
                trained.values[position] = wholes[parameter]
            self._make_stand_ins(list(tapped.values()))
            yield wholes | {parameter: self._stand_ins[position] for parameter, position in tapped.items()}
        finally:
            self._lent -= memories
            for position, (value, stand_in) in before.items():  # A tied parameter may be lent twice over.
                trained.values[position] = value
                self.positions.pop(id(self._stand_ins.pop(position, None)), None)
                if stand_in is not None:
                    self._stand_ins[position] = stand_in

    def _originals(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """Where no gradient flows, all records can share the parameter itself."""
        positions = ((id(x), self.positions.get(id(x))) for x in tensors)
        shared = self.trained.values if self._lent else self.trained.parameters
        return {key: shared[position] for key, position in positions if position is not None}

    def _new_stand_ins(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """For those that are trained parameters, by their ids."""
        if self.trained.positions.keys().isdisjoint(map(id, tensors)):
            return {}
        trained = (x for x in tensors if self.trained.trains(x) and not operations.is_shard(x))
        positions = {id(x): self.trained.positions[id(x)] for x in trained}
        self._make_stand_ins(list(positions.values()))
        return {key: self._stand_ins[position] for key, position in positions.items()}

    def _make_stand_ins(self, positions: Sequence[int]) -> None:
        if not (positions := [position for position in positions if position not in self._stand_ins]):
            return
        with self.outside():
            copies = (self.whole(self.trained.values[position]) for position in positions)
            copies = self._tapped([{position: rules.written} for position in positions], None, *copies)
        for position, copy in zip(positions, copies, strict=True):
            self._stand_ins[position] = stand_in = self.own(copy)
            self.positions[id(stand_in)] = position
            self.tainted.pop(id(stand_in), None)

    def _tapped(self, found: list[dict[int, Rule]], inputs: Tensor | None, *outputs: Tensor) -> Any:
        """`found` has, for each output, the rules that turn its backprop into gradients."""
        record = partial(_record, self.trained.report, found, self.records)
        return Tap.apply(record, self.trained.anchor.clone(), inputs, *outputs)


def _record(
    report: Report, found: list[dict[int, Rule]], records: Records, inputs: Any, backprops: Any
) -> None:
    pairs = zip(found, backprops, strict=True)
    report([Use(own, records, inputs, backprop) for own, backprop in pairs if backprop is not None])
