"""What is known of each tensor that was computed from a batch, which is whose it is, and of each call."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from noiseplan.gradients.operations import memory_of, users_line
from noiseplan.gradients.trees import flattened

Owners = NDArray[np.int64]
Reduction = Literal["mean", "sum", "both", "root", "shared", "weights"]

APART = (
    "Compute a loss for each record from its own rows, then take one plain mean or sum. For tokens, use "
    "noiseplan.token_loss(outputs, labels). Work inside the model's forward sees one record at a time, and "
    "may be anything. So may the loop's, at the cost of time, with max_physical_batch_size=1."
)


@dataclass(frozen=True, eq=False)
class Padding:
    """An axis along which the records were padded to the longest."""

    axis: int | None
    """None once it has been merged with another."""
    missing: Owners
    """For each record, how many entries only pad it."""
    is_left: bool = False
    length: int = 0
    is_real: NDArray[np.bool_] | None = None
    """Of a merged axis: its length and, if it went into the rows, which of those are no padding."""

    def real_places(self, owners: Owners, length: int) -> NDArray[np.bool_]:
        """For each row and position, whether it is no padding."""
        return np.arange(length)[:: 1 if self.is_left else -1] >= self.missing[owners, None]


@dataclass(frozen=True, eq=False)
class Rows:
    """Each slice along `axis` was computed from one record alone."""

    axis: int
    owners: Owners
    padding: tuple[Padding, ...] = ()
    is_blank: bool = False
    """It has a row for each record and holds nothing of them, as `torch.zeros(len(x))` does."""

    @cached_property
    def order(self) -> Owners:
        """The slices' places, by record."""
        return self.owners.argsort(kind="stable")


@dataclass(frozen=True)
class One:
    """All of it was computed from this record alone."""

    record: int


@dataclass(frozen=True, eq=False)
class Total:
    """It has no row for each record, but what it would be for each record alone is known."""

    shares: Callable[[], Tensor]
    """Gives those values, with the records as their first dimension."""
    reduction: Reduction
    """How the tensor follows from them. "root" is the root of their squares' sum. "shared" and "weights" are
    the same for every record: the first came from the model, and the second straight from its parameters."""
    is_count: bool = False
    is_guessed: bool = False
    """It was scaled by a plain number, after the loop had read the batch's size."""


@dataclass(frozen=True, eq=False)
class Terms:
    """A sum that a Python loop over the records is building."""

    by_record: dict[int, Tensor]


@dataclass(frozen=True, eq=False)
class Own:
    """No tensor with rows, but each record's own value is known. Only the model can take it."""

    values: list[Any]


@dataclass(frozen=True)
class Mixed:
    """Several records may have met in it. It can be logged, and is refused if it reaches a gradient."""

    problem: str
    shares: Callable[[], Tensor | None] | None = field(default=None, compare=False, repr=False)
    """Of a single number, what it would be for each record alone."""

    @classmethod
    def by(cls, operation: str, fault: str = "", remedy: str = APART) -> "Mixed":
        fault = fault or "is not known to keep the records of a batch apart"
        return cls(
            f"`{operation}` ({users_line()}) {fault}, and its result reaches the gradient. One record could "
            f"then change the others' gradients, which clipping cannot bound. {remedy}"
        )


@dataclass(frozen=True, eq=False)
class Fitted:
    """A public input of the model that is as long as the padded records, such as a causal mask."""

    padding: tuple[Padding, ...]


Mark = Rows | One | Total | Terms | Own | Fitted | Mixed
FOREIGN = Mixed(
    "The gradients are not from the loader's latest batch. Give the model that batch, or what torch's "
    "operations made of it, and call zero_grad() after any other backward pass. Work that leaves torch, "
    "such as tokenising, belongs in the dataset or in collate_fn."
)


@dataclass
class Marks:
    """A run's marks. Those of an earlier batch read as `FOREIGN`."""

    batch: int = 0
    _tensors: dict[int, tuple[Any, int, Mark]] = field(default_factory=dict)
    _others: dict[int, tuple[Any, Mark]] = field(default_factory=dict)
    """Lists, arrays and numbers, which are held until the next batch."""
    _spoiled: dict[int, tuple[Any, Mixed]] = field(default_factory=dict)
    """Memory that was written into, for its views that have no mark."""

    def next_batch(self) -> None:
        self.batch += 1
        self._others.clear()

    def of(self, value: Any) -> Mark | None:
        if not isinstance(value, Tensor):
            return self._others.get(id(value), (None, None))[1]
        if (entry := self._tensors.get(id(value))) is None:
            return self._spoiled.get(memory_of(value), (None, None))[1] if self._spoiled else None
        _, batch, mark = entry
        if batch != self.batch:
            return None if is_public(mark) and not value.requires_grad else FOREIGN
        if isinstance(value.grad_fn, BackwardCFunction) and not is_public(mark):
            return Mixed.by(
                type(value.grad_fn).__name__.removesuffix("Backward"), "has a backward pass of its own"
            )
        return mark

    def is_of_a_batch(self, tensor: Tensor) -> bool:
        """Whether it holds something of records, or has a row for each."""
        if not self._spoiled and id(tensor) not in self._tensors:
            return False
        return isinstance(mark := self.of(tensor), Rows) or not is_public(mark)

    def holds_records(self, tree: Any) -> bool:
        return not all(is_public(self.of(leaf)) for leaf in flattened(tree, self.of).branches)

    def set(self, value: Any, mark: Mark | None) -> None:
        if mark is None:
            self._tensors.pop(id(value), None)
        elif isinstance(value, Tensor):
            self._tensors[id(value)] = _forgetting(value, self._tensors, id(value)), self.batch, mark
        else:
            self._others[id(value)] = value, mark

    def leaves(self) -> list[Tensor]:
        """The marked tensors that a backward pass gives a `.grad`."""
        return [x for x, _ in self._living() if x.requires_grad and (x.is_leaf or x.retains_grad)]

    def single_numbers(self) -> list[Tensor]:
        return [x for x, _ in self._living() if x.numel() == 1 and type(self.of(x)) is One]

    def spoil(self, target: Tensor, mark: Mixed, spares_totals: bool = False) -> None:
        """Of every tensor that shares the target's memory."""
        if memory := memory_of(target):
            self._spoiled[memory] = _forgetting(target.untyped_storage(), self._spoiled, memory), mark
        for tensor, before in self._living():
            is_spared = spares_totals and isinstance(before, Total)
            if not is_spared and (memory_of(tensor) == memory if memory else tensor is target):
                self.set(tensor, mark)

    def _living(self) -> Iterator[tuple[Tensor, Mark]]:
        for held, _, mark in list(self._tensors.values()):
            if (tensor := held()) is not None:
                yield tensor, mark


@dataclass
class Call:
    """One of the loop's calls into torch."""

    name: str
    func: Any
    args: Any
    kwargs: dict[str, Any]
    operands: list[Any] = field(default_factory=list)
    marked: list[tuple[Any, Any]] = field(default_factory=list)
    """The operands that have a mark, with it."""
    targets: list[Tensor] = field(default_factory=list)
    """The tensors that it writes into."""

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def mixed(self, fault: str = "", remedy: str = APART) -> tuple[Any, Mixed]:
        """Runs it, for a result that may be logged and not trained on."""
        return self(), Mixed.by(self.name, fault, remedy)

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        given = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[place] if len(self.args) > place else next(given, default)

    def mark_of(self, value: Any) -> Any:
        return next((mark for known, mark in self.marked if known is value), None)

    @property
    def marks(self) -> list[Any]:
        return [mark for _, mark in self.marked]

    @property
    def reads_records(self) -> bool:
        return not all(map(is_public, self.marks))

    @property
    def leader(self) -> tuple[Any, Rows]:
        """The first operand with rows, and if possible with records in them. The others must match it."""
        rows = (pair for pair in self.marked if isinstance(pair[1], Rows))
        return min(rows, key=lambda pair: pair[1].is_blank)


def is_public(mark: Mark | None) -> bool:
    """Whether the tensor holds nothing of any record."""
    return mark is None or is_blank(mark) or (isinstance(mark, Total) and mark.reduction == "weights")


def is_neutral(mark: Mark | None) -> bool:
    """Whether it is the same for every record."""
    return mark is None or (isinstance(mark, Total) and mark.reduction in ("shared", "weights"))


def is_blank(mark: Mark | None) -> bool:
    return isinstance(mark, Rows) and mark.is_blank


def _forgetting(value: Any, table: dict[int, Any], key: int) -> Any:
    return weakref.ref(value, lambda _: table.pop(key, None))
