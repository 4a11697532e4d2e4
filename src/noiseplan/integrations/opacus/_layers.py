"""Per-record gradients of one layer call, by Opacus's rule for the layer or else by torch.func."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.layers.dp_rnn import DPRNNBase, RNNLinear
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._gradients import Dense, Gradients, Lookup, Outer
from noiseplan.integrations.opacus._validation import describe


@dataclass(eq=False)
class Layer:
    """A module whose parameters, its descendants' too, get their gradients from its inputs and backprops."""

    module: nn.Module
    title: str
    parameters: dict[str, nn.Parameter]
    has_rule: bool


@dataclass
class Call:
    """One call of a layer, as the backward pass saw it."""

    layer: Layer
    inputs: list[Any]  # the leaves of (args, kwargs)
    structure: TreeSpec
    backprops: dict[int, Tensor]  # by position among the leaves of the output

    def has_rows(self, rows: int) -> bool:
        return all(backprop.shape[:1] == (rows,) for backprop in self.backprops.values())


def find_layers(module: nn.Module, name: str = "") -> Iterator[Layer]:
    # Containers are never called, so their parameters count as their parent's.
    containers = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    owned = [p for owner in (module, *containers) for p in owner.parameters(recurse=False)]
    if any(p.requires_grad for p in owned) and not isinstance(module, DPRNNBase):
        parameters = {key: p for key, p in module.named_parameters() if p.requires_grad}
        yield Layer(module, describe(name, module), parameters, _has_rule(module))
        return
    for key, child in module.named_children():
        yield from find_layers(child, f"{name}.{key}" if name else key)


def _has_rule(module: nn.Module) -> bool:
    if type(module) not in GradSampleModule.GRAD_SAMPLERS:
        return False
    # Opacus's rules are wrong, or fail, in these cases.
    return not (
        any(name not in ("weight", "bias") for name, _ in module.named_parameters())
        or getattr(module, "padding_mode", "zeros") != "zeros"
        or (isinstance(module, nn.LayerNorm) and module.bias is None)
        or isinstance(module, nn.EmbeddingBag)
    )


def gradients_of(call: Call, rows: int, dtype: torch.dtype, ghost: bool) -> dict[Tensor, Gradients]:
    if not call.layer.has_rule:
        return {p: Dense(g.reshape(rows, -1).to(dtype)) for p, g in _by_vmap(call, rows).items()}
    module = call.layer.module
    activations = [_cast(leaf, dtype) for leaf in call.inputs if isinstance(leaf, Tensor)]
    backprops = call.backprops[0].to(dtype)
    if type(module) is nn.Embedding:
        indices = activations[0].reshape(rows, -1).long()
        backprops = backprops.reshape(rows, -1, module.embedding_dim)
        if module.padding_idx is not None:
            backprops = backprops.masked_fill((indices == module.padding_idx)[:, :, None], 0)
        lookup = Lookup(backprops, indices, module.num_embeddings)
        return {module.weight: lookup if ghost else Dense(lookup.dense())}
    if ghost and type(module) in (nn.Linear, RNNLinear):
        backprops = backprops.reshape(rows, -1, backprops.shape[-1])
        weight = Outer(backprops, activations[0].reshape(rows, -1, activations[0].shape[-1]))
        return {
            p: weight if name == "weight" else Dense(backprops.sum(1))
            for name, p in call.layer.parameters.items()
        }
    # Opacus's convolution rule misreads other memory layouts, such as channels_last.
    activations = [activation.contiguous() for activation in activations]
    samples = GradSampleModule.GRAD_SAMPLERS[type(module)](module, activations, backprops)
    return {p: Dense(sample.reshape(rows, -1)) for p, sample in samples.items()}


def _by_vmap(call: Call, rows: int) -> dict[Tensor, Tensor]:
    """Runs the layer again on each record alone."""
    layer = call.layer
    values = {name: p.detach() for name, p in layer.parameters.items()}
    inputs = [_cast(leaf, next(iter(values.values())).dtype) for leaf in call.inputs]
    batched = {i: x for i, x in enumerate(inputs) if _is_batched(x, rows)}

    def pairing(values: dict[str, Tensor], record: dict[int, Tensor], backprops: dict[int, Tensor]) -> Tensor:
        leaves = [record[i][None] if i in record else leaf for i, leaf in enumerate(inputs)]
        outputs = tree_leaves(functional_call(layer.module, values, *tree_unflatten(leaves, call.structure)))
        products = [
            (outputs[i].reshape(backprop.shape) * backprop).sum() for i, backprop in backprops.items()
        ]
        return torch.stack(products).sum()

    try:
        samples = vmap(grad(pairing), in_dims=(None, 0, 0))(values, batched, call.backprops)
    except (RuntimeError, AssertionError) as error:
        raise _not_replayable(layer, str(error)) from error
    return {layer.parameters[name]: sample for name, sample in samples.items()}


@torch.no_grad()
def check_replay(call: Call, outputs: list[Any], rows: int) -> None:
    """A layer without a rule must give a record alone what it gave that record in the batch."""
    for row in (0, rows - 1):
        record = [leaf[row : row + 1] if _is_batched(leaf, rows) else leaf for leaf in call.inputs]
        args, kwargs = tree_unflatten(record, call.structure)
        try:
            pairs = zip(outputs, tree_leaves(call.layer.module(*args, **kwargs)), strict=True)
            same = all(_agree(whole[row], alone[0]) for whole, alone in pairs if _is_batched(whole, rows))
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            raise _not_replayable(call.layer, str(error)) from error
        if not same:
            raise _not_replayable(call.layer, "its output is random, or depends on the other records")


def _agree(expected: Tensor, found: Tensor) -> bool:
    # Loose enough for half precision: mixing and dropout change an output by about its own size.
    expected, found = (tensor.float().nan_to_num(0, 0, 0) for tensor in (expected, found))
    return expected.shape == found.shape and bool((expected - found).norm() <= 0.05 * expected.norm() + 1e-4)


def _not_replayable(layer: Layer, cause: str) -> NoiseplanError:
    remedy = "Move those parameters into a small module that takes the batch first and has no dropout."
    if isinstance(layer.module, nn.MultiheadAttention):
        remedy = "Build it with batch_first=True and dropout=0, or use opacus.layers.DPMultiheadAttention."
    return NoiseplanError(
        f"{layer.title} holds parameters and cannot be run one record at a time ({cause}). {remedy}"
    )


def _is_batched(leaf: Any, rows: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,)


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf
