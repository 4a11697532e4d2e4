"""A trained layer, and what is recorded of one call of it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from noiseplan.gradients.rules import transposed_kind
from noiseplan.integrations.opacus._packing import Packing

ROWS_REMEDY = (
    "give every trained layer one row for each record: use batch_first, and do not merge the batch with "
    "another dimension. Graphs merged into one have a row for each node, so pad them to (graphs, nodes, "
    "features) and use dense layers, such as PyTorch Geometric's to_dense_batch and DenseGCNConv."
)


@dataclass(eq=False)
class Layer:
    """A module whose parameters, its descendants' too, get their gradients from its inputs and backprops."""

    module: nn.Module
    title: str
    parameters: dict[str, Tensor]
    has_rule: bool
    tap_id: int = -1
    """Of the forward hook that records it."""
    shared: set[tuple[int, torch.Size]] = field(default_factory=set)
    """Inputs, by place and shape, that were seen not to follow the batch's size."""
    shared_outputs: set[int] = field(default_factory=set)
    """Outputs, by place, that a whole batch was seen to share."""
    is_rule_checked: bool = False
    """Of a user's rule: whether it has been compared with autograd."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shared": set()}  # a mask's shape can be the length of a record

    @property
    def takes_any_shape(self) -> bool:
        """Whether a batch of one record may reach it with the batch's axis merged or squeezed away."""
        return not self.has_rule or transposed_kind(self.module) is not None

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.parameters.values())).dtype


@dataclass
class Call:
    """One call of a layer, as the backward pass saw it."""

    layer: Layer
    inputs: list[Any]  # the leaves of (args, kwargs)
    structure: Any  # their TreeSpec
    backprops: dict[int, Tensor]  # by position among the leaves of the output
    copied: bool = False
    """Each record ran on its own copy of the parameters, and `backprops` are those copies' gradients."""
    scale: float = 1.0
    """What turns `backprops` into those of the records' own losses."""
    is_shared: bool = False
    """The inputs belong to no record, and each record has the backprop of its own copy of the output."""
    packing: Packing | None = None
    """Of a time step in a packed sequence."""

    def has_rows(self, rows: int) -> bool:
        if rows == 1 and self.layer.takes_any_shape:  # all of it is that record's, even after squeeze()
            return True
        return all(has_rows(backprop, rows) for backprop in self.backprops.values())

    def note_shared(self, rows: int) -> None:
        tensors = ((i, x) for i, x in enumerate(self.inputs) if isinstance(x, Tensor))
        self.layer.shared.update((i, x.shape) for i, x in tensors if not has_rows(x, rows))

    def doubtful(self, rows: int) -> dict[int, Tensor]:
        """The `batched` inputs in whose place a shared one has come, as a table of another length."""
        seen = {(i, len(shape)) for i, shape in self.layer.shared if shape[:1] != (1,)}
        return {i: x for i, x in self.batched(rows).items() if (i, x.ndim) in seen}

    def batched(self, rows: int) -> dict[int, Tensor]:
        """The inputs with a row for each record, and not those that are as long as the batch by chance."""
        if self.is_shared:
            return {}
        mask = None
        if isinstance(self.layer.module, nn.MultiheadAttention):
            mask = tree_unflatten(self.inputs, self.structure)[1].get("attn_mask")
        return {
            i: x
            for i, x in enumerate(self.inputs)
            if has_rows(x, rows) and x is not mask and (i, x.shape) not in self.layer.shared
        }


def has_rows(leaf: Any, rows: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,)
