"""Recognises the tensors of an earlier batch when they come back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from noiseplan.integrations.opacus._cursor import Ticket


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    else:
        for branch in branches_of(tree) or ():
            yield from tensors_in(branch)


def branches_of(node: Any) -> Iterable[Any] | None:
    """What a tuple, list, mapping or dataclass holds. None for anything else."""
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, Mapping):
        return list(node.values())
    if is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name, None) for field in fields(node)]
    return None


class Origins:
    """Knows a tensor and its views by identity. A copy, or a buffer that was refilled, counts as new."""

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()

    def assign(self, tensors: Iterable[Tensor], ticket: Ticket) -> None:
        for tensor in tensors:
            self._seen[_base(tensor)] = ticket, _version(tensor)

    def claim(self, tensors: list[Tensor], ticket: Ticket) -> bool:
        """Notes new tensors as the ticket's. False if there are none, or all belong to other batches."""
        owners = [self._owner(tensor) for tensor in tensors]
        self.assign((tensor for tensor, owner in zip(tensors, owners, strict=True) if not owner), ticket)
        return None in owners or ticket in owners

    def _owner(self, tensor: Tensor) -> Ticket | None:
        owner, version = self._seen.get(_base(tensor), (None, None))
        return owner if version == _version(tensor) else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copied or pickled model must not carry records with it.
        return Origins, ()


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
