"""Per-record gradients of one layer call, by the layer's rule or else by torch.func."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.factors import Dense, Gradients
from noiseplan.gradients.rules import is_patched, rule_for
from noiseplan.gradients.validation import describe
from noiseplan.integrations.opacus._calls import Call, Layer
from noiseplan.integrations.opacus._replay import replayed_gradients


def find_layers(module: nn.Module, name: str = "") -> Iterator[Layer]:
    # Containers are never called, so their parameters count as their parent's.
    containers = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    owned = [p for owner in (module, *containers) for p in owner.parameters(recurse=False)]
    if any(p.requires_grad for p in owned) and not isinstance(module, DPRNNBase):
        parameters: dict[str, Tensor] = {key: p for key, p in module.named_parameters() if p.requires_grad}
        yield Layer(module, describe(name, module), parameters, has_rule(module))
        return
    for key, child in module.named_children():
        yield from find_layers(child, f"{name}.{key}" if name else key)


def has_rule(module: nn.Module) -> bool:
    """Ours, or else Opacus's, which users can add to. Its rule for EmbeddingBag is wrong."""
    if is_patched(module) or any(name not in ("weight", "bias") for name, _ in module.named_parameters()):
        return False
    is_known = type(module) in GradSampleModule.GRAD_SAMPLERS and not isinstance(module, nn.EmbeddingBag)
    return bool(rule_for(module)) or (is_known and getattr(module, "padding_mode", "zeros") == "zeros")


def check_rule_holds(layer: Layer, args: Any, kwargs: Any, output: Tensor) -> None:
    """A rule was chosen for the bare layer, with nothing between it and the tap on its output."""
    module = layer.module
    is_edited = is_patched(module)
    if not is_edited and (_global_forward_hooks or next(iter(module._forward_hooks)) != layer.tap_id):
        with torch.no_grad():  # The hooks that ran first may only look.
            bare = module.forward(*args, **kwargs)
        is_edited = bare.shape != output.shape or not torch.allclose(bare, output, 0, 0, equal_nan=True)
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
    elif not call.layer.has_rule:
        own = next(iter(parameters.values())).dtype
        samples = replayed_gradients(replace(call, inputs=[_cast(x, own) for x in call.inputs]), rows)
    else:
        activations = [_cast(leaf, dtype) for leaf in call.inputs if isinstance(leaf, Tensor)]
        if rule := rule_for(module):
            inputs, backprops = activations[0][None, :, None], call.backprops[0][None, :, None]
            return {p: rule(module, inputs, backprops, name) for name, p in parameters.items()}
        # Opacus's convolution rule misreads other memory layouts, such as channels_last.
        activations = [activation.contiguous() for activation in activations]
        samples = GradSampleModule.GRAD_SAMPLERS[type(module)](module, activations, call.backprops[0])
    return {p: Dense(sample.reshape(1, rows, -1).to(dtype)) for p, sample in samples.items()}


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf
