"""One run of a function on a group of records: all at once under `torch.vmap`, or on a single record.

The function sees a batch of one record. Each of its calls into torch comes through `Pass.__torch_function__`,
which keeps other records' tensors out, keeps this one's out of the model, and hands the layers to be tapped.
"""

import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._C._functorch import is_batchedtensor
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting

from noiseplan.errors import NoiseplanError
from noiseplan.gradients import operations
from noiseplan.gradients.isolation.checkpoints import repeating_blocks
from noiseplan.gradients.isolation.eager import Backend, Seeing
from noiseplan.gradients.isolation.layers import LAYERS
from noiseplan.gradients.isolation.state import Change, State, is_equal, kept
from noiseplan.gradients.isolation.tapping import Tapping, Trained
from noiseplan.gradients.isolation.taps import Records
from noiseplan.gradients.isolation.unfused import UNFUSED
from noiseplan.gradients.losses import own_mean, reduction_of, with_dropped_weight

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


@dataclass
class Group:
    """Records whose inputs have the same shapes."""

    records: Records
    tensors: Sequence[Tensor]
    """With the records as their first dimension, before the shape that each has in a batch of its own."""

    is_opaque: bool = False
    """Whether the function also gets some of a record in another form, which no pass can follow."""
    replaced: Sequence[Tensor] = ()
    """The whole batch's tensors that the first of `tensors` stand for, wherever the function meets them."""
    is_of_the_batch: Callable[[Tensor], bool] | None = None
    """Tells the batch's other tensors, which the function must not read."""

    def only(self, chosen: Any) -> "Group":
        rows = np.arange(len(self.records))[chosen]
        tensors = [x[torch.from_numpy(rows).to(x.device)] for x in self.tensors]
        return replace(self, records=self.records[rows], tensors=tensors)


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


class Pass(Tapping, Seeing):
    def __init__(
        self, trained: Trained, group: Group, state: State | None = None, keeps_batch_axis: bool = False
    ) -> None:
        """With a `state`, the function may run the model's modules. With `keeps_batch_axis`, `squeeze()`
        spares the first dimension."""
        super().__init__(trained, group.records)
        self._state, self._keeps_batch_axis = state, keeps_batch_axis
        self._has_read = group.is_opaque
        """Whether Python may know some of a record's values."""
        self._is_of_the_batch = group.is_of_the_batch
        self._replaced = group.replaced  # Held, or a block that runs again could meet others under their ids.
        self._substitutes: dict[int, Tensor] = {}
        """The record's own tensors, by the ids of the batch's."""
        self.backends: dict[nn.Module, Backend | None] = {}
        """For the modules that the function has asked to compile."""
        self.results: list[weakref.ref[Tensor]] | None = []
        """What the function has computed under the map. None if a checkpointed block will need it again."""
        self._surroundings: list[Surrounding] = []
        self._left: list[Change] = []
        """What the function set on the model, for the blocks that will run again."""

    def call(self, function: Callable[..., Any], wholes: Sequence[Tensor]) -> Any:
        """`function` of each record's part of `wholes`."""
        with self.entered():
            with operations.unwatched():
                own = list(map(self.own, wholes))
                self._substitutes = dict(zip(map(id, self._replaced), own, strict=False))
            return function(*own)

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
                self.trained.guard_backward()
                self._new_stand_ins(self.trained.parameters)
                stack.enter_context(self.trained.holding(self._stand_ins))
                stack.enter_context(repeating_blocks(self._resuming))
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(self)
            yield

    def _resuming(self) -> Surrounding:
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

    def strays(self) -> list[Tensor]:
        """What a hook has kept of a finished pass. From the map, each becomes the group's ordinary tensor."""
        held = self.tainted.values() if not self.is_mapped else self.results or ()
        found = [x for each in held if (x := each()) is not None]
        self.results = None
        if self.is_mapped:
            # An operation in place has the same tensor as its result again.
            found = list({id(x): x for x in found if is_batchedtensor(x)}.values())
            for tensor in found:
                whole = self.whole(tensor)
                ordinary = whole.squeeze(1) if whole.ndim > 1 else whole.view_as(whole)
                torch._C._swap_tensor_impl(tensor, ordinary)
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operations.named(func)[0]
        if name in _FACTS and args and isinstance(args[0], Tensor) and is_batchedtensor(args[0]):
            return func(*args, **kwargs or {})
        if operations.is_an_exchange(func):
            raise NoiseplanError(EXCHANGED)
        kwargs = with_dropped_weight(func, kwargs or {})
        if name in ("to", "type_as") and isinstance(args[-1], Tensor) and args[1:]:
            func, args = Tensor.to, (args[0], args[1].device, args[1].dtype)  # It takes nothing else from it.
        tensors = operations.tensors(args, *kwargs.values())
        if not self._substitutes.keys().isdisjoint(map(id, tensors)):
            args, kwargs = operations.replaced((args, kwargs), self._substitutes)
            tensors = operations.tensors(args, *kwargs.values())
        for tensor in filter(self._is_of_the_batch, tensors) if self._is_of_the_batch else ():
            if not self._is_private(tensor):
                raise Unannounced(tensor)
        targets = operations.targets(func, args, kwargs)
        if targets:
            self._latest_cast = None
        is_tracked = torch.is_grad_enabled() and name not in ("data", "detach")
        if new := self._new_stand_ins(tensors) if is_tracked else self._originals(tensors):
            args, kwargs = operations.replaced((args, kwargs), new)
            tensors, targets = (
                operations.tensors(args, *kwargs.values()),
                operations.targets(func, args, kwargs),
            )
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
            if not any(x.requires_grad for x in self.trained.values):
                self.trained.refresh()
        if is_tainted or (self.is_mapped and operations.draws(name) and not _is_idle(args, kwargs, result)):
            for tensor in operations.tensors(result, targets, [x._base for x in targets]):
                self.tainted[id(tensor)] = weakref.ref(tensor)
        return result

    def _computed(self, name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """The call's result, by our own form of the operation where torch's would not do."""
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
        if name == "squeeze" and self._keeps_batch_axis and len(args) + len(kwargs) == 1:
            return args[0].squeeze(tuple(range(1, args[0].ndim)))
        if self.is_mapped and any(map(is_batchedtensor, tensors)):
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
                if self.trained.writers.setdefault(id(tensor), self) is not self:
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
        if not isinstance(value, Tensor) or self._is_private(value) or self.trained.trains(value):
            return False
        return id(value) not in self._substitutes and not (self._is_of_the_batch or (lambda _: False))(value)


def is_shared_coin(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """One draw for all records, as for a dropped layer."""
    return func is torch.rand and bool(args) and args[0] in ([], ()) and not kwargs.get("generator")


def _bytes_by_record(whole: Tensor) -> np.ndarray:
    return whole.flatten().contiguous().view(torch.uint8).numpy().reshape(len(whole), whole[0].nbytes)


def _is_idle(args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether a random operation drew nothing for a record: dropout that is off, or the shared coin."""
    is_off = kwargs.get("p") == 0 or kwargs.get("training") is False
    return is_off or not (isinstance(result, Tensor) and is_batchedtensor(result))
