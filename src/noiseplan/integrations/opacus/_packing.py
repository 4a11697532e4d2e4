"""Finds the records in a packed sequence, which is sorted by length and drops each record where it ends."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


@dataclass(frozen=True)
class Packing:
    order: Tensor
    """The batch's row for each row of the first time step. A later step has the first few of them."""
    was_sorted_by_user: bool

    @classmethod
    def of(cls, sequence: Any) -> "Packing | None":
        if not isinstance(sequence, PackedSequence):
            return None
        if sequence.sorted_indices is None:
            return cls(torch.arange(int(sequence.batch_sizes[0]), device=sequence.data.device), True)
        return cls(sequence.sorted_indices, False)

    def unpacked(self, step: Tensor) -> Tensor:
        """One time step in the batch's order, with zeros for the records that have ended."""
        return step.new_zeros(len(self.order), *step.shape[1:]).index_copy_(0, self.order[: len(step)], step)
