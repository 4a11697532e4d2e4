"""Gives a pass the whole weights of one sharded unit at a time, and gathers them again for the backward pass.

FSDP's own hooks need every rank to run the same layers in the same order. But how many passes a rank takes
follows from its records, and it may have none. So each gather starts with a round in which every rank says
what it needs, and a rank that has finished its work stays to serve the others.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.passes import Pass
from noiseplan.gradients.operations import is_shard, memory_of, unwatched
from noiseplan.training.sharding.shards import local, most_rows, units_of

PAUSED, FINISHED = -1, -2
"""In place of a unit's number: a call of the loop's has ended, or the whole batch has."""


class Unit(NamedTuple):
    """A module that `fully_shard` was applied to, without those inside it that have a unit of their own."""

    module: Any
    policy: Any
    slots: list[tuple[nn.Module, str, Tensor]]

    @property
    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(parameter for *_, parameter in self.slots))


class Gatherer:
    def __init__(self, model: nn.Module, group: Any) -> None:
        self._group = group
        self._units = [Unit(x, x._get_fsdp_state()._mp_policy, []) for x in units_of(model)]
        # Inner units come later, and take their modules back.
        self._numbers = {x: number for number, unit in enumerate(self._units) for x in unit.module.modules()}
        for module, number in self._numbers.items():
            self._units[number].slots.extend(
                (module, name, x) for name, x in module._parameters.items() if x is not None and is_shard(x)
            )
        # The rounds run on the host, so that they never wait for a device.
        self._rounds = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        self._wholes: dict[int, list[Tensor]] = {}
        """Of the units that are in use, and of the outermost and the latest."""
        self._in_use: set[int] = set()

    def reshard(self) -> None:
        """FSDP leaves whole weights in the model after a forward pass of its own, and ours grow stale."""
        self._wholes = {}
        for unit in self._units:
            unit.module.reshard()

    def call(self, run: Pass, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`function(args, kwargs)`, with the module's unit whole, and the casts that FSDP would make."""
        if (number := self._numbers.get(module)) is None or number in self._in_use:
            return function(args, kwargs)
        unit = self._units[number]
        if unit.policy.cast_forward_inputs:
            args, kwargs = _cast((args, kwargs), unit.policy.param_dtype)
        with ExitStack() as stack:
            # Under a checkpoint, its own hooks must see what is saved.
            if not self._in_use and torch._C._current_graph_task_id() == -1:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._packed, _unpacked))
            stack.enter_context(run.surrounded(partial(self._using, run, number)))
            output = function(args, kwargs)
        return _cast(output, unit.policy.output_dtype if module is unit.module else None)

    def pause(self) -> None:
        """Serves the other ranks until none is in a call, since the loop may go on to a collective."""
        while max(self._round(PAUSED)[0]) >= 0:
            pass

    def finish(self, position: tuple[int, int, int]) -> None:
        """Serves the other ranks until all have finished their batch, which must be the same one."""
        while set((found := self._round(FINISHED, position))[0]) != {FINISHED}:
            pass
        self._wholes = {}
        if set(found[1]) != {position}:
            raise NoiseplanError(
                "The ranks are at different batches. Load the same step's checkpoint on every rank, and give "
                "all the same max_physical_batch_size."
            )

    @contextmanager
    def _using(self, run: Pass, number: int) -> Iterator[None]:
        unit = self._units[number]
        hooks = [(x, x.copy()) for x in (unit.module._forward_pre_hooks, unit.module._forward_hooks)]
        with ExitStack() as stack:
            with unwatched():
                with run.outside():
                    wholes = dict(zip(unit.parameters, self._whole(number), strict=True))
                lent = stack.enter_context(run.lending(wholes))
            try:
                self._in_use.add(number)
                for holder, name, parameter in unit.slots:
                    holder._parameters[name] = lent[parameter]  # type: ignore[assignment]
                for held, before in hooks:
                    for key in (key for key, hook in before.items() if _is_fsdps(hook)):
                        del held[key]
                yield
            finally:
                self._in_use.discard(number)
                for holder, name, parameter in unit.slots:
                    holder._parameters[name] = parameter  # type: ignore[assignment]
                for held, before in hooks:
                    held.clear()
                    held.update(before)

    def _whole(self, number: int) -> list[Tensor]:
        if number not in self._wholes:
            self._wholes = {key: x for key, x in self._wholes.items() if key in self._in_use or not key}
            self._round(number)
        return self._wholes[number]

    def _round(self, need: int, position: tuple[int, ...] = (0, 0, 0)) -> tuple[list[int], list[Any]]:
        """Gathers every unit that some rank needs. Returns what each rank said."""
        own = torch.tensor([need, *position], device="cpu")
        said = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(said, own, group=self._rounds)
        needs, positions = zip(*((x[0], tuple(x[1:])) for x in map(Tensor.tolist, said)), strict=True)
        for number in sorted({x for x in needs if x >= 0}):
            if number == need:
                self._wholes[number] = _gathered(self._units[number], self._group)
            else:
                _gathered(self._units[number], self._group)
        return list(needs), list(positions)

    def _packed(self, tensor: Tensor) -> Callable[[], Tensor]:
        """The backward pass keeps only the place of a whole weight, which can then be freed."""
        with unwatched():
            memory = memory_of(tensor)
            for number in self._in_use:
                for place, whole in enumerate(self._wholes[number]):
                    if (memory_of(whole), whole.dtype) == (memory, tensor.dtype):
                        view = tensor.shape, tensor.stride(), tensor.storage_offset()
                        return partial(self._view, number, place, view)
            return partial(_unchanged, tensor.detach(), tensor._version)

    def _view(self, number: int, place: int, view: Any) -> Tensor:
        return self._whole(number)[place].as_strided(*view)


def _unpacked(read: Callable[[], Tensor]) -> Tensor:
    return read()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch leaves this check to whoever packs its saved tensors."""
    if tensor._version != version:
        raise RuntimeError("A tensor that the backward pass needs was modified by an in-place operation.")
    return tensor


@torch.no_grad()
def _gathered(unit: Unit, group: Any) -> list[Tensor]:
    """In one exchange for each type of the unit's parameters."""
    parameters, count = unit.parameters, dist.get_world_size(group)
    by_type: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for place, parameter in enumerate(parameters):
        own = _cast(local(parameter), unit.policy.param_dtype).flatten()
        missing = most_rows(parameter) * parameter.shape[1:].numel() - len(own)
        by_type[own.dtype][place] = functional.pad(own, (0, missing)) if missing else own
    wholes = {}
    for pieces in by_type.values():
        sent = torch.cat(list(pieces.values()))
        received = sent.new_empty(count * len(sent))
        dist.all_gather_into_tensor(received, sent, group=group)
        columns = received.view(count, -1).split([len(x) for x in pieces.values()], 1)
        for place, column in zip(pieces, columns, strict=True):
            flat = column.clone(memory_format=torch.contiguous_format).flatten()
            wholes[place] = flat[: parameters[place].numel()].view(parameters[place].shape)
    return [wholes[place] for place in range(len(parameters))]


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    """Only in plain containers, as FSDP does: a copy of a cache would miss what is put in it."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree) if dtype else tree


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
