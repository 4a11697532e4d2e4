"""One run of a function on a group of records: all at once under `torch.vmap`, or on a single record.

The function sees a batch of one record. A trained parameter reaches it only as a stand-in, which is either
read by a layer of `layers.py` or else is that record's own copy. Both end in a `Tap`, so no gradient exists
that is summed over records.
"""

import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting

from noiseplan.errors import NoiseplanError
from noiseplan.gradients import operations, rules
from noiseplan.gradients.isolation.checkpoints import repeating_blocks
from noiseplan.gradients.isolation.eager import Backend, Seeing
from noiseplan.gradients.isolation.layers import LAYERS
from noiseplan.gradients.isolation.state import Change, State, is_equal, kept
from noiseplan.gradients.isolation.taps import Records, Rule, Tap, Use
from noiseplan.gradients.isolation.unfused import UNFUSED
from noiseplan.gradients.losses import own_mean, reduction_of, with_dropped_weight

if TYPE_CHECKING:
    from noiseplan.gradients.isolation.isolator import Isolator

Surrounding = Callable[[], AbstractContextManager[None]]
REPLACED = (
    "A checkpointed block reads a tensor of the batch that was set after its forward pass. Give the tensor "
    "to the model as an argument."
)
EXCHANGED = (
    "The model or its loss exchanges tensors with another process, whose batch holds other records. Clipping "
    "cannot bound that. Compute each record's loss from that record alone."
)
_FACTS = {"shape", "size", "ndim", "dim", "dtype", "device"}
"""Of a record's own tensor, these need no check. They are many of a model's calls."""
_warn_of_fallback = _functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]


class Disagreement(BaseException):
    """Python read a value that differs between records. It passes any `except Exception` in the model."""

    def __init__(self, answers: np.ndarray) -> None:
        super().__init__("Python reads a value that differs between records")
        self.answers = answers
        """Equal for the records that agree."""


class Unannounced(BaseException):
    """The function has reached a tensor of the batch that it was not given, such as an attribute."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Pass(Seeing):
    def __init__(self, isolator: "Isolator", records: Records, state: State | None, has_read: bool) -> None:
        """With a `state`, the function may run the model's modules."""
        self.records, self.size, self.is_mapped = records, len(records), len(records) > 1
        self.backends: dict[nn.Module, Backend | None] = {}
        """For the modules that the function has asked to compile."""
        self.isolator, self._state, self._level = isolator, state, 0
        self._stand_ins: dict[int, Tensor] = {}
        self.positions: dict[int, int] = {}
        """Of the trained parameters, by the ids of their stand-ins."""
        self.tainted: dict[int, weakref.ref[Tensor]] = {}
        """Under the map, the tensors that depend on a random draw. Otherwise, those of the record."""
        self._has_read = has_read
        """Whether Python may know some of a record's values."""
        self._substitutes: dict[int, Tensor] = {}
        """The record's own tensors, by the ids of the batch's."""
        self._replaced: Sequence[Tensor] = ()
        self._is_of_the_batch = isolator.is_of_the_batch if state else None
        self.results: list[weakref.ref[Tensor]] | None = []
        """What the function has computed under the map. None if a checkpointed block will need it again."""
        self.used: set[int] = set()
        self._lent: set[int] = set()
        """The memory of the whole weights that stand for shards."""
        self._latest_cast: tuple[object, Tensor, Tensor] | None = None
        self._surroundings: list[Surrounding] = []
        self._left: list[Change] = []
        """What the function set on the model, for the blocks that will run again."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_latest_cast", None)
            if self.is_mapped:
                lazy_load_decompositions()
                _warn_of_fallback(False)  # The map's fallback is still the fastest way.
                stack.callback(_warn_of_fallback, True)
                self._level = stack.enter_context(vmap_increment_nesting(self.size, "different"))
            if self._state and torch.is_grad_enabled():
                self.isolator.guard_backward()
                self._new_stand_ins(self.isolator.parameters)
                stack.enter_context(self.isolator.holding(self._stand_ins))
                stack.enter_context(repeating_blocks(self._resuming))
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(self)
            yield

    def substitute(self, wholes: Sequence[Tensor], own: Sequence[Tensor]) -> None:
        self._substitutes = dict(zip(map(id, wholes), own, strict=False))
        self._replaced = wholes  # Or else a block that runs again could meet new tensors under their ids.

    def _resuming(self) -> Callable[[], AbstractContextManager[None]]:
        self.results = None
        return partial(self._resumed, list(self._surroundings))

    def finish(self) -> list[Change]:
        """Takes out of the model whatever the function left there."""
        changes = self._state.restore() if self._state else []
        if self._state and self.results is None:
            self._left = [change for change in changes if not self._state.is_saved(change)]
        return changes

    @contextmanager
    def _resumed(self, surroundings: list[Surrounding]) -> Iterator[None]:
        """A block that runs again must find its own records' attributes on the model, not the batch's."""
        with self.entered(), ExitStack() as stack:
            for surrounding in surroundings:
                stack.enter_context(self.surrounded(surrounding))
            try:
                for change in self._left:
                    change.redo()
                yield
            except Unannounced:
                raise NoiseplanError(REPLACED) from None
            finally:
                for change in self._left:
                    change.undo()

    @contextmanager
    def surrounded(self, surrounding: Surrounding) -> Iterator[None]:
        """Enters it now, and again for any block that is checkpointed meanwhile."""
        with surrounding():
            self._surroundings.append(surrounding)
            try:
                yield
            finally:
                self._surroundings.pop()

    @contextmanager
    def lending(self, wholes: dict[Tensor, Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Takes the whole values of some sharded parameters, and gives what to put in their places."""
        isolator, memories = self.isolator, set(map(operations.memory_of, wholes.values()))
        trained = {
            x: isolator.positions[id(x)] for x in wholes if isolator.trains(x) and torch.is_grad_enabled()
        }
        before = {i: (isolator.values[i], self._stand_ins.pop(i, None)) for i in trained.values()}
        self._lent |= memories
        try:
            for parameter, position in trained.items():
                isolator.values[position] = wholes[parameter]
            self._make_stand_ins(list(trained.values()))
            yield wholes | {parameter: self._stand_ins[position] for parameter, position in trained.items()}
        finally:
            self._lent -= memories
            for position, (value, stand_in) in before.items():  # A tied parameter may be lent twice over.
                isolator.values[position] = value
                self.positions.pop(id(self._stand_ins.pop(position, None)), None)
                if stand_in is not None:
                    self._stand_ins[position] = stand_in

    def outside(self) -> AbstractContextManager[None]:
        """For work on whole tensors, which have the group's records as their first dimension."""
        return temporarily_pop_interpreter_stack() if self.is_mapped else nullcontext()

    def whole(self, own: Tensor) -> Tensor:
        if not _functorch.is_batchedtensor(own):
            return own.expand(self.size, *own.shape)
        return _functorch.get_unwrapped(own).movedim(_functorch.maybe_get_bdim(own), 0)

    def own(self, whole: Tensor, is_drawn: bool = False) -> Tensor:
        own = _functorch._add_batch_dim(whole, 0, self._level) if self.is_mapped else whole.squeeze(0)
        if is_drawn or not self.is_mapped:
            self.tainted[id(own)] = weakref.ref(own)
        return own

    def strays(self) -> list[Tensor]:
        """What a hook has kept of a finished pass. From the map, each becomes the group's ordinary tensor."""
        held = self.tainted.values() if not self.is_mapped else self.results or ()
        found = [x for each in held if (x := each()) is not None]
        self.results = None
        if self.is_mapped:
            # An operation in place has the same tensor as its result again.
            found = list({id(x): x for x in found if _functorch.is_batchedtensor(x)}.values())
            for tensor in found:
                whole = self.whole(tensor)
                ordinary = whole.squeeze(1) if whole.ndim > 1 else whole.view_as(whole)
                torch._C._swap_tensor_impl(tensor, ordinary)
        return found

    def layer(
        self, compute: Callable[..., Tensor], inputs: Tensor, *parts: tuple[Any, Rule], is_cast: bool = False
    ) -> Tensor | None:
        """Runs a layer outside the map and taps it. `parts` are its weight and bias, each with its rule.

        If autocast would narrow its inputs, that is done first, so that the tap keeps the narrow copy alone.
        """
        positions = [self.positions.get(id(part)) for part, _ in parts]
        pairs = list(zip(positions, parts, strict=True))
        self.used.update(id(part if i is None else self.isolator.parameters[i]) for i, (part, _) in pairs)
        values = [
            part if position is None else self.isolator.values[position] for position, (part, _) in pairs
        ]
        if any(isinstance(x, Tensor) and _functorch.is_batchedtensor(x) for x in values):
            return None
        found = {position: rule for position, (_, rule) in pairs if position is not None}
        if not found and not _functorch.is_batchedtensor(inputs):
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operations.named(func)[0]
        if name in _FACTS and args and isinstance(args[0], Tensor) and _functorch.is_batchedtensor(args[0]):
            return func(*args, **kwargs or {})
        if operations.is_an_exchange(func):
            raise NoiseplanError(EXCHANGED)
        kwargs = with_dropped_weight(func, kwargs or {})
        if name in ("to", "type_as") and isinstance(args[-1], Tensor) and args[1:]:
            func, args = Tensor.to, (args[0], args[1].device, args[1].dtype)  # It takes nothing else from it.
        tensors = _tensors(args, kwargs)
        if not self._substitutes.keys().isdisjoint(map(id, tensors)):
            args, kwargs = operations.replaced((args, kwargs), self._substitutes)
            tensors = _tensors(args, kwargs)
        for tensor in filter(self._is_of_the_batch, tensors) if self._is_of_the_batch else ():
            if not self._is_private(tensor):
                raise Unannounced(tensor)
        targets = operations.targets(func, args, kwargs)
        if targets:
            self._latest_cast = None
        is_tracked = torch.is_grad_enabled() and name not in ("data", "detach")
        if new := self._new_stand_ins(tensors) if is_tracked else self._originals(tensors):
            args, kwargs = operations.replaced((args, kwargs), new)
            tensors, targets = _tensors(args, kwargs), operations.targets(func, args, kwargs)
        is_tainted = bool(self.tainted) and any(map(self.is_tainted, tensors))
        self._has_read |= name in operations.LEAVING and any(map(self._is_private, tensors))
        if self._state and not self._may_write(targets, tensors, kwargs):
            return targets[0]
        if self._state and targets:
            with self._unchanging(targets):
                result = self._computed(name, func, args, kwargs, tensors)
        else:
            result = self._computed(name, func, args, kwargs, tensors)
        if self.is_mapped and self.results is not None and type(result) is Tensor:
            self.results.append(weakref.ref(result))
        if name == "data" and targets and self._state:  # A constraint has given a parameter other memory.
            vars(self._state).pop("tensors", None)
            if not any(x.requires_grad for x in self.isolator.values):
                self.isolator.refresh()
        if is_tainted or (self.is_mapped and operations.draws(name) and not _is_idle(args, kwargs, result)):
            for tensor in _tensors((result, targets, [x._base for x in targets]), {}):
                self.tainted[id(tensor)] = weakref.ref(tensor)
        return result

    def _computed(self, name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        result = None
        if reduction_of(func, kwargs) == "mean":
            with self:
                result = own_mean(func, args, kwargs)
        elif layer := LAYERS.get(func):
            result = layer(self, *args, **kwargs)
        elif unfused := UNFUSED.get(func):
            with self:
                result = unfused(*args, **kwargs)
        if result is not None:
            return result
        if is_shared_coin(func, args, kwargs):  # `Isolator` rewinds `random` for each record.
            return torch.tensor(random.random(), **kwargs)
        if name == "squeeze" and self.isolator.keeps_batch_axis and len(args) + len(kwargs) == 1:
            return args[0].squeeze(tuple(range(1, args[0].ndim)))
        if self.is_mapped and any(map(_functorch.is_batchedtensor, tensors)):
            if name in operations.READING:
                return self._agreed(func, args, kwargs, tensors)
            if name == "requires_grad":  # Under the map, only the whole tensor knows or needs it.
                with self.outside():
                    result = func(_functorch.get_unwrapped(args[0]), *args[1:], **kwargs)
                return args[0] if isinstance(result, Tensor) else result
        return func(*args, **kwargs)

    def _agreed(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """The answer that each record would give Python alone, if they all give the same."""
        if any(map(self.is_tainted, tensors)):  # To start again would draw again, and favour agreement.
            raise RuntimeError("Python reads a value that depends on a random draw")
        with self.outside():
            wholes = [self.whole(x).detach().cpu() for x in tensors]
            is_uniform = all((rows == rows[:1]).all() for rows in map(_bytes_by_record, wholes))
            answers = []
            for own in zip(*(x[:1] if is_uniform else x for x in wholes), strict=True):
                own_args, own_kwargs = operations.replaced((args, kwargs), dict(zip(map(id, tensors), own)))  # noqa: B905
                answers.append(func(*own_args, **own_kwargs))
        if len(set(texts := list(map(repr, answers)))) > 1:
            raise Disagreement(np.array(texts))
        return answers[0]

    def _may_write(self, targets: list[Tensor], tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
        """Only a step's first pass may constrain a parameter, since the number of passes is private."""
        assert self._state
        if kwargs.get("max_norm") is not None:
            raise kept("the rows of an embedding with max_norm")
        for target in targets:
            if operations.memory_of(target) in self._lent:
                raise kept("a sharded parameter")
            if held := self._state.tensors.get(operations.memory_of(target)):
                title, tensor = held
                if (
                    not isinstance(tensor, nn.Parameter)
                    or self._has_read
                    or any(map(self._is_private, tensors))
                ):
                    raise kept(title)
                if self.isolator.writers.setdefault(id(tensor), self) is not self:
                    return False
        return True

    @contextmanager
    def _unchanging(self, targets: list[Tensor]) -> Iterator[None]:
        """Later passes skip the writes, so a layer must have computed with what they leave."""
        assert self._state
        held = filter(None, (self._state.tensors.get(operations.memory_of(x)) for x in targets))
        copies = [(title, x, x.detach().clone()) for title, x in held if id(x) in self.used]
        yield
        for title, tensor, before in copies:
            if not is_equal(tensor.detach(), before):
                raise NoiseplanError(
                    f"The forward pass changes {title} after using it. Change it first, or after step(); or "
                    "compute with a changed copy, as in F.linear(x, w + (w.sign() - w).detach())."
                )

    def is_shared(self, value: Any) -> bool:
        """Whether it is a tensor that holds nothing of a record, and that is not trained."""
        if not isinstance(value, Tensor) or self._is_private(value) or self.isolator.trains(value):
            return False
        return id(value) not in self._substitutes and not (self._is_of_the_batch or (lambda _: False))(value)

    def is_tainted(self, tensor: Tensor) -> bool:
        return any((held := self.tainted.get(id(x))) and held() is x for x in (tensor, tensor._base))

    def _is_private(self, tensor: Tensor) -> bool:
        return _functorch.is_batchedtensor(tensor) if self.is_mapped else self.is_tainted(tensor)

    def _originals(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """Where no gradient flows, all records can share the parameter itself."""
        positions = ((id(x), self.positions.get(id(x))) for x in tensors)
        shared = self.isolator.values if self._lent else self.isolator.parameters
        return {key: shared[position] for key, position in positions if position is not None}

    def _new_stand_ins(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """For those that are trained parameters, by their ids."""
        if self.isolator.positions.keys().isdisjoint(map(id, tensors)):
            return {}
        trained = (x for x in tensors if self.isolator.trains(x) and not operations.is_shard(x))
        positions = {id(x): self.isolator.positions[id(x)] for x in trained}
        self._make_stand_ins(list(positions.values()))
        return {key: self._stand_ins[position] for key, position in positions.items()}

    def _make_stand_ins(self, positions: Sequence[int]) -> None:
        if not (positions := [position for position in positions if position not in self._stand_ins]):
            return
        with self.outside():
            copies = (self.whole(self.isolator.values[position]) for position in positions)
            copies = self._tapped([{position: rules.written} for position in positions], None, *copies)
        for position, copy in zip(positions, copies, strict=True):
            self._stand_ins[position] = stand_in = self.own(copy)
            self.positions[id(stand_in)] = position
            self.tainted.pop(id(stand_in), None)

    def _tapped(self, found: list[dict[int, Rule]], inputs: Tensor | None, *outputs: Tensor) -> Any:
        record = partial(_record, self.isolator.report, found, self.records)
        return Tap.apply(record, self.isolator.anchor.clone(), inputs, *outputs)


def is_shared_coin(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """One draw for all records, as for a dropped layer."""
    return func is torch.rand and bool(args) and args[0] in ([], ()) and not kwargs.get("generator")


def _record(report: Any, found: list[dict[int, Rule]], records: Records, inputs: Any, backprops: Any) -> None:
    pairs = zip(found, backprops, strict=True)
    report([Use(own, records, inputs, backprop) for own, backprop in pairs if backprop is not None])


def _tensors(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [x for x in operations.operands((*args, *kwargs.values())) if isinstance(x, Tensor)]


def _bytes_by_record(whole: Tensor) -> np.ndarray:
    return whole.flatten().contiguous().view(torch.uint8).numpy().reshape(len(whole), whole[0].nbytes)


def _is_idle(args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether a random operation drew nothing for a record: dropout that is off, or the shared coin."""
    is_off = kwargs.get("p") == 0 or kwargs.get("training") is False
    return is_off or not (isinstance(result, Tensor) and _functorch.is_batchedtensor(result))
