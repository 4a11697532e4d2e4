"""Per-record gradients of one layer call, by the layer's rule or else by torch.func."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_leaves, tree_unflatten

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.bags import bag_gradients
from noiseplan.gradients.cells import CELLS, cell_gradients
from noiseplan.gradients.factors import Dense, Gradients
from noiseplan.gradients.rules import is_patched, rule_for
from noiseplan.gradients.validation import describe
from noiseplan.integrations.opacus._calls import Call, Layer
from noiseplan.integrations.opacus._custom import custom_gradients, has_custom_rule, is_stock, registered_rule
from noiseplan.integrations.opacus._replay import replayed_gradients


def find_layers(module: nn.Module, name: str = "") -> Iterator[Layer]:
    # Containers are never called, so their parameters count as their parent's.
    containers = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    owned = [p for owner in (module, *containers) for p in owner.parameters(recurse=False)]
    if is_parametrized(module):
        owned += module.get_submodule("parametrizations").parameters()
    if any(p.requires_grad for p in owned) and not isinstance(module, DPRNNBase):
        parameters: dict[str, Tensor] = {key: p for key, p in module.named_parameters() if p.requires_grad}
        yield Layer(module, describe(name, module), parameters, has_rule(module))
        return
    for key, child in module.named_children():
        yield from find_layers(child, f"{name}.{key}" if name else key)


def has_rule(module: nn.Module) -> bool:
    """Ours, or else one of Opacus's own: a rule that is trusted with a whole batch."""
    is_cell = isinstance(module, CELLS)
    known = ("weight_ih", "weight_hh", "bias_ih", "bias_hh") if is_cell else ("weight", "bias")
    if is_patched(module) or any(name not in known for name, _ in module.named_parameters()):
        return False
    if rule_for(module) or any(type(module).forward is kind.forward for kind in (nn.EmbeddingBag, *CELLS)):
        return True
    rule = registered_rule(module)
    return rule is not None and is_stock(rule) and getattr(module, "padding_mode", "zeros") == "zeros"


def check_rule_holds(layer: Layer, args: Any, kwargs: Any, output: Any) -> None:
    """A rule was chosen for the bare layer, with nothing between it and the tap on its output."""
    module = layer.module
    is_edited = is_patched(module)
    if not is_edited and (_global_forward_hooks or next(iter(module._forward_hooks)) != layer.tap_id):
        with torch.no_grad():  # The hooks that ran first may only look.
            bare = module.forward(*args, **kwargs)
        is_edited = any(
            own.shape != seen.shape or not torch.allclose(own, seen, 0, 0, equal_nan=True)
            for own, seen in zip(tree_leaves(bare), tree_leaves(output), strict=False)
        )
    if is_edited:
        raise NoiseplanError(
            f"{layer.title} had its forward replaced, or its output edited by a hook that runs first, after "
            "make_private. Make such changes before it, and register hooks on the layer itself."
        )


def gradients_of(call: Call, rows: int, dtype: torch.dtype) -> dict[Tensor, Gradients]:
    module, parameters = call.layer.module, call.layer.parameters
    if call.copied:
        unused = {p: p.new_zeros(()).expand(rows, *p.shape) for p in parameters.values()}
        samples = {p: call.backprops.get(i, zeros) for i, (p, zeros) in enumerate(unused.items())}
    elif not call.layer.has_rule or (call.is_shared and not rule_for(module)):
        call = replace(call, inputs=[_cast(x, call.layer.dtype) for x in call.inputs])
        by_record = custom_gradients if has_custom_rule(call) and not call.is_shared else replayed_gradients
        samples = by_record(call, rows)
    elif isinstance(module, nn.EmbeddingBag):  # Opacus's rule for it is wrong.
        args, kwargs = tree_unflatten(call.inputs, call.structure)
        return {module.weight: bag_gradients(module, call.backprops[0], *args, **kwargs)}
    elif isinstance(module, CELLS):
        args, kwargs = tree_unflatten([_cast(x, dtype) for x in call.inputs], call.structure)
        found = cell_gradients(module, call.backprops, *args, **kwargs)
        return {p: found[name] for name, p in parameters.items()}
    else:
        activations = [_cast(leaf, dtype) for leaf in call.inputs if isinstance(leaf, Tensor)]
        if rule := rule_for(module):
            inputs, backprops = activations[0], call.backprops[0]
            if call.is_shared:
                inputs, backprops = inputs.expand(1, rows, *inputs.shape), backprops[None]
            elif rows == 1:  # All of it is that record's.
                inputs, backprops = inputs[None, None], backprops[None, None]
            else:
                inputs, backprops = inputs[None, :, None], backprops[None, :, None]
            return {p: rule(module, inputs, backprops, name) for name, p in parameters.items()}
        # Opacus's convolution rule misreads other memory layouts, such as channels_last.
        activations = [activation.contiguous() for activation in activations]
        if not (stock := registered_rule(module)) or not is_stock(stock):
            raise NoiseplanError(f"{call.layer.title} got a rule after make_private. Register it before.")
        samples = stock(module, activations, call.backprops[0])
    return {p: Dense(sample.reshape(1, rows, -1).to(dtype)) for p, sample in samples.items()}


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf
