"""Per-record gradients of one layer call, by Opacus's rule for the layer or else by torch.func."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.layers.dp_rnn import DPRNNBase, RNNLinear
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._calls import Call, Layer
from noiseplan.integrations.opacus._gradients import Dense, Gradients, Lookup, Outer
from noiseplan.integrations.opacus._replay import replayed_gradients
from noiseplan.integrations.opacus._validation import describe


def find_layers(module: nn.Module, name: str = "") -> Iterator[Layer]:
    # Containers are never called, so their parameters count as their parent's.
    containers = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    owned = [p for owner in (module, *containers) for p in owner.parameters(recurse=False)]
    if any(p.requires_grad for p in owned) and not isinstance(module, DPRNNBase):
        parameters = {key: p for key, p in module.named_parameters() if p.requires_grad}
        yield Layer(module, describe(name, module), parameters, has_rule(module))
        return
    for key, child in module.named_children():
        yield from find_layers(child, f"{name}.{key}" if name else key)


def has_rule(module: nn.Module) -> bool:
    if type(module) not in GradSampleModule.GRAD_SAMPLERS or is_patched(module):
        return False
    # Opacus's rules are wrong, or fail, in these cases.
    return not (
        any(name not in ("weight", "bias") for name, _ in module.named_parameters())
        or getattr(module, "padding_mode", "zeros") != "zeros"
        or (isinstance(module, nn.LayerNorm) and module.bias is None)
        or isinstance(module, nn.EmbeddingBag)
    )


def is_patched(module: nn.Module) -> bool:
    """Whether a stock layer computes something else than its rule knows, on the instance or on its class."""
    if "forward" in vars(module) or "_conv_forward" in vars(module):
        return True
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return type(module).__module__.startswith("torch.") and not home.startswith("torch.")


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


def gradients_of(call: Call, rows: int, dtype: torch.dtype, ghost: bool) -> dict[Tensor, Gradients]:
    if call.copied:
        parameters = list(call.layer.parameters.values())
        return {parameters[i]: Dense(g.reshape(rows, -1).to(dtype)) for i, g in call.backprops.items()}
    if not call.layer.has_rule:
        own = next(iter(call.layer.parameters.values())).dtype
        samples = replayed_gradients(replace(call, inputs=[_cast(x, own) for x in call.inputs]), rows)
        return {p: Dense(g.reshape(rows, -1).to(dtype)) for p, g in samples.items()}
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


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf
